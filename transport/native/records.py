"""The layout of every record that Python and native code both use. Each field is a 64-bit word."""

import ctypes
from collections.abc import Iterable
from typing import Any, TypeVar

CACHE_LINE_BYTES = 64
# NumPy's large arrays start just past a page boundary. Shared ones start half a page away, as a
# copy between addresses that are nearly equal modulo 4096 runs at a third of the speed.
STAGGER_BYTES = 2048

_S = TypeVar("_S", bound=type[ctypes.Structure])


def record(layout: _S) -> _S:
    """Lays out a class's annotations. A counter starts a cache line, shared with what follows."""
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
    """`ctypes.cast` would make the function refer to itself."""
    return ctypes.c_int64.from_address(ctypes.addressof(function)).value


class Tables:
    """Owns arrays that native code is given the addresses of."""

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


# In shared memory. These hold offsets and never addresses, and start as zeros.


@record
class Counter(ctypes.Structure):
    """A word that one thread at a time waits on."""

    value: int
    asleep: int  # the futex: 1 while the waiter sleeps
    wanted: int  # the value that is worth waking it for


@record
class Ring(ctypes.Structure):
    """A queue's header. Positions only grow; modulo the capacity they are places in the data."""

    capacity: int  # a power of two
    spacing: int  # from the first half of the data to the second
    state: int  # twice the number of resets, plus 1 if closed
    trimming: Counter
    tail: Counter  # where the producer writes next
    put_count: int
    writing: int
    head: Counter  # where the consumer reads next
    taken_count: int


RING_PAGES_OFFSET = 2 << 20  # keeps the header out of the data's huge pages
RING_DATA_OFFSET = RING_PAGES_OFFSET + STAGGER_BYTES
CLOSED_BIT = 1
MAX_DESCRIPTION_BYTES = 1 << 24


@record
class Envelope(ctypes.Structure):
    """What precedes a value in a ring. The shape's description follows, and then the leaves."""

    next: int  # the position of the following value
    fingerprint: int
    description_bytes: int
    has_loans: int  # if so, each leaf begins with a `Loan`


@record
class Loan(ctypes.Structure):
    """Says that a leaf is rows of a table, whose numbers follow, or else that its bytes follow."""

    table: int  # an offset into the lender's heap, or `NOT_LENT`
    row_count: int


NOT_LENT = -1


@record
class Mailbox(ctypes.Structure):
    """What a device shows one peer when they meet at a collective. The payload follows."""

    stamp: Counter
    site: int
    table: int  # the offset of the device's table of buffers, unless the operands follow
    offer: int  # what `Control.offer` holds until its share is claimed


MAILBOX_PAYLOAD_BYTES = 32 << 10
MAILBOX_BYTES = MAILBOX_PAYLOAD_BYTES + CACHE_LINE_BYTES


@record
class Whereabouts(ctypes.Structure):
    """The fields of `Status`, with -1 for None. Only the device writes them."""

    run: int
    activity: int
    code: int
    site: int
    peer: int
    peer_site: int
    visits: int
    progress: int
    sleeps: int


@record
class Request(ctypes.Structure):
    run: int
    slot: int
    seed: int
    result_block: int  # this and the rest are offsets into the heap
    counters: int  # -1 for none
    events: int  # likewise
    argument_count: int


@record
class Control(ctypes.Structure):
    """The start of a device's memory."""

    heap_bytes: int
    queue_bytes: int
    abort: int
    posted: Counter  # the doorbell: how many runs have been asked for
    request: Request
    finished: Counter
    code: int
    nanoseconds: int
    cycles: int
    offer: Counter  # odd while this device's share of an all-reduce is unclaimed; nobody waits
    unfinished: Counter  # the shares of an all-reduce that this device leads; nobody waits
    releases: Counter  # how many shared all-reduces have been finished for this device
    apart: Counter  # unused: keeps the busy fields below off the lines that others read
    whereabouts: Whereabouts


# Where the rest lies, from the start of a device's memory.
DIRECTORY_OFFSET = 4096  # which channel each spare queue serves
ARGUMENTS_OFFSET = 1 << 16  # the heap offsets of a request's arguments
MAX_ARGUMENTS = 1 << 20
MAILBOXES_OFFSET = 1 << 24  # two for each replica
MAX_REPLICAS = 4096
HEAP_OFFSET = (1 << 29) + STAGGER_BYTES


# Private to one process.


@record
class Waiter(ctypes.Structure):
    """How one thread waits: it spins, then yields its core, then sleeps until woken."""

    spin_ns: int
    yield_ns: int
    shy_ns: int  # how long yielding was last suspended for
    shy_until_ns: int
    home: int  # the address of a mask with the core that it shares with other replicas, or 0
    range: int  # likewise, all the cores that it may use while it is roaming
    mask_bytes: int
    roams_until_ns: int  # 0 while it is at home
    debt_until_ns: int  # when it will have made up for the time lost to slow yields at home
    nap_ns: int
    naps_left: int  # before it gives up; negative for no limit
    abort: int  # the address of a flag
    whereabouts: int  # the address of the record to keep up to date
    backoff: int  # see `enlarge_pages`
    moved: int  # how many values the last queue operation put or took
    lender: int  # the memory that holds the tables of lent leaves, or 0


@record
class Crew(ctypes.Structure):
    """The devices that one launcher starts."""

    count: int
    memories: int  # an address for each
    waiter: int
    yield_ns: int
    cycles: int  # the most that one of them took in the last run


@record
class Format(ctypes.Structure):
    """How values of one shape lie in a ring."""

    fingerprint: int  # of the shape without layouts
    description: int
    description_bytes: int
    leaf_count: int
    leaf_bytes: int  # the address of a word for each leaf
    has_loans: int
    stride: int  # the bytes that one value takes, with its envelope


@record
class Term(ctypes.Structure):
    """A step of a reduction in postfix: push a span, then combine the top two `merges` times."""

    replica: int
    buffer: int
    offset: int
    merges: int


@record
class MoveRecord(ctypes.Structure):
    target: Term
    copy_count: int  # only a reduction has copies
    copies: int
    start: int  # how far into all its spans a reduction begins
    nbytes: int
    element_bytes: int
    combine: int
    term_count: int  # 0 clears, 1 copies, more reduce
    terms: int


@record
class Round(ctypes.Structure):
    move_count: int
    moves: int


@record
class Schedule(ctypes.Structure):
    """A plan, ready to run on one device. Offsets count from the start of the device's memory."""

    peer_count: int  # on this host
    peers: int
    round_count: int
    rounds: int
    members: int  # if not 0, the group, and then the rounds are its members' shares
    position: int  # of this device in it
    operand_count: int
    sizes: int  # of each operand and result
    eager: int  # whether operands travel in the mailboxes
    places: int  # of each buffer, in a mailbox if eager, and else where it is staged if need be
    table: int  # the offset of this device's table of buffer offsets
    scratch: int
    exchange: int  # code = exchange(round), which trades with other hosts; or 0


@record
class Route(ctypes.Structure):
    """The way to a queue, which for a channel may become known only during a run."""

    ring: Counter  # its address, or 0
    fetch: int  # code = fetch(), which fills the ring from another host; or 0


@record
class SiteRecord(ctypes.Structure):
    run: int
    visits: int  # in that run
    route: int
    format: int
    schedule: int
    callback: int  # an `abi.EntryPoint` in Python: the host call, or who watches what is received


@record
class Binding(ctypes.Structure):
    """A loaded program, and the context of its entry points."""

    device: int
    runtime: int
    function: int
    constants: int
    sites: int
    spare_counters: int  # for a profiled program, when a request names none
    results: int  # room for the pointers
    result_count: int
    result_bytes: int  # of the whole block
    arena_bytes: int
    result_offsets: int


@record
class Peer(ctypes.Structure):
    """Buffer b of a replica is at `origin + table[b]`, from a meeting until the collective ends."""

    memory: int
    stamp: int  # of the last meeting
    origin: int
    table: int
    offer: int


@record
class DeviceRecord(ctypes.Structure):
    memory: int
    memory_bytes: int
    arena: int
    enlarged_arena_bytes: int
    replica: int
    replica_count: int
    peers: int
    bindings: int  # the address of a word for each slot
    idler: int  # the address of the waiter for use between runs
    waiter: Waiter


MAX_SLOTS = 1 << 20


@record
class Hand(ctypes.Structure):
    """One thread of a pool."""

    offer: Counter  # 4 * job, plus one of the states below
    cursor: Counter  # the next trip of its share; nobody waits on it
    end: int
    done: Counter  # the last job that it finished
    waiter: int


OFFERED, ACCEPTED, WITHDRAWN = 1, 2, 3


@record
class Pool(ctypes.Structure):
    threads: int
    hands: int  # an address for each thread; the caller of `parallel_for` is the first
    job: int
    task: int
    closure: int
    grain: int
    float_mode: int
