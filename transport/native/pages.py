"""Backs large ranges of shared memory with huge pages.

Most systems give shared memory small pages only, and then the first copy into it takes over ten
times as long as the next. Since Linux 6.1 a process may ask for a range to be collapsed anyway.
"""

from __future__ import annotations

from compiler.hlo.types import S32
from compiler.lir.function import Function
from compiler.lir.value import Value
from transport.native.records import HUGE_PAGE_BYTES
from transport.native.routines import Word, call, count, return_if, routine, words
from transport.status import Code

_POPULATE_WRITE, _COLLAPSE = 23, 25  # Linux's advice, which the mmap module lacks
_CALLS_SKIPPED_AFTER_REFUSAL = 64


def _advise(f: Function, start: Value, nbytes: Word, advice: int) -> Value:
    return call(f, "madvise", start, nbytes, advice).cast(S32).eq(0)


@routine(int, int, int)
def use_huge_pages(f: Function, address: Value, nbytes: Value, backoff: Value) -> None:
    """Asks the kernel to collapse a range into huge pages. Its contents do not change.

    A refusal can be slow, so after one the word at `backoff` counts down calls to skip.
    """
    return_if(nbytes < HUGE_PAGE_BYTES, Code.OK)
    words(backoff)[0] = skips = (words(backoff)[0] - 1).max(0)
    return_if(skips > 0, Code.OK)
    start = address & -HUGE_PAGE_BYTES
    length = (address + nbytes + (HUGE_PAGE_BYTES - 1) & -HUGE_PAGE_BYTES) - start
    return_if(_advise(f, start, length, _COLLAPSE), Code.OK)
    with count(f, length / HUGE_PAGE_BYTES) as page:  # a wholly empty one is never collapsed
        _advise(f, start + page * HUGE_PAGE_BYTES, 1, _POPULATE_WRITE)
    with f.when(~_advise(f, start, length, _COLLAPSE)):
        words(backoff)[0] = _CALLS_SKIPPED_AFTER_REFUSAL
