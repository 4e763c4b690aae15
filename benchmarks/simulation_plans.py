"""Plans beside the whole `run_steps` jobs that they predict, on real workers and shaped links.

python benchmarks/simulation_plans.py [--json] [--tcp bbr] [--only CLUSTER[:JOB,...] ...]

The hosts are network namespaces, so it needs what `simulation_accuracy.py` needs. The device and
each kind of link are calibrated once, by all-reduces on two hosts, and no job takes part in that.
Eight hosts or more queue for this machine's cores, which adds latency, so their links are
calibrated on as many.
A job's measured time is that of the whole call, with its input, and with its code in the cache.
TCP is Reno, which with no losses fills a link as Linux's default, CUBIC, does. BBR stalls on links
this slow, whose queues last far longer than a round trip, and more so the more hosts there are.

A job that runs on several counts of like hosts also checks the recommendation: the measured best is
the count that the same rule picks from the measured times.
"""

import argparse
import contextlib
import json
import math
import statistics
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shaping
from simulation import network, sgd_step
from simulation_accuracy import Commands, namespaces

import replica

JOB_SECONDS = 2.5


class Cluster(NamedTuple):
    hosts: int
    devices: int
    link: str
    jobs: tuple[str, ...] = ()
    hosts_per_rack: int | None = None
    tcp: str = "reno"


# Mbit/s, and ms. The hosts share this machine's cores, which the model does not know, so the more
# of them there are, the slower their links must be for those cores to matter little.
LINKS = {"unshaped": (100_000, 0), "fast": (100, 0), "slow": (10, 0), "far": (30, 10)}
OVERSUBSCRIPTION, MANY_HOSTS = 4, 8
CLUSTERS = {
    "1x1": Cluster(1, 1, "fast", ("wide", "deep", "stream")),
    "2x1": Cluster(2, 1, "fast", ("wide", "deep", "stream", "score", "train")),
    "2x1-far": Cluster(2, 1, "far", ("small", "score")),
    "4x1-far": Cluster(4, 1, "far", ("small", "score")),
    "2x1-slow": Cluster(2, 1, "slow", ("ring", "medium")),
    "4x1-slow": Cluster(4, 1, "slow", ("ring", "medium")),
    "8x1-slow": Cluster(8, 1, "slow", ("ring", "medium")),
    "16x1-slow": Cluster(16, 1, "slow", ("ring", "medium")),
    "2x4-slow": Cluster(2, 4, "slow", ("medium", "small")),
    "4x2-slow": Cluster(4, 2, "slow", ("ring", "medium")),
    "4x1-racks": Cluster(4, 1, "fast", ("score", "shards"), 2),
    "8x1-racks": Cluster(8, 1, "slow", ("ring", "small"), 4),
}


def train(weights, x, mask):
    return sgd_step(weights, x), None


def score(weights, x, mask):
    return weights, np.tanh(x @ weights[0])


def ring(weights, x, mask):
    """Passes its rows on, which takes less time with more hosts, and then sums gradients."""
    count = replica.replica_count()
    theirs = replica.ppermute(x, [(r, (r + 1) % count) for r in range(count)])
    return sgd_step(weights, x[:8] + theirs.mean(axis=0)), None


class Job(NamedTuple):
    step: Callable
    widths: tuple[int, ...]
    batch_size: int
    steps: int  # in an epoch
    source: str = "array"

    def dataset(self, folder: Path, epochs: int) -> replica.Dataset:
        _, x = network(self.widths, self.batch_size * self.steps)
        if self.source == "array":
            return replica.Dataset(x, self.batch_size, shuffle=0, epochs=epochs)
        if self.source == "stream":
            return replica.Dataset(lambda: slowly(np.split(x, self.steps)), epochs=epochs)
        for number, part in enumerate(np.split(x, 4)):
            np.save(folder / f"{number}.npy", part)
        return replica.Dataset(folder, self.batch_size, shuffle=0, epochs=epochs)


def slowly(batches: list[np.ndarray]) -> Iterator[np.ndarray]:
    for batch in batches:
        time.sleep(0.05)
        yield batch


JOBS = {
    "score": Job(score, (256, 16), 512, 4),  # bound by input
    "train": Job(train, (256, 256, 10), 512, 2),  # whose input and gradients share a link
    "medium": Job(train, (128, 128, 10), 256, 2),
    "small": Job(train, (64, 128, 10), 64, 4),
    "stream": Job(train, (64, 32, 10), 64, 8, "stream"),
    "shards": Job(train, (256, 256, 10), 512, 4, "shards"),
    "ring": Job(ring, (256, 48), 2048, 1, "shards"),
    "wide": Job(train, (64,) * 8 + (10,), 32768, 2, "shards"),  # bound by compute
    "deep": Job(train, (256,) * 7, 8192, 2, "shards"),  # whose gradients overlap its compute
}


def compared(client: replica.Client, name: str, topology: replica.Topology) -> dict:
    job = JOBS[name]
    weights, _ = network(job.widths, 0)

    def planned(data: replica.Dataset) -> replica.PlanRow:
        place = {"topology": topology, "hosts": topology.hosts, "threads": 1}
        return replica.plan(job.step, weights, data, **place).rows[0]

    with tempfile.TemporaryDirectory() as folder:
        data = job.dataset(Path(folder), 1)
        client.run_steps(job.step, weights, data, progress=False)  # which fills the cache
        epochs = math.ceil(JOB_SECONDS / planned(data).epoch_seconds)
        row = planned(data := job.dataset(Path(folder), epochs))
        start = time.perf_counter()
        client.run_steps(job.step, weights, data, progress=False)
        seconds = time.perf_counter() - start
    rows = epochs * job.steps * job.batch_size
    return {
        "job": name,
        "bound": row.bound,
        "measured s": seconds,
        "predicted s": row.total_seconds,
        "error %": 100 * (row.total_seconds / seconds - 1),
        "rates": (row.rows_per_second, rows / seconds),
    }


def on_the_first_host(client: replica.Client, cluster: Cluster, fitted: dict) -> dict | list:
    """Calibrates if the cluster has no jobs: the device if nothing is fitted, and else the link."""
    topology = replica.Topology(
        hosts=cluster.hosts,
        devices_per_host=cluster.devices,
        hosts_per_rack=cluster.hosts_per_rack,
        oversubscription=OVERSUBSCRIPTION,
        **{"bandwidth": f"{LINKS[cluster.link][0]}Mbit/s"} | fitted,
    )
    if cluster.jobs:
        return [compared(client, name, topology) for name in cluster.jobs]
    if fitted:
        found = replica.calibrate(client, topology, "link")
        return fitted | {"latency": found.latency, "bandwidth": found.bandwidth}
    found = replica.calibrate(client, replica.calibrate(client, topology, "device"), "speed")
    return {name: getattr(found, name) for name in ("message_time", "encryption", "speed")}


@contextlib.contextmanager
def shaped(cluster: Cluster) -> Iterator[list[namespaces.Host]]:
    mbits, delay_ms = LINKS[cluster.link]
    with namespaces.hosts(cluster.hosts) as hosts, contextlib.ExitStack() as delays:
        for host in hosts:
            shaping.choose_tcp(host, cluster.tcp)
        for host in hosts if delay_ms else ():  # a packet is delayed at each end
            delays.enter_context(shaping.delayed(host, delay_ms // 2))
        for host in hosts if cluster.link != "unshaped" else ():
            shaping.limit(host, mbits)
        if size := cluster.hosts_per_rack:
            for first in range(0, len(hosts), size):
                shaping.rack(hosts[first : first + size], mbits * size // OVERSUBSCRIPTION)
        yield hosts


def on_cluster(cluster: Cluster, fitted: dict) -> dict | list:
    if cluster.hosts == 1:
        with replica.local_cluster(cluster.devices) as client:
            return on_the_first_host(client, cluster, fitted | {"speed": 1})
    with (
        shaped(cluster) as hosts,
        tempfile.TemporaryDirectory() as folder,
        Commands(folder, f"tcp://{hosts[0].ip}:7000") as commands,
    ):
        commands.serve("--replicas", cluster.hosts * cluster.devices, host=hosts[0])
        for host in hosts * cluster.devices:
            commands.worker(host)
        task = json.dumps([commands.address, str(commands.keys), cluster, fitted])
        return json.loads(hosts[0].run([sys.executable, __file__, "--client", task], timeout=600))


def run(clusters: dict[str, Cluster], fitted: dict[str, dict]) -> Iterator[dict]:
    """Adds to `fitted` the calibration of each link that it lacks."""
    for name, cluster in clusters.items():
        hosts = cluster.hosts if cluster.hosts >= MANY_HOSTS else 2
        for link, count in ("unshaped", 2), (cluster.link, hosts):
            if (key := f"{link} {count}") not in fitted:
                bare = Cluster(count, 1, link, tcp=cluster.tcp)
                fitted[key] = on_cluster(bare, fitted.get("unshaped 2", {}))
        for row in on_cluster(cluster, fitted[key]):
            yield {"cluster": name, **row}


def recommendations(rows: list[dict]) -> Iterator[dict]:
    """For each job on like hosts, the two picks, and the measured rate of one over the other's."""
    series: dict[tuple[str, str], dict[int, tuple[float, float]]] = {}
    for row in rows:
        if (cluster := CLUSTERS[row["cluster"]]).devices == 1 and not cluster.hosts_per_rack:
            series.setdefault((row["job"], cluster.link), {})[cluster.hosts] = row["rates"]

    def pick(rates: dict[int, tuple[float, float]], which: int) -> int:
        rows = (replica.PlanRow(n, n, 1, 0, 0, rates[n][which], 0, None, "") for n in sorted(rates))
        return replica.Plan(tuple(rows)).recommended.hosts

    for (job, link), rates in series.items():
        if len(rates) > 1:
            ours, best = pick(rates, 0), pick(rates, 1)
            picks = {"counts": ",".join(map(str, sorted(rates))), "recommended": ours, "best": best}
            yield {
                "job": job,
                "link": link,
                **picks,
                "rate %": 100 * rates[ours][1] / rates[best][1],
            }


def print_table(rows: list[dict]) -> None:
    rows = [{name: cell for name, cell in row.items() if name != "rates"} for row in rows]
    for row in [*(row.keys() for row in rows[:1]), *(row.values() for row in rows)]:
        print(*(f"{cell:12.2f}" if isinstance(cell, float) else f"{cell:>12}" for cell in row))


def chosen(wanted: str) -> tuple[str, Cluster]:
    name, _, jobs = wanted.partition(":")
    return name, CLUSTERS[name]._replace(jobs=jobs.split(",")) if jobs else CLUSTERS[name]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--tcp", default="reno", help="the congestion control")
    parser.add_argument("--only", type=chosen, nargs="+", default=CLUSTERS.items())
    parser.add_argument("--calibration", type=json.loads, default={}, help="as a run printed it")
    parser.add_argument("--client", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.client:
        address, keys, cluster, fitted = arguments.client
        with replica.connect(address, keys=keys) as client:
            return print(json.dumps(on_the_first_host(client, Cluster(*cluster), fitted)))
    if reason := namespaces.why_not():
        raise SystemExit(reason)
    clusters = {name: cluster._replace(tcp=arguments.tcp) for name, cluster in arguments.only}
    rows = list(run(clusters, fitted := arguments.calibration))
    errors, picks = [row["error %"] for row in rows], list(recommendations(rows))
    misses = [abs(math.log1p(error / 100)) for error in errors]
    summary = {
        "geometric-mean error %": 100 * math.expm1(statistics.fmean(misses)),
        "worst error %": max(errors, key=abs),
    }
    if arguments.json:
        results = {"calibration": fitted, "cases": rows, "recommendations": picks}
        return print(json.dumps(results | summary))
    print_table(rows)
    print_table(picks)
    print("calibration:", json.dumps(fitted))
    for name, value in summary.items():
        print(f"{name}: {value:.3g}")


if __name__ == "__main__":
    main()
