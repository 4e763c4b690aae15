"""Runs a collective's schedule over shared memory.

Peers pass a barrier before each round: each writes a sequence number into its slot for the other
and waits for the other's, which publishes all that the other wrote before. A pair's two slots
alternate. A device writes one again only after a further barrier, by which time its peer has
finished reading it. On a wide host only some pairs do so, and pass on what they have heard.

Small operands are copied into the slot (the eager protocol), so they need only one barrier.
Otherwise peers read each other's own buffers, and a closing barrier keeps each device in the
collective until its peers have finished with them.

A large all-reduce on one host steals work instead of closing with a barrier. After the first
barrier, whoever is running reduces any unclaimed shard, so a member that is waiting for a core need
not be scheduled until all is done. A small one among replicas that share cores is summed by core.
"""

from __future__ import annotations

from compiler.hlo.types import S64, U8, U64
from compiler.lir.function import Function
from compiler.lir.memory import Pointer
from compiler.lir.value import Value
from transport.native import records, routines
from transport.native.records import (
    ENTRY_HEADER_BYTES,
    ControlBlock,
    DeviceRecord,
    ScheduleRecord,
    SignalRecord,
    Term,
)
from transport.native.routines import Record, check, copy, count, return_if, routine, words
from transport.native.waits import advance, notify, wait_for
from transport.status import Code

_BLOCK_BYTES = 8 << 10  # partial sums stay in the first-level cache
_SPIN_NS = 50_000  # on a shared core, when no replica there has work
_MAX_DEPTH = records.MAX_REPLICAS.bit_length()


def _peer(device: Record, replica: Value) -> Record:
    return routines.element(records.Peer, device.peers, replica)


def _barrier_slot(memory: Value, reader: Value, sequence: Value) -> Record:
    number = reader * 2 + (sequence & 1)
    slots = memory + records.BARRIER_SLOTS_OFFSET
    return Record(records.BarrierSlot, slots + number * records.BARRIER_SLOT_BYTES)


def _address(device: Record, location: Record) -> Value:
    peer = _peer(device, location.replica)
    return peer.origin + words(peer.table)[location.buffer] + location.offset


def _copy_eager_operands(schedule: Record, buffers: Value, target: Value) -> None:
    with count(target.f, schedule.eager.ne(0).select(schedule.operand_count, 0)) as operand:
        place = target + words(schedule.places)[operand]
        copy(place, words(buffers)[operand], words(schedule.sizes)[operand])


def _await_peer(f: Function, device: Record, replica: Value, site: Value) -> Record:
    """Emits a wait for a peer's slot, which it returns. On a failure the routine returns."""
    status, peer = Record(ControlBlock, device.memory).part("status"), _peer(device, replica)
    status.peer = replica
    theirs = _barrier_slot(peer.memory, device.replica, peer.sequence)
    check(wait_for(f, device.part("waiter"), theirs.part("sequence"), peer.sequence))
    with f.when(theirs.site.ne(site), rarely=True):
        status.peer_site = theirs.site
        f.return_(int(Code.MISMATCH))
    return theirs


def _locate_buffers(schedule: Record, peer: Record, operands: Value, table: Value) -> None:
    eager = schedule.eager.ne(0)
    peer.origin = eager.select(operands, peer.memory)
    peer.table = eager.select(schedule.places, peer.memory + table)


@routine(DeviceRecord, ScheduleRecord, int, int)
def _signal_peers(
    f: Function, device: Record, schedule: Record, site: Value, buffers: Value
) -> None:
    offer = _peer(device, device.replica).offer
    with count(f, schedule.peer_count) as number:
        replica = words(schedule.peers)[number]
        peer = _peer(device, replica)
        peer.sequence += 1
        ours = _barrier_slot(device.memory, replica, peer.sequence)
        _copy_eager_operands(schedule, buffers, ours.end_address)
        ours.site, ours.table, ours.offer = site, schedule.table, offer
        advance(f, ours.part("sequence"), peer.sequence)


@routine(DeviceRecord, ScheduleRecord, int, int)
def _await_peers(f: Function, device: Record, schedule: Record, site: Value, near: Value) -> None:
    """Waits for the peers that share this device's core if `near` is 1, or else for the others.

    Once all that share it have come, the device spins for the rest of the collective. A yield
    could only hand the core to one that has nothing to do either.
    """
    waiter, arrived = device.part("waiter"), f.variable(site.like(0))
    with count(f, schedule.peer_count) as number:
        peer = _peer(device, replica := words(schedule.peers)[number])
        with f.when(peer.shares_core.eq(near)):
            theirs = _await_peer(f, device, replica, site)
            _locate_buffers(schedule, peer, theirs.end_address, theirs.table)
            peer.offer = theirs.offer
            arrived.set(arrived.get() + 1)
    with f.when(near.ne(0) & arrived.get().eq(device.core_sharers)):
        waiter.spin_ns = waiter.unpinned_until_ns.eq(0).select(waiter.yield_ns.min(_SPIN_NS), 0)


@routine(DeviceRecord, ScheduleRecord, int, int)
def _flat_barrier(
    f: Function, device: Record, schedule: Record, site: Value, buffers: Value
) -> None:
    """Waits until every peer has reached this site, and notes where their buffers are."""
    _signal_peers(f, device, schedule, site, buffers)
    with f.when(device.core_sharers.ne(0)):
        device.part("waiter").spin_ns = 0
        check(_await_peers(f, device, schedule, site, 1))
    check(_await_peers(f, device, schedule, site, 0))


@routine(DeviceRecord, ScheduleRecord, int, int, int)
def _two_level_barrier(
    f: Function, device: Record, schedule: Record, site: Value, buffers: Value, passed: Value
) -> None:
    """Likewise. Entries travel only if no barrier of this visit has been `passed`.

    A device collects them in its slot for itself, which no other reads.
    """
    entries = _barrier_slot(device.memory, device.replica, site.like(0)).end_address
    words(entries + schedule.own_entry)[0] = schedule.table
    _copy_eager_operands(schedule, buffers, entries + schedule.own_entry + ENTRY_HEADER_BYTES)
    with routines.each(SignalRecord, schedule.signals, schedule.signal_count) as signal:
        _peer(device, signal.peer).sequence += signal.sends
    with routines.each(SignalRecord, schedule.signals, schedule.signal_count) as signal:
        held, nbytes = entries + signal.start, passed.eq(0).select(signal.nbytes, 0)
        with f.when(signal.sends.ne(0)):
            sequence = _peer(device, signal.peer).sequence
            ours = _barrier_slot(device.memory, signal.peer, sequence)
            copy(ours.end_address, held, nbytes)
            ours.site = site
            advance(f, ours.part("sequence"), sequence)
        with f.when(signal.sends.eq(0)):
            copy(held, _await_peer(f, device, signal.peer, site).end_address, nbytes)
    with count(f, passed.eq(0).select(schedule.peer_count, 0)) as number:
        entry, replica = entries + number * schedule.entry_bytes, words(schedule.peers)[number]
        with f.when(replica.ne(device.replica)):
            peer = _peer(device, replica)
            _locate_buffers(schedule, peer, entry + ENTRY_HEADER_BYTES, words(entry)[0])


def _barrier(
    f: Function, device: Record, schedule: Record, site: Value, buffers: Value, passed: Value
) -> None:
    with f.when(schedule.signal_count.eq(0)):
        check(_flat_barrier(f, device, schedule, site, buffers))
    with f.when(schedule.signal_count.ne(0)):
        check(_two_level_barrier(f, device, schedule, site, buffers, passed))


@routine(DeviceRecord, records.MoveRecord, int)
def _reduce(f: Function, device: Record, move: Record, target: Value) -> None:
    """Evaluates a move's terms on a stack, a block at a time.

    Only the last merge writes to the target and to its first copy, which may be among the terms.
    """
    stack = Pointer.on_stack(f, S64, _MAX_DEPTH)
    partials = routines.word(f, Pointer.on_stack(f, U8, _MAX_DEPTH * _BLOCK_BYTES))
    last = routines.element(Term, move.terms, move.term_count - 1)
    has_copy = move.copy_count.min(1)
    first_copy = has_copy.eq(0).select(move.part("target").address, move.copies)
    second = _address(device, Record(Term, first_copy))
    others = routines.element(Term, move.copies, has_copy).address
    with count(f, (move.nbytes + (_BLOCK_BYTES - 1)) / _BLOCK_BYTES) as block:
        start = move.start + block * _BLOCK_BYTES
        nbytes = (move.nbytes - block * _BLOCK_BYTES).min(_BLOCK_BYTES)
        elements = nbytes / move.element_bytes
        depth = f.variable(start.like(0))
        with routines.each(Term, move.terms, move.term_count) as term:
            top = f.variable(_address(device, term) + start)
            with count(f, term.merges):
                depth.set(below := depth.get() - 1)
                is_last = below.eq(0) & term.address.eq(last.address)
                partial = partials + below * _BLOCK_BYTES
                outs = [is_last.select(each + start, partial) for each in (target, second)]
                routines.call(f, move.combine, *outs, stack[below], top.get(), elements)
                top.set(partial)
            stack[depth.get()] = top.get()
            depth.set(depth.get() + 1)
        with routines.each(Term, others, move.copy_count - has_copy) as other:  # while in cache
            copy(_address(device, other) + start, target + start, nbytes)


@routine(DeviceRecord, records.Round)
def run_round(f: Function, device: Record, round: Record) -> None:
    with routines.each(records.MoveRecord, round.moves, round.move_count) as move:
        target = _address(device, move.part("target"))
        with f.when(move.term_count.eq(0)):
            words(target).cast(U8).clear(move.nbytes)
        with f.when(move.term_count.eq(1)):
            copy(target, _address(device, Record(Term, move.terms)), move.nbytes)
            with routines.each(Term, move.copies, move.copy_count) as other:
                copy(_address(device, other), target, move.nbytes)
        with f.when(move.term_count > 1):
            _reduce(f, device, move, target)


def _publish_buffers(f: Function, device: Record, schedule: Record, buffers: Value) -> Pointer:
    """Fills this device's table of buffers.

    A private one, such as a constant, is staged. So is an operand that is also its result, unless
    the plan works in place.
    """
    table, operands = words(device.memory + schedule.table), schedule.operand_count
    with count(f, operands * 2) as buffer:
        address, is_operand = words(buffers)[buffer], buffer < operands
        table[buffer] = offset = address - device.memory
        is_private = offset.bitcast(U64) >= device.memory_bytes.bitcast(U64)
        is_result = words(buffers)[is_operand.select(buffer + operands, buffer)].eq(address)
        is_overwritten = is_operand & is_result & schedule.works_in_place.eq(0)
        with f.when(is_private & schedule.eager.eq(0) | is_overwritten):
            table[buffer] = place = words(schedule.staging)[buffer]
            with f.when(is_operand):
                copy(device.memory + place, address, words(schedule.sizes)[buffer])
    table[operands * 2] = schedule.scratch
    own = _peer(device, device.replica)
    own.origin, own.table = device.memory, table
    return table


@routine(DeviceRecord, ScheduleRecord, int, int)
def _run_rounds(f: Function, device: Record, schedule: Record, site: Value, buffers: Value) -> None:
    with count(f, schedule.round_count) as number:
        _barrier(f, device, schedule, site, buffers, number)
        with f.when(schedule.exchange.ne(0)):
            check(routines.call_for_code(f, schedule.exchange, number))
        run_round(f, device, routines.element(records.Round, schedule.rounds, number))
    with f.when(schedule.eager.eq(0)):
        _barrier(f, device, schedule, site, buffers, schedule.round_count)


def _control(device: Record, replica: Value) -> Record:
    return Record(ControlBlock, _peer(device, replica).memory)


def _offer(device: Record) -> None:
    """A device never makes the same offer twice, so a latecomer claims nothing of a later one."""
    offer = Record(ControlBlock, device.memory).counter("offer")
    _peer(device, device.replica).offer = offered = (offer.atomic_load() | 1) + 2
    offer.atomic_store(offered)


@routine(DeviceRecord, int)
def _claim(f: Function, device: Record, replica: Value) -> None:
    """Returns OK to the first device that takes up a member's offer, and BUSY to the others."""
    offer, offered = _control(device, replica).counter("offer"), _peer(device, replica).offer
    return_if(offer.atomic_load().ne(offered), Code.BUSY)
    return_if(offer.compare_and_swap(offered, offered + 1).ne(offered), Code.BUSY)


@routine(DeviceRecord, int)
def _release(f: Function, device: Record, replica: Value) -> None:
    releases = _control(device, replica).part("releases")
    releases.at("value").atomic_update("add", 1)
    notify(f, releases)


@routine(DeviceRecord, ScheduleRecord, int)
def _claim_shard(f: Function, device: Record, schedule: Record, position: Value) -> None:
    """Reduces a member's shard, unless it is claimed. Whoever finishes the last releases everyone.

    Each decrement publishes a shard to the thread that makes the next, and the releases publish
    them all.
    """
    members = words(schedule.members)
    return_if(_claim(f, device, members[position]).ne(Code.OK), Code.OK)
    run_round(f, device, routines.element(records.Round, schedule.rounds, position))
    unfinished = _control(device, members[0]).counter("unfinished")
    return_if(unfinished.atomic_update("sub", 1) > 1, Code.OK)
    with count(f, schedule.round_count) as number:
        _release(f, device, members[number])


@routine(DeviceRecord, ScheduleRecord, int, int)
def _run_shards(f: Function, device: Record, schedule: Record, site: Value, buffers: Value) -> None:
    """Offers this device's shard, claims every one that it can, and waits to be released."""
    control, size = Record(ControlBlock, device.memory), schedule.round_count
    releases = control.part("releases")
    released = releases.at("value").atomic_load() + 1
    _offer(device)
    control.counter("unfinished").atomic_store(size)  # only the first member's is used
    check(_flat_barrier(f, device, schedule, site, buffers))
    with count(f, (releases.at("value").atomic_load().eq(released)).select(0, size)) as distance:
        _claim_shard(f, device, schedule, (schedule.position + distance) % size)
    check(wait_for(f, device.part("waiter"), releases, released))


@routine(DeviceRecord, ScheduleRecord, int, int)
def _run_by_core(
    f: Function, device: Record, schedule: Record, site: Value, buffers: Value
) -> None:
    """Runs a `CorePlan`. Whoever claims a core's sums makes them, and then releases everyone once.

    It releases only after the whole barrier, so no release can be taken for another visit's. The
    two blocks of sums alternate. One is written again only after a further visit, which every
    member has entered only when it had finished reading.
    """
    releases, own = _control(device, device.replica).part("releases"), _peer(device, device.replica)
    released, holders = (
        releases.at("value").atomic_load() + schedule.core_count,
        words(schedule.members),
    )
    own.sequence += 1
    block = (own.sequence & 1) * records.PARTIAL_SUMS_BYTES + records.PARTIAL_SUMS_OFFSET
    with count(f, schedule.core_count) as core:
        sums = _peer(device, holders[core]).memory + block
        words(own.table)[schedule.operand_count * 2 + 1 + core] = sums - device.memory
    _offer(device)
    _signal_peers(f, device, schedule, site, buffers)
    check(_await_peers(f, device, schedule, site, 1))
    has_claimed = _claim(f, device, holders[schedule.position]).eq(Code.OK)
    with f.when(has_claimed):
        run_round(f, device, schedule.rounds)
    check(_await_peers(f, device, schedule, site, 0))
    with f.when(has_claimed):
        _release(f, device, device.replica)
        with count(f, schedule.peer_count) as number:
            _release(f, device, words(schedule.peers)[number])
    with f.when(~has_claimed):
        device.part("waiter").spin_ns = 0  # the one that has may need this core
    check(wait_for(f, device.part("waiter"), releases, released))
    run_round(f, device, routines.element(records.Round, schedule.rounds, site.like(1)))


@routine(DeviceRecord, ScheduleRecord, int, int)
def run_schedule(
    f: Function, device: Record, schedule: Record, site: Value, buffers: Value
) -> None:
    """Runs one collective. `buffers` lists the addresses of its operands and then its results."""
    table = _publish_buffers(f, device, schedule, buffers)
    code, is_by_core = f.variable(site.like(0)), schedule.core_count.ne(0)
    with f.when(schedule.members.eq(0)):
        code.set(_run_rounds(f, device, schedule, site, buffers))
    with f.when(schedule.members.ne(0) & ~is_by_core):
        code.set(_run_shards(f, device, schedule, site, buffers))
    with f.when(is_by_core):
        code.set(_run_by_core(f, device, schedule, site, buffers))
    with f.when(device.core_sharers.ne(0)):
        device.part("waiter").spin_ns = 0
    check(code.get())
    with count(f, schedule.eager.eq(0).select(schedule.operand_count, 0)) as number:
        result = schedule.operand_count + number
        address, used = words(buffers)[result], device.memory + table[result]
        with f.when(address.ne(used), rarely=True):
            copy(address, used, words(schedule.sizes)[result])
