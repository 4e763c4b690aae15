"""Builder methods for feeds, channels and collectives. The builder threads the tokens."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from compiler.builder.arguments import Operands, Reducer, instructions
from compiler.builder.core import BuilderCore, operation
from compiler.builder.functional import as_computation
from compiler.hlo.channel import ChannelHandle, ChannelKind
from compiler.hlo.instruction import Instruction, Op
from compiler.hlo.shape import Shape
from compiler.ops.checks import one_or_tuple, only_axis
from compiler.ops.communication import collectives, replica_ids, transfers
from compiler.ops.no_ops import add_dependency
from compiler.ops.structure import after_all, member, members, replace_dim, tuple_


def _channel_attributes(op: Op, channel: ChannelHandle, refused: ChannelKind) -> dict[str, Any]:
    if channel.kind is refused:
        kinds = " or ".join(kind.value for kind in ChannelKind if kind is not refused)
        raise op.error(f"expected a {kinds} channel, got {channel}")
    return {"channel_id": channel.number, "is_host_transfer": channel.with_host}


def _group_size(op: Op, shard_count: int | None, groups: Sequence[Sequence[int]]) -> int:
    count = len(groups[0]) if shard_count is None and groups else shard_count
    if count is None or count < 1:
        raise op.error(f"needs replica_groups, or a positive shard_count, got {shard_count}")
    return count


class CommunicationMethods(BuilderCore):
    """Feeds, channels and collectives. Without `replica_groups`, all replicas form one group."""

    def _latest_token(self) -> Instruction:
        return self._token or after_all()

    def _take_data(self, received: Instruction) -> Instruction:
        self._token = self._record(member(received, 1))
        return member(received, 0)

    @operation
    def infeed(self, shape: Shape, config: str = "") -> Instruction:
        """Takes the next value, of this shape, from this replica's infeed queue."""
        both = Shape.tuple_of(shape.without_layout(), Shape.token())
        received = transfers.infeed(self._latest_token(), shape=both, infeed_config=config)
        return self._take_data(received)

    @operation
    def outfeed(self, x: Instruction, shape: Shape | None = None, config: str = "") -> None:
        """Appends `x` to this replica's outfeed queue, in the layouts of `shape`."""
        token, layouts = self._latest_token(), shape or x.shape
        sent = transfers.outfeed(x, token, outfeed_shape=layouts, outfeed_config=config)
        self._token = self._record(sent)

    @operation
    def send(self, x: Instruction, channel: ChannelHandle) -> None:
        """Queues `x` on a channel, for another computation or for the host."""
        end = _channel_attributes(transfers.send, channel, ChannelKind.HOST_TO_DEVICE)
        started = transfers.send(x, self._latest_token(), **end)
        self._token = self._record(transfers.send_done(started, **end))

    @operation
    def recv(self, shape: Shape, channel: ChannelHandle) -> Instruction:
        """Waits for the next value on a channel, from another computation or from the host."""
        end = _channel_attributes(transfers.recv, channel, ChannelKind.DEVICE_TO_HOST)
        transfer = transfers.in_flight(shape.without_layout())
        started = transfers.recv(self._latest_token(), shape=transfer, **end)
        return self._take_data(transfers.recv_done(started, **end))

    @operation
    def after_all(self, *operands: Instruction) -> Instruction:
        """Makes a token. Effects keep their order without one, but a callee may take one."""
        return after_all(*operands)

    @operation
    def add_dependency(self, x: Instruction, token: Instruction) -> Instruction:
        """Returns `x`, with an ordering dependency on `token`."""
        return add_dependency(x, token)

    @operation
    def replica_id(self) -> Instruction:
        """This replica's number, as u32."""
        return replica_ids.replica_id()

    @operation
    def partition_id(self) -> Instruction:
        """This partition's number, as u32. Partitions run as replicas."""
        return replica_ids.partition_id()

    @operation
    def all_reduce(
        self, xs: Operands, reducer: Reducer = "add", replica_groups: Sequence[Sequence[int]] = ()
    ) -> Instruction:
        """Reduces `xs` over each replica group. A list of arrays, or a tuple, gives a tuple."""
        arrays = instructions(xs)
        if len(arrays) == 1 and arrays[0].shape.is_tuple:
            return tuple_(
                *(self.all_reduce(x, reducer, replica_groups) for x in members(arrays[0]))
            )
        function = as_computation(collectives.all_reduce, reducer, arrays)
        return collectives.all_reduce(*arrays, to_apply=function, replica_groups=replica_groups)

    @operation
    def all_gather(
        self,
        xs: Operands,
        dimension: int = 0,
        shard_count: int | None = None,
        replica_groups: Sequence[Sequence[int]] = (),
    ) -> Instruction:
        """Concatenates a group's values along `dimension`. `shard_count` is the group's size."""
        op, arrays = collectives.all_gather, instructions(xs)
        count = _group_size(op, shard_count, replica_groups)
        shape = _rescale_dimension(op, arrays, dimension, count, 1)
        return op(*arrays, dimensions=(dimension,), shape=shape, replica_groups=replica_groups)

    @operation
    def reduce_scatter(
        self,
        xs: Operands,
        dimension: int = 0,
        shard_count: int | None = None,
        reducer: Reducer = "add",
        replica_groups: Sequence[Sequence[int]] = (),
    ) -> Instruction:
        """Reduces `xs` over each group, and leaves member i with block i along `dimension`."""
        op, arrays = collectives.reduce_scatter, instructions(xs)
        count = _group_size(op, shard_count, replica_groups)
        return op(
            *arrays,
            dimensions=(dimension,),
            shape=_rescale_dimension(op, arrays, dimension, 1, count),
            to_apply=as_computation(op, reducer, arrays),
            replica_groups=replica_groups,
        )

    @operation
    def all_to_all(
        self, xs: Operands, dimension: int | None = 0, replica_groups: Sequence[Sequence[int]] = ()
    ) -> Instruction:
        """Sends block i along `dimension` to member i of the group; with None, operand i."""
        dimensions = None if dimension is None else (dimension,)
        return collectives.all_to_all(
            *instructions(xs), dimensions=dimensions, replica_groups=replica_groups
        )

    @operation
    def collective_permute(
        self, xs: Operands, source_target_pairs: Sequence[Sequence[int]]
    ) -> Instruction:
        """Sends `xs` from each source replica to its target. One with no source gets zeros."""
        return collectives.collective_permute(
            *instructions(xs), source_target_pairs=source_target_pairs
        )

    @operation
    def collective_broadcast(
        self, xs: Operands, replica_groups: Sequence[Sequence[int]] = ()
    ) -> Instruction:
        """Sends the first member's `xs` to its whole group. A replica in no group gets zeros."""
        return collectives.collective_broadcast(*instructions(xs), replica_groups=replica_groups)


def _rescale_dimension(
    op: Op, arrays: Sequence[Instruction], axis: int, times: int, parts: int
) -> Shape:
    """Returns the arrays' shapes with one dimension multiplied by `times`, divided by `parts`."""
    shapes = []
    for shape in (x.shape for x in arrays):
        size, rest = divmod(shape.dims[only_axis(op, [axis], shape)] * times, parts)
        if rest:
            raise op.error(f"dimension {axis} of {shape} does not split in {parts}")
        shapes.append(shape.with_dims(replace_dim(shape.dims, axis, size)))
    return one_or_tuple(shapes)
