"""`local_cluster`: starts workers as child processes, and a coordinator in this process.

This module imports little, so that the workers start while the client loads.
"""

from __future__ import annotations

import contextlib
import itertools
import os
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from compiler.collector import collector_paused
from compiler.errors import ResourceExhaustedError
from compiler.validation import check_count
from placer.assignment import assign_devices
from replica._shadowing import INSTALL_FOLDER
from replica.coordinator.settings import Timing, checked_threads
from replica.launchers import limits
from replica.machine import ONE_BLAS_THREAD, usable_cores
from transport import forks
from transport.messages.private_addresses import private_address

if TYPE_CHECKING:
    from replica.api import Client
    from replica.coordinator.events import Busy, Exited
    from replica.protocol.messages import Hello

_DESCRIPTORS_PER_WORKER = 3  # its socket, its memory and its sentinel


def local_cluster(
    replicas: int | None = None, *, devices: int | None = None, threads: int = 1
) -> Client:
    """Starts one worker process per device, and returns their client once all are ready.

    Args:
        replicas: How many copies of each program run together; by default, usable cores / threads.
        devices: How many workers to start; by default `replicas`. More give more device handles.
        threads: How many threads each replica has.
    """
    threads = checked_threads(threads)
    if devices is not None:
        devices = check_count("devices", devices)
    if replicas is None:
        replicas = min(max(1, usable_cores() // threads), devices or usable_cores())
    replicas = check_count("replicas", replicas)
    devices = devices or replicas
    assign_devices(replicas, 1, devices)
    limits.check_host(devices, _DESCRIPTORS_PER_WORKER)
    timing, address = Timing.from_environment(), private_address()
    with contextlib.ExitStack() as undo:
        undo.callback(address.close)
        workers = LocalLauncher(str(address), devices, threads)
        undo.callback(workers.close)
        with collector_paused():  # these load while the workers start, which takes as long
            from replica.api import Client
            from replica.coordinator.core import Coordinator
            from replica.coordinator.driver import CoordinatorDriver
            from transport.messages.sockets import Listener
        core = Coordinator(replicas, devices, timing, time.monotonic())
        driver = CoordinatorDriver(core, Listener(address), workers, shares_memory=True)
        undo.pop_all()
    return Client(driver)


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
    """One worker's process: a module with its arguments, and maybe a `secret` on standard input."""

    def __init__(
        self, name: str, module: Sequence[str], environment: Mapping[str, str], secret: bytes = b""
    ) -> None:
        self.name = name
        self.cpu_seconds = 0.0
        # The child holds the pipe's other end, so this one becomes readable as it dies.
        self.sentinel, held = os.pipe()
        try:
            # -P keeps the user's folder off the path; a group of its own keeps Ctrl-C away.
            self.process = subprocess.Popen(
                [sys.executable, "-P", "-m", *module],
                bufsize=0,
                env=environment,
                stdin=subprocess.PIPE if secret else subprocess.DEVNULL,
                pass_fds=[held],
                process_group=0,
            )
        except BaseException:
            os.close(self.sentinel)
            raise
        finally:
            os.close(held)
        os.set_blocking(self.sentinel, False)
        if self.process.stdin:
            with contextlib.suppress(BrokenPipeError):  # its exit will be seen
                self.process.stdin.write(secret)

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
        if self.process.stdin:
            self.process.stdin.close()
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

    def admit(self, hello: Hello) -> int | None:
        return next((d for d, worker in self._by_device.items() if worker.name == hello.name), None)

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
        module = ["replica.worker", "--name", name, *self._options]
        try:
            with forks.spawn_lock:
                self._by_device[device] = WorkerProcess(name, module, self._environment)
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
