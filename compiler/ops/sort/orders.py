"""Finds the order of a row: which element comes first, which second, and so on. All are stable.

Keys of s32 words are sorted by counting, without a branch that depends on them. The functions
take the length at run time, so a program holds each once however many sorts it has.
"""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager

from compiler.hlo.types import S32, S64, U32, U64
from compiler.loops.function import Function
from compiler.loops.index import Index, IndexLike
from compiler.loops.memory import Pointer, View
from compiler.loops.module import Module
from compiler.loops.value import POINTER, Value
from compiler.ops.lowering import Workspace

_LONGEST_RANKED = 80  # beyond it, a quadratic count loses to the radix sort's fixed costs
_DIGIT_BITS = 8
_DIGITS, _BUCKETS = 32 // _DIGIT_BITS, 1 << _DIGIT_BITS


class KeyedRow:
    """Room for the keys of up to `capacity` elements."""

    def __init__(self, work: Workspace, capacity: int, word_count: int) -> None:
        self._work, self._capacity, self._word_count = work, capacity, word_count
        # The ranking reads whole vectors.
        self._words = work.scratch(S32, word_count, capacity + work.f.target.lanes(S32))

    def __setitem__(self, place: Index, words: Sequence[Value]) -> None:
        for number, word in enumerate(words):
            self._words[number, place] = word

    def order(self, count: Index) -> View:
        """The order of the first `count` keys, of which there is at least one."""
        f, words = self._work.f, self._word_count
        items = self._work.scratch(U64, 2 if count.high > _LONGEST_RANKED else 1, self._capacity)
        stride, length = f.constant(S64, self._words.strides[0]), f.value(count)
        arguments = self._words.pointer.address, stride, length, items.pointer.address
        for define, is_possible, is_chosen in (
            (_by_ranking, count.low <= _LONGEST_RANKED, length <= _LONGEST_RANKED),
            (_by_radix, count.high > _LONGEST_RANKED, length > _LONGEST_RANKED),
        ):
            if is_possible:
                with f.when(is_chosen):
                    f.call(_shared(f.module, define, words), *arguments)
        return View(items.pointer.cast(S32), (self._capacity,), (2,))


Sorter = Callable[[Function, Callable[[IndexLike], Pointer], int, Index, Pointer], None]


def _shared(module: Module, sorter: Sorter, word_count: int) -> Function:
    """A sorter leaves the order in the low halves of the 64-bit `items`."""

    def define() -> Function:
        with module.function("sort", [POINTER, S64, S64, POINTER]) as f:
            words, stride, count, items = f.parameters

            def word(number: IndexLike) -> Pointer:
                return Pointer(words, S32, frozen=True) + f.value(number) * stride

            sorter(f, word, word_count, Index.of(count, 1, 1 << 31), Pointer(items, U64))
        return f

    return module.shared((sorter, word_count), define)


def _by_ranking(
    f: Function, word: Callable[[IndexLike], Pointer], word_count: int, count: Index, items: Pointer
) -> None:
    """An element's place is the number of elements that come before it."""
    lanes = f.target.lanes(S32)
    ranks = Pointer.on_stack(f, S32, _LONGEST_RANKED + lanes)
    with f.loop(0, count, lanes) as first:
        mine = first + Index.lane(lanes)
        places = f.constants(S32, range(lanes)) + f.value(first).cast(S32)
        earlier = f.variable(f.constant(S32, 0, lanes))
        with f.loop(count) as other:
            precedes = f.value(other).cast(S32) < places
            for keys in map(word, reversed(range(word_count))):
                precedes = (keys[other] < keys[mine]) | (keys[other].eq(keys[mine]) & precedes)
            earlier.set(earlier.get() + precedes.cast(S32))
        ranks[mine] = earlier.get()
    with f.loop(count) as i:
        items[ranks[i]] = f.value(i).bitcast(U64)


def _by_radix(
    f: Function, word: Callable[[IndexLike], Pointer], word_count: int, count: Index, items: Pointer
) -> None:
    """Deals items into buckets by each digit in turn, from the least significant.

    An item is a word of the key above the element's place. They move between two buffers.
    """
    starts = View.row_major(Pointer.on_stack(f, U32, _BUCKETS * _DIGITS), (_BUCKETS, _DIGITS))
    held = f.variable(f.constant(S64, 0))  # where the buffer with the items begins
    if word_count > 1:
        with f.loop(count) as i:
            items[i] = f.value(i).bitcast(U64)
    with f.loop(word_count) as turn:
        keys, current = word(word_count - 1 - turn), items + held.get()
        starts.pointer.clear(_BUCKETS * _DIGITS)
        with f.loop(count) as i:
            place = f.value(i).bitcast(U64) if word_count == 1 else current[i] & 0xFFFFFFFF
            key = (keys[place] ^ S32.lowest).bitcast(U32).cast(U64)
            current[i] = key << 32 | place
            for number in range(_DIGITS):
                starts[key >> number * _DIGIT_BITS & _BUCKETS - 1, number] += 1
        _accumulate(f, starts)
        with f.loop(_DIGITS) as digit:
            here, there = held.get(), f.value(count) - held.get()
            with _dealing(f, starts, digit, count, items + here, items + there):
                held.set(there)
    with f.when(held.get().ne(0)):
        items.copy_from(items + count, count)


def _accumulate(f: Function, starts: View) -> None:
    """Turns the size of each bucket into its start, for all digits at once."""
    total, digits = f.variable(f.constant(U32, 0, _DIGITS)), Index.lane(_DIGITS)
    with f.loop(_BUCKETS) as bucket:
        size = starts[bucket, digits]
        starts[bucket, digits] = total.get()
        total.set(total.get() + size)


@contextmanager
def _dealing(
    f: Function, starts: View, digit: Index, count: Index, source: Pointer, target: Pointer
) -> Iterator[None]:
    """Deals by one digit and then runs the block, unless all the items share that digit."""
    shift = f.value(32 + digit * _DIGIT_BITS).bitcast(U64)
    first = source[0] >> shift & _BUCKETS - 1
    end = first.eq(_BUCKETS - 1).select(
        f.value(count).cast(U32), starts[first + 1 & _BUCKETS - 1, digit]
    )
    with f.when((end - starts[first, digit]).ne(f.value(count).cast(U32))):
        with f.loop(count) as i:
            item = source[i]
            bucket = item >> shift & _BUCKETS - 1
            place = starts[bucket, digit]
            starts[bucket, digit] = place + 1
            target[place] = item
        yield


def merged_order(work: Workspace, count: int, precedes: Callable[[Value, Value], Value]) -> View:
    """The order under any comparator. Each merge moves every element once, whatever it answers."""
    f, levels = work.f, (count - 1).bit_length()
    buffers = work.scratch(S32, 2, count)
    with f.loop(count) as i:
        buffers[0, i] = f.value(i).cast(S32)
    with f.loop(levels) as level:
        source, target = (buffers.pointer + (level + n) % 2 * count for n in range(2))
        width = f.constant(S64, 1) << f.value(level)
        with f.loop((width * 2 + (count - 1)) / (width * 2)) as pair:
            begin = f.value(pair) * width * 2
            middle, end = (begin + width).min(count), (begin + width * 2).min(count)
            left, right = f.variable(begin), f.variable(middle)
            with f.loop(begin, end) as i:
                a, b = left.get(), right.get()
                first, second = source[a], source[b.min(end - 1)]
                takes_right = (b < end) & ((a >= middle) | precedes(second, first))
                target[i] = takes_right.select(second, first)
                left.set(a + (~takes_right).cast(S64))
                right.set(b + takes_right.cast(S64))
    return View(buffers.pointer + levels % 2 * count, (count,), (1,))
