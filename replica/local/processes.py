"""The launcher of a local cluster: each worker is a child process."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path

from compiler.errors import ResourceExhaustedError
from replica._shadowing import INSTALL_FOLDER
from replica.coordinator.events import Busy, Exited
from replica.coordinator.shell import Launcher
from replica.local.machine import ONE_BLAS_THREAD
from replica.protocol import Hello


def worker_environment() -> dict[str, str]:
    """This process's environment, made fit for `python -P -m replica.worker`."""
    environment = os.environ | ONE_BLAS_THREAD
    if not INSTALL_FOLDER.endswith("-packages"):  # a source tree, which only this process may know
        paths = (INSTALL_FOLDER, environment.get("PYTHONPATH"))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


def describe_exit(status: int) -> str:
    """Completes a sentence about a process, given its `returncode`."""
    if status >= 0:
        return f"exited with status {status}"
    names = {int(number): number.name for number in signal.Signals}
    meaning = ", as when memory runs out" if -status == signal.SIGKILL else ""
    if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT):
        meaning = f" ({(signal.strsignal(-status) or 'a crash').lower()})"
    return f"was killed by {names.get(-status, f'signal {-status}')}{meaning}"


class WorkerProcess:
    def __init__(self, name: str, options: Sequence[str], environment: Mapping[str, str]) -> None:
        self.name = name
        self._cpu_ticks = 0
        # The child holds the pipe's other end, so this one becomes readable as it dies.
        self.sentinel, held = os.pipe()
        try:
            # -P keeps the user's folder off the path; a group of its own keeps Ctrl-C away.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", "replica.worker", "--name", name, *options],
                env=environment,
                stdin=subprocess.DEVNULL,
                pass_fds=[held],
                process_group=0,
            )
        except BaseException:
            os.close(self.sentinel)
            raise
        finally:
            os.close(held)
        os.set_blocking(self.sentinel, False)

    def has_exited(self) -> bool:
        try:
            return not os.read(self.sentinel, 1)
        except BlockingIOError:
            return self.process.poll() is not None

    def has_used_cpu(self) -> bool:
        """Since the last call."""
        before = self._cpu_ticks
        with contextlib.suppress(OSError):
            fields = Path(f"/proc/{self.process.pid}/stat").read_text().rpartition(")")[2].split()
            self._cpu_ticks = int(fields[11]) + int(fields[12])
        return self._cpu_ticks != before

    def reap(self) -> int:
        os.close(self.sentinel)
        return self.process.wait()


class LocalLauncher(Launcher):
    def __init__(self, devices: int, threads: int) -> None:
        self._count = devices
        self._options = ["--threads", str(threads), "--parent", str(os.getpid())]
        self._environment = worker_environment()
        self._workers: dict[int, WorkerProcess] = {}
        self._serial = itertools.count()

    def start(self, address: str) -> None:
        if not self._workers:  # they may have been given a head start on the shell
            self._options += ["--connect", address]
            for device in range(self._count):
                self.spawn(device)

    def admit(self, hello: Hello) -> Mapping[str, int]:
        return {w.name: device for device, w in self._workers.items() if w.name == hello.name}

    def spawn(self, device: int) -> None:
        name = f"{device}.{next(self._serial)}"
        try:
            self._workers[device] = WorkerProcess(name, self._options, self._environment)
        except OSError as error:
            raise ResourceExhaustedError(
                f"cannot start the worker of device {device} of {self._count}: {error}"
            ) from None

    def kill(self, device: int) -> None:
        if worker := self._workers.pop(device, None):
            worker.process.kill()
            worker.reap()

    def close(self) -> None:
        # A worker owns nothing that outlives it, so there is nothing for it to tidy.
        for worker in self._workers.values():
            worker.process.kill()
        while self._workers:
            self._workers.popitem()[1].reap()

    def descriptors(self) -> list[int]:
        return [worker.sentinel for worker in self._workers.values()]

    def poll(self) -> Iterator[Exited | Busy]:
        for device in list(self._workers):
            worker = self._workers[device]
            if worker.has_exited():
                yield Exited(device, describe_exit(self._workers.pop(device).reap()))
            elif worker.has_used_cpu():
                yield Busy(device)
