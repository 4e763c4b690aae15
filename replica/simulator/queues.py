"""A simulated device's feeds and channels, and the client's calls that wait on them."""

from __future__ import annotations

from collections import deque
from collections.abc import Callable
from dataclasses import replace
from typing import NamedTuple

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ReplicaError
from compiler.hlo.shape import Shape
from replica.protocol import Dequeue, Enqueue, Message, Values
from replica.protocol.packing import arrays_of
from replica.simulator.clock import Action, Clock
from transport.formats import format_of
from transport.memory import DEFAULT_QUEUE_BYTES


class Form(NamedTuple):
    """What a queue needs to know of a shape."""

    shape: Shape
    fingerprint: int
    room: int  # that a value takes; two of any size fit
    sizes: tuple[int, ...]  # of its leaves

    @staticmethod
    def of(shape: Shape) -> Form:
        format = format_of(shape)
        sizes = tuple(leaf.nbytes for leaf in format.leaves)
        room = min(format.record.stride, DEFAULT_QUEUE_BYTES // 2)
        return Form(shape, format.record.fingerprint, room, sizes)


class Queue:
    """Holds as much as a real one. No call waits: callers `watch` it and try again."""

    def __init__(self, name: str, clock: Clock) -> None:
        self.name, self._clock = name, clock
        self.closed, self.resets = False, 0
        self._values = deque[tuple[Form, list[bytes]]]()
        self._nbytes = 0
        self._watchers: list[Action] = []

    def __len__(self) -> int:
        return len(self._values)

    def peek(self) -> Shape | None:
        return self._values[0][0].shape if self._values else None

    def begins_with(self, form: Form) -> bool:
        return bool(self._values) and self._values[0][0].fingerprint == form.fingerprint

    def has_room(self, form: Form) -> bool:
        return self._nbytes + form.room <= DEFAULT_QUEUE_BYTES

    def put(self, form: Form, leaves: list[bytes]) -> None:
        self._values.append((form, leaves))
        self._nbytes += form.room
        self._notify()

    def take(self) -> tuple[Form, list[bytes]]:
        value = self._values.popleft()
        self._nbytes -= value[0].room
        self._notify()
        return value

    def close(self) -> None:
        self.closed = True
        self._notify()

    def reset(self) -> None:
        self._values.clear()
        self.closed, self.resets, self._nbytes = False, self.resets + 1, 0
        self._notify()

    def watch(self, action: Action) -> None:
        """Has it called once, after the next change."""
        self._watchers.append(action)

    def _notify(self) -> None:
        while self._watchers:
            self._clock.after(0, self._watchers.pop(0))


class QueueCall:
    """Serves an `Enqueue` or a `Dequeue`, and gives `answer` its results or its error."""

    def __init__(
        self,
        operation: Enqueue | Dequeue,
        queue: Queue,
        clock: Clock,
        answer: Callable[[tuple[Message, ...] | ReplicaError], None],
    ) -> None:
        self._operation, self._queue, self._clock, self._answer = operation, queue, clock, answer
        self._resets, self._is_over = queue.resets, False
        self._given = 0
        self._stacks: list[tuple[bytes, int]] = []  # of each leaf to give, and the size of one
        self._taken: list[tuple[Form, list[bytes]]] = []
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
        queue, form = self._queue, Form.of(values.shape)
        if queue.closed:
            return self._end(FailedPreconditionError(f"the {queue.name} is closed"))
        if not self._stacks:
            stacks = arrays_of(values.leaves, format_of(values.shape).leaves, values.count)
            self._stacks = [(stack.tobytes(), n) for stack, n in zip(stacks, form.sizes)]
        while (given := self._given) < values.count and queue.has_room(form):
            queue.put(form, [stack[given * n : (given + 1) * n] for stack, n in self._stacks])
            self._given += 1
        if self._given == values.count:
            self._end()

    def _dequeue(self, wanted: Dequeue) -> None:
        queue, form = self._queue, None if wanted.shape is None else Form.of(wanted.shape)
        while len(queue) and len(self._taken) < wanted.limit:
            if form and not queue.begins_with(form):
                error = InvalidArgumentError(
                    f"expected {wanted.shape} from the {queue.name}, but the next value is "
                    f"{queue.peek()}; it is still there"
                )
                return self._end(None if self._taken else error)
            self._taken.append(queue.take())
        if len(self._taken) >= wanted.at_least:
            self._end()

    def _end(self, error: ReplicaError | None = None) -> None:
        self._is_over = True
        self._clock.cancel(self._timer)
        self._answer(error or self._results())

    def _results(self) -> tuple[Message, ...]:
        if isinstance(self._operation, Enqueue):
            return (replace(self._operation.values, count=self._given, leaves=()),)
        if not self._taken:
            return ()
        forms, values = zip(*self._taken)
        frames = tuple(b"".join(parts) for parts in zip(*values))
        return (Values(forms[0].shape, len(values), frames),)
