"""Runs a snapshot again, playing the host's part as it was recorded."""

from __future__ import annotations

import contextlib
from collections import deque
from collections.abc import Callable
from typing import TYPE_CHECKING, TypeAlias

from compiler.abi import Entry
from compiler.errors import DeadlineExceededError, InvalidArgumentError, UnimplementedError
from compiler.hlo.channel import ChannelHandle, ChannelKind
from compiler.hlo.values import HostValue
from compiler.options import CompileOptions
from compiler.program import Program
from replica.client.global_data import GlobalData
from replica.client.handles import DeviceHandle, ExecutionOptions
from replica.client.snapshot import Snapshot

if TYPE_CHECKING:
    from replica.client.core import Client

# Passes one value. It raises if there is none, or no room.
Move: TypeAlias = Callable[[], object]

_IDLE_SECONDS = 0.005


def replay(client: Client, snapshot: Snapshot, device: DeviceHandle | None = None) -> GlobalData:
    if snapshot.replicas != client.replicas:
        raise InvalidArgumentError(
            f"the snapshot is of {snapshot.replicas} replica(s), not {client.replicas}"
        )
    options = CompileOptions(flush_subnormals=snapshot.flush_subnormals)
    executable = client.compile(snapshot.computation, options=options)
    moves = _host_moves(client, snapshot, executable._program, device)
    by_parameter = zip(*(record.arguments for record in snapshot.records))
    arguments = [
        None if values[0] is None else client.transfer_to_replicas(values, device)
        for values in by_parameter
    ]
    run = client.execute_async(
        executable, arguments, device=device, options=ExecutionOptions(seed=snapshot.seed)
    )
    try:
        while True:
            is_done = run.done()
            if not sum(map(_try, moves)):
                if is_done:
                    return run.result()
                with contextlib.suppress(TimeoutError):
                    run.exception(_IDLE_SECONDS)
    finally:
        run.cancel()


def _try(move: Move) -> bool:
    try:
        move()
    except (DeadlineExceededError, IndexError):
        return False
    return True


def _host_moves(
    client: Client, snapshot: Snapshot, program: Program, device: DeviceHandle | None
) -> list[Move]:
    """A move for each queue of each replica. What the program gives out is dropped."""

    def feeding(replica: int, channel: int | None, values: deque[HostValue]) -> Move:
        def move() -> None:
            if channel is None:
                client.transfer_to_infeed(values[0], replica, device=device, timeout=0)
            else:
                handle = ChannelHandle(channel, ChannelKind.HOST_TO_DEVICE)
                client.send_to_device(values[0], handle, replica, device=device, timeout=0)
            values.popleft()

        return move

    def draining(replica: int, channel: int | None) -> Move:
        if channel is None:
            return lambda: client.transfer_from_outfeed(None, replica, device=device, timeout=0)
        handle = ChannelHandle(channel, ChannelKind.DEVICE_TO_HOST)
        return lambda: client.receive_from_device(handle, None, replica, device=device, timeout=0)

    moves = []
    for entry, channel in _host_queues(program):
        for replica, record in enumerate(snapshot.records):
            if entry in (Entry.OUTFEED, Entry.SEND):
                moves.append(draining(replica, channel))
            else:
                received = [value for number, value in record.received if number == channel]
                values = record.infeed if channel is None else received
                moves.append(feeding(replica, channel, deque(values)))
    return moves


def _host_queues(program: Program) -> set[tuple[Entry, int | None]]:
    queues: set[tuple[Entry, int | None]] = set()
    for site in program.sites:
        if site.entry in (Entry.INFEED, Entry.OUTFEED):
            queues.add((site.entry, None))
        elif site.with_host:
            queues.add((site.entry, site.channel))
        elif site.entry in (Entry.SEND, Entry.RECEIVE):
            raise UnimplementedError(
                f"cannot replay {program.name} alone: {site.label} talks to another computation"
            )
    return queues
