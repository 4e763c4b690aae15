"""Lets a coordinator watch and replace workers that are child processes."""

from collections.abc import Iterator, Mapping

from replica.coordinator.driver import Launcher
from replica.coordinator.events import Busy, Exited
from replica.launchers.local.processes import WorkerProcesses, describe_exit
from replica.protocol.messages import Hello


class LocalLauncher(Launcher):
    """The `Launcher` of `local_cluster`."""

    def __init__(self, workers: WorkerProcesses) -> None:
        self._workers, self._by_device = workers, workers.by_device

    def start(self, address: str) -> None:
        """Does nothing: `WorkerProcesses` has already started them."""

    def admit(self, hello: Hello) -> Mapping[str, int]:
        return {w.name: device for device, w in self._by_device.items() if w.name == hello.name}

    def spawn(self, device: int) -> None:
        self._workers.spawn(device)

    def kill(self, device: int) -> None:
        self._workers.kill(device)

    def close(self) -> None:
        self._workers.close()

    def descriptors(self) -> list[int]:
        return [worker.sentinel for worker in self._by_device.values()]

    def poll(self) -> Iterator[Exited | Busy]:
        for device in list(self._by_device):
            worker = self._by_device[device]
            if worker.has_exited():
                yield Exited(device, describe_exit(self._by_device.pop(device).reap()))
            elif worker.is_busy():
                yield Busy(device, worker.cpu_seconds)
