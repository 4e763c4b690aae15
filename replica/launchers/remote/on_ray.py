"""A cluster whose workers Ray places and replaces. The coordinator is in the client's process."""

from __future__ import annotations

import itertools
import os
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping
from concurrent.futures import Future
from dataclasses import replace
from typing import Any, NamedTuple

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from placer.placement import WorkerLocation, place
from replica import machine
from replica.api import Client
from replica.coordinator.core import Coordinator
from replica.coordinator.driver import CoordinatorDriver, Launcher
from replica.coordinator.events import Exited
from replica.coordinator.settings import checked_size, checked_threads, checked_timeout
from replica.launchers.local.cluster import describe_exit, worker_environment
from replica.launchers.remote.addresses import peer_address
from replica.launchers.remote.server import network_timing
from replica.protocol.messages import Hello
from replica.thread_queues import PollableQueue
from transport.messages.keys import Keys
from transport.messages.sockets import Listener

_LONGEST_WAIT_SECONDS = 1e6  # Ray takes no infinity


def ray_cluster(
    replicas: int,
    *,
    devices: int | None = None,
    threads: int = 1,
    placement_group: Any = None,
    strategy: str = "PACK",
    timeout: float | None = None,
) -> Client:
    """Runs each worker under a Ray actor, and returns their client once all are ready.

    It uses the Ray that `ray.init` has connected to, or else a running one. It never starts Ray.

    Args:
        replicas: How many copies of each program run together.
        devices: How many workers to start; by default `replicas`. More give more device handles.
        threads: How many threads each replica has, and how many CPUs its worker reserves.
        placement_group: A Ray placement group with a bundle for each device. By default one is
            made, and removed with the client.
        strategy: Ray's placement strategy, for the placement group that is made.
        timeout: Seconds to wait for Ray to place or replace a worker; by default
            `REPLICA_JOIN_SECONDS`, or 60.
    """
    (replicas, devices), threads = checked_size(replicas, devices), checked_threads(threads)
    if placement_group is not None and strategy != "PACK":
        raise InvalidArgumentError(
            "strategy is for the placement group that ray_cluster makes; pass it or "
            "placement_group, whose own strategy holds"
        )
    timing = network_timing()
    if timeout is not None:
        timing = replace(timing, join_seconds=checked_timeout(timeout) or timeout)
    ray, keys = _connect_to_ray(), Keys.generate()
    group = _Reservation(ray, placement_group, devices, threads, strategy)
    try:
        launcher = RayLauncher(ray, group, group.bundles(replicas, timing.join_seconds), keys)
        listener = Listener(_node_address(ray), keys)
    except BaseException:
        group.release()
        raise
    core = Coordinator(replicas, devices, timing, time.monotonic())
    return Client(CoordinatorDriver(core, listener, launcher))


def _connect_to_ray() -> Any:
    try:
        import ray
    except ImportError:
        raise FailedPreconditionError(
            "ray_cluster needs Ray: install replica with its extra `ray`"
        ) from None
    if not ray.is_initialized():
        try:
            ray.init(address=os.environ.get("RAY_ADDRESS") or "auto")
        except ConnectionError as error:
            raise FailedPreconditionError(
                f"ray_cluster found no running Ray; call ray.init() first. Ray says: {error}"
            ) from None
    return ray


def _node_address(ray: Any) -> str:
    ip = ray.util.get_node_ip_address()
    return peer_address(f"[{ip}]" if ":" in ip else ip)


class _Reservation:
    """A placement group: the user's, or one of our own."""

    def __init__(self, ray: Any, group: Any, devices: int, threads: int, strategy: str) -> None:
        self._ray, self._devices, self._is_ours = ray, devices, group is None
        self.threads = threads
        if group is None:
            try:
                group = ray.util.placement_group([{"CPU": threads}] * devices, strategy)
            except ValueError as error:
                raise InvalidArgumentError(f"Ray cannot make a placement group: {error}") from None
        elif not hasattr(group, "bundle_specs"):
            raise InvalidArgumentError(f"expected a Ray placement group, got {group!r:.100}")
        self.group = group

    def bundles(self, replicas: int, seconds: float) -> list[int]:
        """The bundle of each device, once Ray has placed them all."""
        specs = self.group.bundle_specs
        fitting = [n for n, spec in enumerate(specs) if spec.get("CPU", 0) >= self.threads]
        if len(fitting) < self._devices:
            raise InvalidArgumentError(
                f"the placement group needs {self._devices} bundles of at least {self.threads} "
                f"CPU(s), but it has {len(fitting)}"
            )
        if not self.group.wait(min(seconds, _LONGEST_WAIT_SECONDS)):
            free = self._ray.available_resources().get("CPU", 0)
            raise ResourceExhaustedError(
                f"Ray did not place {self._devices} workers of {self.threads} CPU(s) each within "
                f"{seconds:g} s; its nodes have {free:g} free"
            )
        nodes = self._ray.util.placement_group_table(self.group)["bundles_to_node_id"]
        order = place([WorkerLocation(nodes[bundle]) for bundle in fitting], replicas)
        return [fitting[n] for n in order[: self._devices]]

    def release(self) -> None:
        if self._is_ours and self._ray.is_initialized():
            self._ray.util.remove_placement_group(self.group)


class WorkerActor:
    """Runs a worker as a child process, to report its exit and keep Ray's threads out of it."""

    def run(self, coordinator: str, name: str, threads: int, keys: Keys) -> int:
        import ray

        # Containers of one machine may share a host name, though they cannot share memory.
        node = ray.get_runtime_context().get_node_id()
        environment = worker_environment() | {"REPLICA_HOST": f"{machine.host_name()}/{node[:8]}"}
        arguments = [coordinator, _node_address(ray), name, str(threads)]
        command = [sys.executable, "-P", "-m", "replica.launchers.remote.worker", *arguments]
        with subprocess.Popen(command, bufsize=0, stdin=subprocess.PIPE, env=environment) as child:
            assert child.stdin
            child.stdin.write(keys.to_bytes() + b"\n")
            return child.wait()


class _ActorWorker(NamedTuple):
    name: str
    actor: Any


class RayLauncher(Launcher):
    """Starts each worker in its bundle. If a bundle's node is lost, Ray moves it to another."""

    def __init__(self, ray: Any, group: _Reservation, bundles: list[int], keys: Keys) -> None:
        self._ray, self._group, self._bundles, self._keys = ray, group, bundles, keys
        self._actor_class = ray.remote(num_cpus=group.threads)(WorkerActor)
        self._workers: dict[int, _ActorWorker] = {}
        self._ended: PollableQueue[tuple[int, str, Future[int]]] = PollableQueue()
        self._serial = itertools.count()

    def start(self, address: str) -> None:
        self._address = address
        for device in range(len(self._bundles)):
            self.spawn(device)

    def admit(self, hello: Hello) -> Mapping[str, int]:
        return {w.name: device for device, w in self._workers.items() if w.name == hello.name}

    def spawn(self, device: int) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        self._check_ray()
        name = f"{device}.{next(self._serial)}"
        bundle = PlacementGroupSchedulingStrategy(self._group.group, self._bundles[device])
        actor = self._actor_class.options(scheduling_strategy=bundle).remote()
        self._workers[device] = _ActorWorker(name, actor)
        status = actor.run.remote(self._address, name, self._group.threads, self._keys).future()
        status.add_done_callback(lambda status: self._ended.put((device, name, status)))

    def kill(self, device: int) -> None:
        if (worker := self._workers.pop(device, None)) and self._ray.is_initialized():
            self._ray.kill(worker.actor)

    def close(self) -> None:
        self._ended.close()
        for device in list(self._workers):
            self.kill(device)
        self._group.release()

    def descriptors(self) -> list[int]:
        return [self._ended.fileno()]

    def poll(self) -> Iterator[Exited]:
        self._check_ray()
        for device, name, status in self._ended.drain():
            if (worker := self._workers.get(device)) and worker.name == name:
                self.kill(device)
                yield Exited(device, _describe_end(status))

    def _check_ray(self) -> None:
        """Raises after `ray.shutdown`, when any further call would start a new Ray."""
        if not self._ray.is_initialized():
            raise FailedPreconditionError("Ray has been shut down, and the workers with it")


def _describe_end(status: Future[int]) -> str:
    if error := status.exception():
        return f"went with its Ray actor: {str(error).strip().splitlines()[-1]}"
    return describe_exit(status.result())
