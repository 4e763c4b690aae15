"""Feeds the rows of an `--infeed` file to a program, and collects what it sends to the outfeed."""

import itertools
import operator
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import Future
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import optree

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED, Array
from compiler.hlo.values import HostValue, flatten, shape_of, unflatten
from compiler.ops.communication.feeds import infeed
from compiler.ops.control import Call
from placer.placement import natural_order
from replica.client.buffers.global_data import GlobalData
from replica.client.core import ClientCore
from replica.client.devices.queues import QueueId, WorkerQueues
from replica.client.running.pump import Consumer, Producer, pump
from replica.data.dataset import Dataset
from replica.training.step_loop import parameter_order
from replica.trees import tree_flatten, tree_leaves

Batch = list[HostValue]  # by replica


class BatchLayout(NamedTuple):
    """How a program takes one replica's rows of a file."""

    order: list[int]  # for each array that it takes, which of a batch's leaves that is
    rows: int
    has_mask: bool

    @property
    def parameters(self) -> int:
        return len(self.order) + self.has_mask


def batch_layout(path: Path, shapes: Sequence[Shape], taker: str) -> BatchLayout:
    """Matches a file against `shapes`, which errors call `taker`.

    They must end with a batch of each of the file's arrays, and perhaps a mask.
    """
    first = next(iter(Dataset(path, batch_size=1).shards(1)), None)
    if first is None:
        raise InvalidArgumentError(f"{path} has no rows")
    leaves, structure = tree_flatten(first[0][0])
    order = _array_order(path, structure)
    row = [shape_of(leaves[index]) for index in order]
    rows = shapes[-1].dims[0] if shapes and shapes[-1].dims else 1
    batch = [shape.with_dims((rows, *shape.dims[1:])) for shape in row]
    for expected in [*batch, Shape(PRED, (rows,))], batch:
        if rows and list(shapes[-len(expected) :]) == expected:
            return BatchLayout(order, rows, len(expected) > len(row))
    raise InvalidArgumentError(
        f"{taker} must end with a batch of the arrays in {path}, such as {Shape.tuple_of(*batch)}, "
        f"and perhaps a mask pred[{rows}]; got {Shape.tuple_of(*shapes)}"
    )


def _array_order(path: Path, batch: optree.PyTreeSpec) -> list[int]:
    """The order of a file's arrays, which is refused if its keys leave it unclear."""
    keys = [[str(key) for key in leaf_path] for leaf_path in batch.paths()]
    order = parameter_order(batch)
    by_number = sorted(order, key=lambda index: list(map(natural_order, keys[index])))
    for first, second in zip(order, by_number):
        if first != second:
            raise InvalidArgumentError(
                f"{path}: {'.'.join(keys[first])} sorts before {'.'.join(keys[second])} as text "
                "and after it by number, so the order of the arrays is unclear; save them in the "
                "order of the parameters, as in np.savez(file, x, y)"
            )
    return order


def infeed_values(path: Path, shape: Shape, replicas: int) -> Iterator[Batch]:
    """For each global batch, the value of `shape` that each replica gets."""
    leaves = list(shape.leaves())
    try:
        layout = batch_layout(path, leaves, "the infeed")
    except InvalidArgumentError as error:  # it may take one row at a time
        try:
            layout = batch_layout(path, [x.with_dims((1, *x.dims)) for x in leaves], "the infeed")
        except InvalidArgumentError:
            raise error from None
    if len(leaves) != layout.parameters:
        raise InvalidArgumentError(
            f"{path} holds {len(layout.order)} array(s), but the infeed is {shape}"
        )

    def value(batch: Any, mask: Array) -> HostValue:
        if not layout.has_mask and not mask.all():
            raise InvalidArgumentError(
                f"the rows of {path} do not fill whole batches of {layout.rows} for each of "
                f"{replicas} replica(s); end the infeed's tuple with a pred mask to allow padding"
            )
        given = tree_leaves(batch)
        arrays = zip([*(given[index] for index in layout.order), mask], leaves)
        return unflatten(shape, [array.reshape(leaf.dims) for array, leaf in arrays])

    shards = Dataset(path, batch_size=layout.rows * replicas).shards(replicas)
    return ([value(*shard) for shard in each] for each in shards)


def infeeds_per_run(module: Computation) -> int | None:
    """How many values a run takes from the infeed, or None if a loop or a branch decides."""
    counts: dict[Computation, int | None] = {}
    for each in module.walk():
        parts = [
            counts[callee] if isinstance(i.op, Call) or counts[callee] == 0 else None
            for i in each.instructions
            for callee in i.called
        ]
        own = sum(i.op is infeed for i in each.instructions)
        counts[each] = None if None in parts else own + sum(filter(None, parts))
    return counts[module]


class QueueServer:
    """Runs a program while feeding it batches, and keeps all that it sends to the outfeed."""

    def __init__(self, client: ClientCore, start: Callable[[], Future[GlobalData]]) -> None:
        self._client, self._start, self._device = client, start, client.cluster.device(None)
        self._producers: list[Producer] = []
        self._consumers = [
            Consumer(self._device, replica, "outfeed", partial(self._record, replica))
            for replica in range(client.replicas)
        ]
        self._received: dict[Shape, list[list[HostValue]]] = defaultdict(
            lambda: [[] for _ in range(client.replicas)]
        )

    def run(self, batches: Iterable[Batch] = (), *, are_last: bool = True) -> GlobalData:
        """Runs the program once. It fails if it reads past the last batches."""
        self._producers = [
            Producer(
                self._device, r, "infeed", map(operator.itemgetter(r), own), closes_infeed=are_last
            )
            for r, own in enumerate(itertools.tee(batches, self._client.replicas))
        ]
        return pump(self._start(), self._producers, self._consumers)

    def run_repeatedly(self, batches: Iterator[Batch], each: int) -> Iterator[GlobalData]:
        """Runs a program that reads `each` batches, as often as the data allows."""
        while chunk := list(itertools.islice(batches, each)):
            if len(chunk) < each:
                raise InvalidArgumentError(
                    f"a run reads {each} batches, but only {len(chunk)} are left for the last"
                )
            yield self.run(chunk, are_last=False)

    def _record(self, replica: int, value: HostValue) -> None:
        self._received[shape_of(value)][replica].append(value)

    def has_leftovers(self) -> bool:
        """Whether any replica has left batches unread, after the last run."""
        queue = QueueId(0, "infeed")
        counts = WorkerQueues(self._client.session, self._client.replicas).count({queue})
        is_all_sent = all(producer.is_exhausted for producer in self._producers)
        return not is_all_sent or any(count.held for count in counts[queue])

    def outfeed_arrays(self) -> dict[str, Array]:
        """Each array of each shape sent, as `[step, replica, ...]` if all replicas sent as many."""
        arrays, numbers = {}, itertools.count()
        for shape, by_replica in self._received.items():
            sent = [[list(flatten(value)) for value in values] for values in by_replica]
            for index, leaf in enumerate(shape.leaves()):
                name = f"outfeed{next(numbers)}"
                stacks = [np.array([v[index] for v in values], leaf.dtype) for values in sent]
                if len(set(map(len, stacks))) == 1:
                    arrays[name] = np.stack(stacks, axis=1)
                else:
                    arrays |= {f"{name}_replica{r}": stack for r, stack in enumerate(stacks)}
        return arrays
