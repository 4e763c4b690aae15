"""Arrays with a row on each replica. Rows that are all alike travel once, up or down."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from compiler.builder import Builder
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.spmd.sharding import Sharding
from replica.client.buffers.digests import Digests
from replica.client.buffers.global_data import GlobalData, arrays_in, block_of, download_into
from replica.client.buffers.shards import write_shards
from replica.client.core import ClientCore
from replica.client.devices.cluster import DeviceHandle
from replica.dispatch.compiled_function import Lowered
from replica.dispatch.on_cluster import ClusterFunction, ShardedArray

# What the client copies in the time that compiling and running a broadcast would take.
_MAX_SENT_BYTES, _MAX_COPIED_BYTES = 1 << 20, 256 << 20
_ROUND_TRIP_BYTES = 64 << 10  # which take as long to send


def put_rows(
    client: ClientCore, stacks: Sequence[Array], device: DeviceHandle | None = None
) -> list[ShardedArray]:
    """Gives replica r row r of each stack. A stack with one row is for all replicas."""
    everybody, replicas = client.cluster.everybody, client.replicas
    sharding = Sharding.stacked(0, replicas)
    shared = [n for n, stack in enumerate(stacks) if len(stack) == 1]
    handles: dict[int, GlobalData] = {}
    if shared and _repays_broadcast(client, sum(stacks[n].nbytes for n in shared)):
        arrays = [stacks[n][0, ...] for n in shared]
        handles.update(zip(shared, _broadcast(client, arrays, device)))
    if rest := [n for n in range(len(stacks)) if n not in handles]:
        rows = [sharding.shards(stacks[n]) * (replicas // len(stacks[n])) for n in rest]
        handles.update(zip(rest, client.put_shards(everybody, rows, device)))
    types = (Shape(stack.dtype, (replicas, *stack.shape[1:])) for stack in stacks)
    return [ShardedArray(client, handles[n], sharding, t, everybody) for n, t in enumerate(types)]


def fetch_rows(arrays: Sequence[ShardedArray], stacks: Sequence[Array]) -> None:
    """Fills row r of each stack from replica r. A stack with one row is read from replica 0."""
    tall, downloads = [n for n, stack in enumerate(stacks) if len(stack) > 1], []
    for replica in range(max(map(len, stacks), default=0)):
        read = tall if replica else range(len(stacks))
        rows = [[stacks[n][replica, ...]] for n in read]
        downloads.append(([arrays[n].data for n in read], replica, rows))
    download_into(downloads)


def fetch_distinct_rows(array: ShardedArray, first_row: Array) -> Array:
    """All rows of an array, or only the first if the others equal it. None is read twice."""
    firsts: dict[bytes, int] = {}
    digests = Digests([array.data]).result()
    sources = [firsts.setdefault(digest, replica) for replica, digest in enumerate(digests)]
    if len(firsts) == 1:
        return first_row
    stack = np.repeat(first_row, len(sources), 0)
    download_into(([array.data], r, [[stack[r, ...]]]) for r in firsts.values() if r)
    for replica, source in enumerate(sources):
        stack[replica] = stack[source]
    return stack


def spread(function: ClusterFunction[None], expendable: Sequence[ShardedArray]) -> bool:
    """Lets a function's replicas move to new hosts. Returns whether that has lost the arrays."""
    client = function.client
    if client.session.link.shares_memory:
        return False
    blocks = [*(block_of(array.data) for array in expendable), *client.constants.blocks()]
    return client.cluster.device(function.device).spread(blocks)


def _repays_broadcast(client: ClientCore, nbytes: int) -> bool:
    others = client.replicas - 1
    if client.session.link.shares_memory:
        return others * nbytes > _MAX_COPIED_BYTES
    return nbytes > 0 and others * (nbytes + _ROUND_TRIP_BYTES) > _MAX_SENT_BYTES


def _broadcast(
    client: ClientCore, arrays: Sequence[Array], device: DeviceHandle | None
) -> list[GlobalData]:
    """Uploads arrays to replica 0, which sends them on as bytes, so that no NaN is changed."""
    shapes, everybody = [Shape(np.uint8, [x.nbytes]) for x in arrays], client.cluster.everybody
    lowered = Lowered.uniform(_broadcast_of(shapes), Sharding.replicated(client.replicas), None)
    function = ClusterFunction(lowered, client, device=device)
    epoch = client.cluster.device(function.device).await_workers()
    blocks = function.allocate_results(range(len(arrays)))
    write_shards(epoch, 0, blocks, arrays)
    raw = [epoch.shard_layout(everybody, shape.dtype, shape.dims) for shape in shapes]
    results = function.run_shards(arrays_in(blocks, raw))
    layouts = [epoch.shard_layout(everybody, x.dtype, x.shape) for x in arrays]
    return arrays_in(list(map(block_of, results)), layouts)


def _broadcast_of(shapes: Sequence[Shape]) -> Computation:
    b = Builder("broadcast_state")
    sent = b.collective_broadcast([b.parameter(n, shape) for n, shape in enumerate(shapes)])
    return b.build(sent if sent.shape.is_tuple else b.tuple(sent))
