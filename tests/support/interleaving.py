"""Runs real threads one at a time, in an order that a seed decides, on a virtual clock."""

import heapq
import itertools
import math
import random
import sys
import threading


class _Abandoned(BaseException):
    """Unwinds the threads of a schedule that has ended."""


class Interleaver:
    """A thread gives way when it waits, and at random lines of the `preempted` modules."""

    def __init__(self, seed, preempted):
        self.random, self.now = random.Random(seed), 0.0
        self._files = {module.__file__ for module in preempted}
        self._waiting = {}  # by thread: its turn, what it waits for, and until when
        self._agenda, self._order = [], itertools.count()
        self._own_turn, self._errors = threading.Semaphore(0), []
        self._local, self._is_over = threading.local(), False

    @property
    def is_inside(self):
        """Whether the caller is one of the interleaved threads."""
        return hasattr(self._local, "turn") and not self._is_over

    def spawn(self, function):
        turn = threading.Semaphore(0)

        def main():
            self._local.turn = turn
            turn.acquire()
            sys.settrace(self._on_call)
            try:
                if not self._is_over:
                    function()
            except BaseException as error:
                self._errors.append(error)
            finally:
                self._own_turn.release()

        thread = threading.Thread(target=main, daemon=True)
        self._waiting[thread] = (turn, lambda: True, math.inf)
        thread.start()

    def after(self, seconds, action):
        """Schedules an action that needs no thread, as it never waits."""
        heapq.heappush(self._agenda, (self.now + seconds, next(self._order), action))

    def wait(self, condition=lambda: False, seconds=math.inf):
        if not self._is_over:
            turn = self._local.turn
            self._waiting[threading.current_thread()] = (turn, condition, self.now + seconds)
            self._own_turn.release()
            turn.acquire()
        if self._is_over:
            raise _Abandoned

    def run(self, is_done, check, seconds):
        """Takes steps until `is_done()`, and calls `check()` after each."""
        try:
            while not is_done():
                assert self.now < seconds, "a call never returned"
                self._step()
                if self._errors:
                    raise self._errors[0]
                check()
        finally:
            self._is_over = True
            for thread, (turn, _, _) in list(self._waiting.items()):
                turn.release()
                thread.join()

    def _step(self):
        waits = self._waiting.items()
        ready = [thread for thread, (_, met, until) in waits if until <= self.now or met()]
        due = self._agenda[0][0] if self._agenda else math.inf
        if due <= self.now:
            ready.append(None)
        if not ready:
            self.now = min(due, *(until for _, _, until in self._waiting.values()))
        elif thread := self.random.choice(ready):
            self._waiting.pop(thread)[0].release()
            self._own_turn.acquire()
        else:
            heapq.heappop(self._agenda)[2]()

    def _on_call(self, frame, event, argument):
        return self._on_line if frame.f_code.co_filename in self._files else None

    def _on_line(self, frame, event, argument):
        if event == "line" and not self._is_over and (draw := self.random.random()) < 0.06:
            self.wait(seconds=self.random.choice([0.002, 0.12]) if draw < 0.004 else 0)
        return self._on_line


class Lock:
    """A lock whose waiters give way to the other threads of an `Interleaver`."""

    def __init__(self, threads, is_reentrant=False):
        self._threads, self._is_reentrant = threads, is_reentrant
        self._owner, self._depth = None, 0
        self.on_wait = lambda: None

    def acquire(self, blocking=True):
        if self._threads.is_inside:
            while self._depth and not (self._is_reentrant and self._is_owned()):
                if not blocking:
                    return False
                self.on_wait()
                self._threads.wait(lambda: not self._depth)
            self._owner, self._depth = threading.current_thread(), self._depth + 1
        return True

    def release(self):
        self._depth -= self._threads.is_inside

    def locked(self):
        return self._depth > 0

    def _is_owned(self):  # also for `threading.Condition`
        return not self._threads.is_inside or self._owner is threading.current_thread()

    __enter__ = acquire

    def __exit__(self, *exception):
        self.release()
