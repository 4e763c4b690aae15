"""`calibrate`: fits a topology's figures to programs that are timed on a real cluster."""

from __future__ import annotations

import statistics
from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo.types import Array
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from placer.topology import Topology
from replica.api import Client
from replica.client.running.executable import loaded_executable
from replica.frontend.communication import pmax
from replica.frontend.tracer.tracing import trace
from replica.frontend.transforms.control import fori_loop, while_loop
from replica.simulator.predict.collective_costs import CollectiveCosts
from replica.simulator.predict.measurement import measure
from replica.simulator.predict.single_replica import SingleReplica, compile_to_measure
from replica.topology_files import TopologySource, load_topology

_FIELDS = {"link": ("latency", "bandwidth"), "device": ("message_time", "encryption")}
_SMALL_BYTES, _LARGE_BYTES = 1 << 10, [3 << power for power in range(15, 25)]
_LARGE_SECONDS = 0.08  # beyond twice the small one, so that the rate stands out
_RUNS, _RUN_SECONDS, _MIN_TRIPS = 5, 0.1, 2
_LAYERS, _WIDTH = 20, 512  # some 60 ms on one core
_NEWTON_STEPS = 8
_LEAST_GROWTH = -0.9  # in one step, so that the unknowns stay positive


class _Sample(NamedTuple):
    site: Site
    seconds: float


def calibrate(
    client: Client, topology: TopologySource, part: Literal["link", "device", "speed"] = "link"
) -> Topology:
    """Times all-reduces, or some kernels, on a cluster, and returns a topology fitted to them.

    Args:
        client: A client with replicas on two or more hosts, which may be fewer than the topology's.
        topology: The path of a topology file, or a `Topology`. Some figures are replaced.
        part: "link" fits `latency` and `bandwidth`. "device" fits `message_time` and
            `encryption`, and needs links that are much faster than the devices. "speed" fits
            `speed`, with all replicas at work; one host is enough for that.
    """
    if not isinstance(client, Client):
        raise InvalidArgumentError(f"calibrate takes a client and then a topology, got {client!r}")
    topology = load_topology(topology)
    if not isinstance(part, str) or part not in (*_FIELDS, "speed"):
        raise InvalidArgumentError(f'part must be "link", "device" or "speed", got {part!r}')
    if part == "speed":
        return replace(topology, speed=_relative_speed(client))
    hosts = _hosts_of(client)
    small = _time_all_reduce(client, _SMALL_BYTES)
    for nbytes in _LARGE_BYTES:
        if _time_all_reduce(client, nbytes, runs=0).seconds > 2 * small.seconds + _LARGE_SECONDS:
            break
    return _fit(topology, part, hosts, [small, _time_all_reduce(client, nbytes)])


def _hosts_of(client: Client) -> list[int]:
    numbers: dict[str, int] = {}
    hosts = [numbers.setdefault(d.host, len(numbers)) for d in client.devices[: client.replicas]]
    if len(numbers) < 2:
        raise FailedPreconditionError(
            "calibrating needs replicas on two or more hosts, but all are on one; start workers "
            "on another, or give some another name with REPLICA_HOST"
        )
    return hosts


def _relative_speed(client: Client) -> float:
    """Times a dense layer here and on the cluster, in turns, as a machine's speed drifts."""

    def layers(x: Array) -> object:
        return pmax(fori_loop(0, _LAYERS, lambda _, y: np.tanh(y @ x), x)[0, 0])

    x = np.random.default_rng(0).standard_normal((_WIDTH, _WIDTH), np.float32)
    computation = trace(layers, x, replicas=client.replicas).computation
    here = SingleReplica(compile_to_measure(computation, client.replicas), [x], 0)
    there, data = client.compile(computation), client.transfer_to_server(x)
    ratios = []
    for _ in range(_RUNS):
        profiles = (client.execute(there, [data]).profile for _ in range(3))
        seconds = statistics.median(profile.nanoseconds / 1e9 for profile in profiles if profile)
        ratios.append(measure(here).on_threads(client.threads).seconds / seconds)
    return statistics.median(ratios)


def _time_all_reduce(client: Client, nbytes: int, runs: int = _RUNS) -> _Sample:
    """Takes the median of `runs` long runs, or if that is 0, times a single all-reduce."""

    def all_reduces(trips: Array, x: Array) -> object:
        return while_loop(lambda c: c[0] > 0, lambda c: (c[0] - 1, pmax(c[1])), (trips, x))

    def seconds(trips: int) -> float:
        profile = client.execute(program, [np.int32(trips), data]).profile
        assert profile
        return profile.nanoseconds / 1e9

    x = np.zeros(nbytes // 4, np.float32)
    traced = trace(all_reduces, np.int32(0), x, replicas=client.replicas)
    program, data = client.compile(traced.computation), client.transfer_to_server(x)
    [site] = (
        site for site in loaded_executable(program).code.sites if site.entry is Entry.COLLECTIVE
    )
    seconds(1)  # which connects the peers
    first = min(seconds(1) for _ in range(2))  # includes the wait for the last replica to start
    trips = max(_MIN_TRIPS, round(_RUN_SECONDS / first))
    later = [(seconds(1 + trips) - first) / trips for _ in range(runs)]
    return _Sample(site, statistics.median(later or [first]))


def _fit(
    topology: Topology, part: str, hosts: Sequence[int], samples: Sequence[_Sample]
) -> Topology:
    """Solves for a time and the inverse of a rate, in which the model is piecewise linear."""
    time, rate = _FIELDS[part]

    def trial(unknowns: Array) -> Topology:
        return replace(topology, **{time: unknowns[0], rate: 1 / unknowns[1]})

    def excess(unknowns: Array) -> Array:
        costs = CollectiveCosts(trial(unknowns), hosts)
        return np.array([costs.seconds(site) / s - 1 for site, s in samples])

    # Start too high, where the unknowns bound the model, and so its slopes are not zero.
    small, large = samples
    nbytes = large.site.operands[0].nbytes
    unknowns = _solve(excess, np.array([small.seconds, large.seconds / nbytes]))
    if abs(excess(unknowns)[1]) > 0.05:
        other = next(name for name in _FIELDS if name != part)
        raise FailedPreconditionError(
            f"an all-reduce of {nbytes:,} bytes took {large.seconds:.3g} s, "
            f"less than the topology's {' and '.join(_FIELDS[other])} allow; correct those, or "
            f'calibrate part="{other}" first'
        )
    return trial(unknowns)


def _solve(excess: Callable[[Array], Array], unknowns: Array) -> Array:
    """Newton's method. If even a time of 0 overshoots the small sample, it fits the large."""
    for _ in range(_NEWTON_STEPS):
        here, steps = excess(unknowns), np.diag(unknowns / 100)
        slopes = np.transpose([excess(unknowns + step) - here for step in steps]) * 100
        growth = np.linalg.lstsq(slopes, -here, rcond=None)[0]
        if growth[0] < _LEAST_GROWTH and slopes[1, 1]:
            growth[1] = -(here[1] + slopes[1, 0] * _LEAST_GROWTH) / slopes[1, 1]
        unknowns = unknowns * (1 + np.maximum(growth, _LEAST_GROWTH))
    return unknowns
