"""The ABI: how compiled code is called, and the table through which alone it calls out.

An object file exports

    i32 replica_run(Runtime *runtime, void **arguments, void **results, void *arena,
                    void *constants)

`arguments` and `results` hold one pointer per leaf, depth first, each to a dense array in the
layout that the program's shapes give, aligned to its element at least. Arguments are only read.
Results overlap nothing, and those of `MIN_ALIGNED_BYTES` or more, aligned to 64, also hold
temporaries until they are written.

The exception is each (result, argument) of `Program.aliases`. The two must be the same pointer,
aligned as a result is, to memory that holds the argument and overlaps no other argument or result.
A caller that needs the argument afterwards passes a copy. A run that fails leaves anything there.

`arena` has `Program.arena_bytes(threads)` bytes, aligned to 64 and with any contents. The function
returns 0, `ABORTED`, or the first other status that an entry point gave it. It keeps no state
between calls, so many threads may run it at once.
"""

import ctypes
import enum

RUN_SYMBOL = "replica_run"
ALIGNMENT = 64
MIN_ALIGNED_BYTES = 4096  # a smaller result need not be aligned beyond its element

OK = 0
ABORTED = 1  # the abort flag was seen; a runtime gives its own meanings to higher statuses


class Entry(enum.Enum):
    """The runtime's entry points, which a program calls at a site. Values name `Runtime` fields."""

    INFEED = "infeed"
    OUTFEED = "outfeed"
    COLLECTIVE = "collective"
    START = "collective_start"
    WAIT = "collective_wait"
    SEND = "send"
    RECEIVE = "receive"
    HOST_CALL = "host_call"


_POINTER, _I32, _I64 = ctypes.c_void_p, ctypes.c_int32, ctypes.c_int64

RunFunction = ctypes.CFUNCTYPE(_I32, _POINTER, _POINTER, _POINTER, _POINTER, _POINTER)

# status = entry(context, site, buffers): `site` indexes `Program.sites`, and `buffers` points to
# the site's operands and then its results. They never overlap, except that a result of an
# all-reduce may be exactly its own operand. Once the entry point returns, the program may overwrite
# any of them.
#
# An all-reduce that `is_bucketed` is offered twice. Each *bucket* of its operands is passed to a
# `START` before the all-reduce's own site, and has a `WAIT` after it. For each replica group, the
# runtime either reduces everything at that site and ignores the other calls, or does the opposite.
# Then the program leaves a bucket's buffers alone from its start to its wait. Buckets are reduced
# in the order in which they were started, and any other entry point first waits for them all.
EntryPoint = ctypes.CFUNCTYPE(_I32, _POINTER, _I64, ctypes.POINTER(_POINTER))

# task(closure, begin, end, thread) does trips [begin, end). `thread`, below `Runtime.threads`,
# picks scratch memory, so two tasks that run at once must differ in it.
Task = ctypes.CFUNCTYPE(None, _POINTER, _I64, _I64, _I64)

# status = parallel_for(pool, task, closure, count) covers [0, count) once, in any pieces. Pool
# threads must take on the caller's floating-point mode. Never called when `threads` is 1.
ParallelFor = ctypes.CFUNCTYPE(_I32, _POINTER, _POINTER, _POINTER, _I64)

# combine(out, copy, left, right, count) sets out[i] = copy[i] = reducer(left[i], right[i]) for
# `count` elements. Any of the four arrays may be exactly another.
Combine = ctypes.CFUNCTYPE(None, _POINTER, _POINTER, _POINTER, _POINTER, _I64)


class Runtime(ctypes.Structure):
    """The table of entry points and settings that a caller passes in. Every field is 64 bits."""

    _fields_ = (
        ("context", _POINTER),  # the first argument of every `Entry`
        *((entry.value, _POINTER) for entry in Entry),
        ("pool", _POINTER),
        ("parallel_for", _POINTER),
        ("threads", _I64),
        ("abort", _POINTER),  # an i32 that every loop polls; anything but 0 ends the run
        ("replica", _I64),
        ("seed", ctypes.c_uint64),
        ("draws", ctypes.c_uint64),  # random operations run so far; the caller starts it at 0
        ("counters", _POINTER),  # if profiled, u64 (cycles, calls) for each of `Program.steps`
        ("events", _POINTER),  # if traced, null or an `EventRing`
        ("poll", _POINTER),  # if profiled, null or a `poll(context)` that each loop trip calls
    )


class EventRing(ctypes.Structure):
    """The header of a ring buffer of events, each two i64: a step, and the cycle when it began.

    A step ends as the next begins. The caller stamps the ring with two pairs of (nanoseconds,
    cycles), by which cycles are converted to time.
    """

    _fields_ = (
        ("mask", _I64),  # event n is in place `n & mask`
        ("count", _I64),
        *((name, _I64) for name in ("first_ns", "first_cycle", "last_ns", "last_cycle")),
    )


# In place of a step, the events with which a caller closes a run.
RUN_ENDED, RUN_STOPPED = -1, -2
# Likewise, a wait adds `BUCKET_BEGAN - 2 * start site` and the number below it. They have the
# cycles at which its bucket's reduction began and ended, and do not end the wait's own step.
BUCKET_BEGAN = -3


def word(field: str) -> int:
    """The index of a field of `Runtime`, in 64-bit words."""
    offset: int = getattr(Runtime, field).offset
    return offset // 8


def align_up(nbytes: int, alignment: int = ALIGNMENT) -> int:
    return -(-nbytes // alignment) * alignment
