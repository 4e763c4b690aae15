"""Workers as child processes. This imports little, so that they start while the client loads."""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import subprocess
import sys
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from compiler.errors import ResourceExhaustedError
from replica._shadowing import INSTALL_FOLDER
from replica.machine import ONE_BLAS_THREAD
from transport import forks

if TYPE_CHECKING:
    from replica.coordinator.events import Busy, Exited
    from replica.protocol.messages import Hello


def worker_environment() -> dict[str, str]:
    """This process's environment, made fit for `python -P -m replica.worker`."""
    environment = os.environ | ONE_BLAS_THREAD
    if not INSTALL_FOLDER.endswith("-packages"):  # a source tree, which only this process may know
        paths = (INSTALL_FOLDER, environment.get("PYTHONPATH"))
        environment["PYTHONPATH"] = os.pathsep.join(filter(None, paths))
    return environment


def describe_exit(status: int) -> str:
    """Says how a process with this `returncode` ended, as in "was killed by SIGSEGV"."""
    if status >= 0:
        return f"exited with status {status}"
    names = {int(number): number.name for number in signal.Signals}
    meaning = ", as when memory runs out" if -status == signal.SIGKILL else ""
    if -status in (signal.SIGSEGV, signal.SIGBUS, signal.SIGILL, signal.SIGFPE, signal.SIGABRT):
        meaning = f" ({(signal.strsignal(-status) or 'a crash').lower()})"
    return f"was killed by {names.get(-status, f'signal {-status}')}{meaning}"


class WorkerProcess:
    """One worker's process."""

    def __init__(self, name: str, options: Sequence[str], environment: Mapping[str, str]) -> None:
        self.name = name
        self.cpu_seconds = 0.0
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

    def is_busy(self) -> bool:
        """Whether it has used the CPU since the last call, or is waiting for its turn to."""
        before, folder = self.cpu_seconds, Path(f"/proc/{self.process.pid}")
        with contextlib.suppress(OSError):
            user, system = _stat(folder)[11:13]
            self.cpu_seconds = (int(user) + int(system)) / os.sysconf("SC_CLK_TCK")
            threads = (folder / "task").iterdir()
            return self.cpu_seconds != before or any(_stat(t)[0] == "R" for t in threads)
        return self.cpu_seconds != before

    def reap(self) -> int:
        os.close(self.sentinel)
        return self.process.wait()


def _stat(folder: Path) -> list[str]:
    """The fields of a process's or thread's `stat` file, from its state on."""
    return (folder / "stat").read_text().rpartition(")")[2].split()


class LocalLauncher:
    """The `Launcher` of a local cluster. Its processes start at once, before the coordinator."""

    def __init__(self, address: str, devices: int, threads: int) -> None:
        self._count = devices
        self._by_device: dict[int, WorkerProcess] = {}
        self._options = ["--connect", address, f"--threads={threads}", f"--parent={os.getpid()}"]
        self._environment = worker_environment()
        self._serial = itertools.count()
        try:
            for device in range(devices):
                self.spawn(device)
        except BaseException:
            self.close()
            raise

    def start(self, address: str) -> None:
        """The constructor has started them."""

    def admit(self, hello: Hello) -> Mapping[str, int]:
        return {w.name: device for device, w in self._by_device.items() if w.name == hello.name}

    def descriptors(self) -> list[int]:
        return [worker.sentinel for worker in self._by_device.values()]

    def poll(self) -> Iterator[Exited | Busy]:
        from replica.coordinator.events import Busy, Exited

        for device in list(self._by_device):
            worker = self._by_device[device]
            if worker.has_exited():
                yield Exited(device, describe_exit(self._by_device.pop(device).reap()))
            elif worker.is_busy():
                yield Busy(device, worker.cpu_seconds)

    def spawn(self, device: int) -> None:
        name = f"{device}.{next(self._serial)}"
        try:
            with forks.spawn_lock:
                self._by_device[device] = WorkerProcess(name, self._options, self._environment)
        except OSError as error:
            raise ResourceExhaustedError(
                f"cannot start the worker of device {device} of {self._count}: {error}"
            ) from None

    def kill(self, device: int) -> None:
        if worker := self._by_device.pop(device, None):
            worker.process.kill()
            worker.reap()

    def close(self) -> None:
        # A worker owns nothing that outlives it, so there is nothing for it to tidy.
        for worker in self._by_device.values():
            worker.process.kill()
        while self._by_device:
            self._by_device.popitem()[1].reap()
