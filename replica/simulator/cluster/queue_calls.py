"""The client's calls that wait on a simulated device's queues."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ReplicaError
from compiler.hlo.types import Array
from replica.protocol.messages import Dequeue, Enqueue, Message, Values
from replica.protocol.packing import arrays_of
from replica.simulator.clock import VirtualClock
from replica.simulator.queues import RowFormat, SimulatedQueue
from transport.shm.value_format import format_of


class QueueCall:
    """Serves an `Enqueue` or a `Dequeue`, and gives `answer` its results or its error."""

    def __init__(
        self,
        operation: Enqueue | Dequeue,
        queue: SimulatedQueue,
        clock: VirtualClock,
        answer: Callable[[tuple[Message, ...] | ReplicaError], None],
    ) -> None:
        self._operation, self._queue, self._clock, self._answer = operation, queue, clock, answer
        self._resets, self._is_over = queue.resets, False
        self._count = 0  # of the values given or taken
        self._offered: tuple[RowFormat, Array] | None = None
        self._taken: list[tuple[RowFormat, Array]] = []
        timeout = operation.timeout
        self._timer = None if timeout is None else clock.after(timeout, self._end, is_work=False)

    def attempt(self) -> None:
        if self._is_over:
            return
        operation, queue = self._operation, self._queue
        if queue.resets != self._resets:
            self._end(FailedPreconditionError(f"the {queue.name} was reset during the wait"))
        elif isinstance(operation, Enqueue):
            self._enqueue(operation.values)
        else:
            self._dequeue(operation)
        if not self._is_over:
            queue.watch(self.attempt)

    def interrupt(self) -> None:
        self._end(None if self._taken else FailedPreconditionError("the wait was interrupted"))

    def _enqueue(self, values: Values) -> None:
        queue = self._queue
        if queue.closed:
            return self._end(FailedPreconditionError(f"the {queue.name} is closed"))
        form, rows = self._offered = self._offered or _rows_of(values)
        if len(fitting := rows[self._count :][: queue.room_for(form)]):
            queue.put(form, fitting)
            self._count += len(fitting)
        if self._count == values.count:
            self._end()

    def _dequeue(self, wanted: Dequeue) -> None:
        queue, form = self._queue, None if wanted.shape is None else RowFormat.of(wanted.shape)
        while len(queue) and self._count < wanted.limit:
            if form and not queue.begins_with(form):
                error = InvalidArgumentError(
                    f"expected {wanted.shape} from the {queue.name}, but the next value is "
                    f"{queue.peek()}; it is still there"
                )
                return self._end(None if self._taken else error)
            self._taken.append((queue.next_form, rows := queue.take(wanted.limit - self._count)))
            self._count += len(rows)
        if self._count >= wanted.at_least:
            self._end()

    def _end(self, error: ReplicaError | None = None) -> None:
        self._is_over = True
        self._clock.cancel(self._timer)
        self._answer(error or self._results())

    def _results(self) -> tuple[Message, ...]:
        if isinstance(self._operation, Enqueue):
            return (replace(self._operation.values, count=self._count, leaves=()),)
        if not self._taken:
            return ()
        forms, batches = zip(*self._taken)
        rows = np.concatenate(batches)
        frames = tuple(rows[:, part].tobytes() for part in forms[0].parts)
        return (Values(forms[0].shape, len(rows), frames),)


def _rows_of(values: Values) -> tuple[RowFormat, Array]:
    """From a stack for each leaf, to a row for each value."""
    form = RowFormat.of(values.shape)
    stacks = arrays_of(values.leaves, format_of(values.shape).leaves, values.count)
    rows = np.empty((values.count, form.nbytes), np.uint8)
    for stack, part, nbytes in zip(stacks, form.parts, form.sizes):
        rows[:, part] = np.frombuffer(stack.tobytes(), np.uint8).reshape(values.count, nbytes)
    return form, rows
