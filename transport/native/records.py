"""The C structs that Python and native code both access. Each field is a 64-bit word."""

import ctypes
from collections.abc import Iterable
from typing import Any, TypeVar

CACHE_LINE_BYTES = 64
HUGE_PAGE_BYTES = 2 << 20
# NumPy's large arrays start just past a page boundary. Shared ones start half a page away, as a
# copy between addresses that are nearly equal modulo 4096 runs at a third of the speed.
STAGGER_BYTES = 2048

_S = TypeVar("_S", bound=type[ctypes.Structure])


def record(layout: _S) -> _S:
    """Makes a class's annotations its ctypes fields. Each `Counter` starts a new cache line."""
    fields: list[tuple[str, Any]] = []
    size = 0
    for name, annotation in layout.__annotations__.items():
        if annotation.__name__ == "Counter" and (padding := -size % CACHE_LINE_BYTES):
            fields.append((f"before_{name}", ctypes.c_char * padding))
            size += padding
        fields.append((name, ctypes.c_int64 if annotation is int else annotation))
        size += ctypes.sizeof(fields[-1][1])
    layout._fields_ = fields
    return layout


def function_address(function: Any) -> int:
    """Returns a ctypes function's address. `ctypes.cast` would create a reference cycle."""
    return ctypes.c_int64.from_address(ctypes.addressof(function)).value


class Tables:
    """Copies values into C arrays, returns their addresses, and keeps the arrays alive."""

    def __init__(self) -> None:
        self._arrays: list[object] = []

    def words(self, values: Iterable[int]) -> int:
        return self._array(ctypes.c_int64, list(values))

    def records(self, values: Iterable[ctypes.Structure]) -> int:
        listed = list(values)
        return self._array(type(listed[0]), listed) if listed else 0

    def function(self, function: Any) -> int:
        self._arrays.append(function)
        return function_address(function)

    def _array(self, element: Any, values: list[Any]) -> int:
        array = (element * len(values))(*values)
        self._arrays.append(array)
        return ctypes.addressof(array)


# Records in shared memory. They hold offsets and never addresses, and start as zeros.


@record
class Counter(ctypes.Structure):
    """A word that one thread at a time can wait on, with a futex. See `waits`."""

    value: int
    asleep: int  # the futex: 1 while the waiter sleeps
    wanted: int  # the value that is worth waking it for


@record
class RingHeader(ctypes.Structure):
    """The header of a queue's ring buffer. Positions only grow, and wrap modulo the capacity."""

    capacity: int  # a power of two
    spacing: int  # from the first half of the data to the second
    state: int  # twice the number of resets, plus 1 if closed
    trimming: Counter
    tail: Counter  # where the producer writes next
    put_count: int
    writing: int  # 1 while the producer writes; see `rings.trim`
    head: Counter  # where the consumer reads next
    taken_count: int


RING_PAGES_OFFSET = HUGE_PAGE_BYTES  # keeps the header out of the data's huge pages
RING_DATA_OFFSET = RING_PAGES_OFFSET + STAGGER_BYTES
CLOSED_BIT = 1
MAX_DESCRIPTION_BYTES = 1 << 24


@record
class ValueHeader(ctypes.Structure):
    """The header of a value in a ring. The shape's description follows, and then the leaves."""

    next: int  # the position of the following value
    fingerprint: int
    description_bytes: int
    has_references: int  # if so, each leaf begins with a `TableReference`


@record
class TableReference(ctypes.Structure):
    """The prefix of a leaf in a ring: row numbers into a shared table follow, or else its bytes."""

    table: int  # an offset into the heap of `Waiter.table_memory`, or `NOT_SHARED`
    row_count: int


NOT_SHARED = -1


@record
class BarrierSlot(ctypes.Structure):
    """What a device publishes to one peer at a barrier. Eager operands follow it."""

    sequence: Counter  # of the barrier that the device has reached
    site: int
    table: int  # the offset of the device's table of buffers, unless the operands follow
    offer: int  # what `ControlBlock.offer` holds until its shard is claimed


EAGER_PAYLOAD_BYTES = 32 << 10
BARRIER_SLOT_BYTES = EAGER_PAYLOAD_BYTES + CACHE_LINE_BYTES


@record
class StatusRecord(ctypes.Structure):
    """The fields of `ExecutorStatus`, with -1 for None. Only the device writes them."""

    run: int
    state: int
    code: int
    site: int
    peer: int
    peer_site: int
    visits: int
    progress: int
    sleeps: int


@record
class LaunchRequest(ctypes.Structure):
    """A request to run a program, in the control block of each device."""

    run: int
    slot: int
    seed: int
    counters: int  # an offset into the heap, or -1 for none
    events: int  # likewise
    argument_count: int
    result_count: int


@record
class ControlBlock(ctypes.Structure):
    """The start of a device's shared memory: launch request, result, abort flag and status."""

    heap_bytes: int
    queue_bytes: int
    abort: int
    posted: Counter  # the doorbell: how many runs have been requested
    request: LaunchRequest
    finished: Counter
    code: int
    nanoseconds: int
    cycles: int
    offer: Counter  # odd while this device's shard of an all-reduce is unclaimed; nobody waits
    unfinished: Counter  # shards left, of the all-reduce that this device leads; nobody waits
    releases: Counter  # how many work-stealing all-reduces have been finished for this device
    padding: Counter  # unused: keeps the busy fields below off the lines that others read
    status: StatusRecord


# Where the other regions lie, from the start of a device's memory.
DIRECTORY_OFFSET = 4096  # which channel each queue slot holds
ARGUMENTS_OFFSET = 1 << 16  # the heap offsets of a request's arguments, and then of its results
MAX_ARGUMENTS = 1 << 20  # with the results
PARTIAL_SUMS_OFFSET = 12 << 20  # two blocks, which alternate; see `collectives.shared_cores`
PARTIAL_SUMS_BYTES = 1 << 20
BARRIER_SLOTS_OFFSET = 1 << 24  # two for each replica
MAX_REPLICAS = 4096
HEAP_OFFSET = (1 << 29) + STAGGER_BYTES


# Records that are private to one process.


@record
class Waiter(ctypes.Structure):
    """One thread's state for waiting: it spins, then yields its core, then sleeps until woken."""

    spin_ns: int
    yield_ns: int
    yield_backoff_ns: int  # how long yielding was last suspended for
    no_yield_until_ns: int
    pinned_mask: int  # the address of a CPU mask with the core that it shares with replicas, or 0
    unpinned_mask: int  # likewise, with all the cores that it may use
    mask_bytes: int
    unpinned_until_ns: int  # 0 while it is pinned
    bucket_empty_ns: int  # when the leaky bucket of time lost to slow yields will be empty
    sleep_ns: int
    sleeps_left: int  # before it gives up; negative for no limit
    abort: int  # the address of a flag
    status: int  # the address of the record to keep up to date
    huge_page_backoff: int  # see `use_huge_pages`
    moved: int  # how many values the last queue operation put or took
    table_memory: int  # the address of the device memory that holds the shared tables, or 0


@record
class LaunchGroup(ctypes.Structure):
    """The devices that one `LaunchQueue` starts together."""

    count: int
    memories: int  # an address for each
    waiter: int
    yield_ns: int
    cycles: int  # the most that one of them took in the last run


@record
class FormatRecord(ctypes.Structure):
    """How values of one shape are laid out in a ring."""

    fingerprint: int  # of the shape without layouts
    description: int
    description_bytes: int
    leaf_count: int
    leaf_bytes: int  # the address of a word for each leaf
    has_references: int
    stride: int  # the bytes that one value takes, with its header


@record
class Term(ctypes.Structure):
    """A step of a postfix reduction: push a location, then combine the top two `merges` times."""

    replica: int
    buffer: int
    offset: int
    merges: int


@record
class MoveRecord(ctypes.Structure):
    """A `Move` of a collective's plan."""

    target: Term
    copy_count: int  # a clear has none
    copies: int
    start: int  # how far into all its locations a reduction begins
    nbytes: int
    element_bytes: int
    combine: int
    term_count: int  # 0 clears, 1 copies, more reduce
    terms: int


@record
class Round(ctypes.Structure):
    """The moves between two barriers."""

    move_count: int
    moves: int


@record
class SignalRecord(ctypes.Structure):
    """A `Signal` of a barrier with two levels. Its entries are a range of bytes."""

    peer: int
    sends: int
    start: int
    nbytes: int


ENTRY_HEADER_BYTES = 16  # the offset of a member's table of buffers; its eager operands follow


@record
class ScheduleRecord(ctypes.Structure):
    """A collective's plan, ready to run. Offsets count from the start of the device's memory."""

    peer_count: int  # on this host
    peers: int
    signal_count: int  # if not 0, barriers have two levels, and `peers` has this device too
    signals: int
    entry_bytes: int
    own_entry: int  # its offset
    round_count: int
    rounds: int
    members: int  # if not 0, the group, and then the rounds are its members' shards
    position: int  # of this device in it
    core_count: int  # if not 0, `members` are a `CorePlan`'s holders, and `position` is its core
    operand_count: int
    sizes: int  # of each operand and result
    eager: int  # whether operands travel in the barrier slots
    works_in_place: int
    places: int  # of each operand in a barrier slot
    staging: int  # of each buffer, for when it cannot be used where it is
    table: int  # the offset of this device's table of buffer offsets
    scratch: int
    exchange: int  # code = exchange(round), which sends to and receives from other hosts; or 0


@record
class RouteRecord(ctypes.Structure):
    """The queue that a site uses. For a channel it may become known only during a run."""

    ring: Counter  # its address, or 0
    fetch: int  # code = fetch(), which fills the ring from another host; or 0


@record
class SiteRecord(ctypes.Structure):
    """What an entry point needs at one site of a bound program."""

    run: int
    visits: int  # in that run
    route: int
    format: int
    schedule: int
    callback: int  # an `abi.EntryPoint` in Python: the host call, or the `on_receive` hook
    bucket: int  # of a start or a wait, or 0 if the all-reduce is done whole


@record
class BucketRecord(ctypes.Structure):
    """The latest start of one bucket. It ends before the next, as the program waits in between."""

    buffer_count: int
    buffers: int
    site: int  # the number of its start
    ticket: int  # it has ended once so many have
    float_mode: int
    first_cycle: int
    last_cycle: int


MAX_STARTED_BUCKETS = 256  # a power of two


@record
class BucketQueue(ctypes.Structure):
    """The buckets that a device has started. See `buckets`."""

    started: Counter
    ended: Counter
    code: int  # of the first that failed in this run
    sites: int  # the address of a ring of the addresses of their `SiteRecord`s
    waiter: int  # the address of the one with which the device waits for them


@record
class AliasRecord(ctypes.Structure):
    """A result leaf that the program computes in the memory of an argument leaf."""

    result: int
    argument: int
    nbytes: int


@record
class Binding(ctypes.Structure):
    """A program that is bound to a device. It is the context that its entry points are given."""

    device: int
    runtime: int
    function: int
    constants: int
    sites: int
    spare_counters: int  # for a profiled program, when a request names none
    alias_count: int
    aliases: int
    fresh_count: int  # of result leaves, or 0 if they are too small for a huge page
    fresh_bytes: int  # the size of each, or 0 for one that takes an argument's place
    arena_bytes: int


@record
class Peer(ctypes.Structure):
    """A replica on this host. From a barrier on, its buffer b is at `origin + table[b]`."""

    memory: int
    sequence: int  # of the last barrier; the device's own counts its sums by core
    origin: int
    table: int
    offer: int
    shares_core: int  # with this device, to which both are pinned


@record
class DeviceRecord(ctypes.Structure):
    """The state of a device's thread."""

    memory: int
    memory_bytes: int
    arena: int
    huge_arena_bytes: int
    replica: int
    replica_count: int
    core_sharers: int  # how many peers do
    peers: int
    bindings: int  # the address of a word for each slot
    idle_waiter: int  # the address of the waiter for use between runs
    buckets: int  # the address of its `BucketQueue`, or 0 if it has no progress thread
    waiter: Waiter


MAX_SLOTS = 1 << 20


@record
class PoolThread(ctypes.Structure):
    """One thread of a pool, and its range of the current loop."""

    offer: Counter  # 4 * job, plus one of the states below
    cursor: Counter  # the next iteration of its range; nobody waits on it
    end: int
    done: Counter  # the last job that it finished
    waiter: int


OFFERED, ACCEPTED, WITHDRAWN = 1, 2, 3


@record
class PoolRecord(ctypes.Structure):
    """A thread pool, and the parallel loop that it is running."""

    threads: int
    members: int  # an address for each thread; the caller of `parallel_for` is the first
    job: int
    active: int  # how many threads have a range in it
    task: int
    closure: int
    grain: int
    float_mode: int
    in_use: int
