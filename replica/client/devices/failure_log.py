"""`FailureLog`: what has gone wrong on a device handle, and whether the user has been told."""

import threading

from replica.protocol.messages import Failure


class FailureLog:
    """Lets a call that waits on a queue raise the failure of the run that it depends on.

    Its attributes are for others to read only.

    Attributes:
        latest: The failure of the latest run, or a worker's loss, until the next run or reset.
        count: How many failures there have been.
        was_raised: Whether some call has raised the latest failure.
        needs_reset: Whether a worker's loss may have left values in the others' queues.
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.latest: Failure | None = None
        self.count = 0
        self.was_raised = self.needs_reset = False

    def record(self, failure: Failure) -> None:
        with self._lock:
            self.was_raised &= failure == self.latest  # one loss fails many calls
            self.latest = failure
            self.count += 1

    def mark_raised(self) -> bool:
        """Notes that the user is being told, and returns whether this is the first time."""
        with self._lock:
            is_first, self.was_raised = not self.was_raised, True
        return is_first

    def require_reset(self) -> None:
        self.needs_reset = True

    def note_new_run(self) -> None:
        self.latest = None

    def note_reset(self) -> None:
        self.latest, self.needs_reset = None, False
