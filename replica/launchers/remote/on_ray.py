"""A cluster whose workers Ray places and replaces. The coordinator is in the client's process."""

from __future__ import annotations

import math
import os
import time
from concurrent.futures import Future
from dataclasses import replace
from typing import Any

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from placer.placement import WorkerLocation, place
from replica import machine
from replica.api import Client
from replica.coordinator.core import Coordinator
from replica.coordinator.driver import Launcher
from replica.coordinator.settings import checked_size, checked_threads, checked_timeout
from replica.launchers.limits import check_descriptors
from replica.launchers.remote.addresses import peer_address
from replica.launchers.remote.agent import Agent
from replica.launchers.remote.offers import OfferDriver
from replica.launchers.remote.server import network_timing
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

    If a node is lost and Ray has no other to give, its replicas move to the nodes that are left.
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
    check_descriptors(devices, 2)  # its socket and its agent's
    timing = replace(network_timing(), gather_seconds=math.inf)  # Ray has promised every bundle
    if timeout is not None:
        timing = replace(timing, join_seconds=checked_timeout(timeout) or timeout)
    ray, keys = _connect_to_ray(), Keys.generate()
    group = _Reservation(ray, placement_group, devices, threads, strategy)
    try:
        launcher = RayLauncher(ray, group, group.bundles(replicas, timing.join_seconds), keys)
        listener = Listener(_node_address(ray), keys, timing.heartbeat_seconds)
    except BaseException:
        group.release()
        raise
    core = Coordinator(replicas, devices, timing, time.monotonic())
    return Client(OfferDriver(core, listener, launcher))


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
        """A bundle for each device, on few nodes, once Ray has placed them all."""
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

    @property
    def is_removed(self) -> bool:
        return bool(self._ray.util.placement_group_table(self.group)["state"] == "REMOVED")

    def release(self) -> None:
        if self._is_ours and self._ray.is_initialized():
            self._ray.util.remove_placement_group(self.group)


class AgentActor:
    """Offers its bundle as one device. Workers are child processes, free of Ray's threads."""

    def run(self, coordinator: str, threads: int, keys: Keys) -> None:
        import ray

        # Containers of one machine may share a host name, though they cannot share memory.
        host = f"{machine.host_name()}/{ray.get_runtime_context().get_node_id()[:8]}"
        Agent(coordinator, keys, 1, threads, _node_address(ray), host).run()


class RayLauncher(Launcher):
    """Starts an agent in each bundle. Ray restarts it, on another node if its own is lost."""

    def __init__(self, ray: Any, group: _Reservation, bundles: list[int], keys: Keys) -> None:
        self._ray, self._group, self._bundles, self._keys = ray, group, bundles, keys
        self._actors: dict[int, Any] = {}  # by bundle
        self._ended: PollableQueue[tuple[int, Future[None]]] = PollableQueue()

    def start(self, address: str) -> None:
        self._check_ray()
        self._address, for_ever = address, {"max_restarts": -1, "max_task_retries": -1}
        self._actor_class = self._ray.remote(num_cpus=self._group.threads, **for_ever)(AgentActor)
        for bundle in self._bundles:
            self._start_agent(bundle)

    def _start_agent(self, bundle: int) -> None:
        from ray.util.scheduling_strategies import PlacementGroupSchedulingStrategy

        where = PlacementGroupSchedulingStrategy(self._group.group, bundle)
        actor = self._actors[bundle] = self._actor_class.options(scheduling_strategy=where).remote()
        ending = actor.run.remote(self._address, self._group.threads, self._keys).future()
        ending.add_done_callback(lambda ending: self._ended.put((bundle, ending)))

    def close(self) -> None:
        self._ended.close()
        for actor in self._actors.values() if self._ray.is_initialized() else ():
            self._ray.kill(actor)
        self._group.release()

    def descriptors(self) -> list[int]:
        return [self._ended.fileno()]

    def poll(self) -> tuple[()]:
        self._check_ray()
        for bundle, ending in self._ended.drain():
            error: Any = ending.exception()
            was_killed = isinstance(error, self._ray.exceptions.RayActorError)  # as by `ray.kill`
            if not was_killed or error.actor_init_failed or self._group.is_removed:
                cause = str(error or "it has ended").strip().splitlines()[-1]
                raise FailedPreconditionError(f"Ray cannot keep a worker's actor running: {cause}")
            self._start_agent(bundle)
        return ()

    def _check_ray(self) -> None:
        """Raises after `ray.shutdown`, when any further call would start a new Ray."""
        if not self._ray.is_initialized():
            raise FailedPreconditionError("Ray has been shut down, and the workers with it")
