"""The runtime's own costs: start-up, idling, launches, transfers, feeds, failures and memory.

python benchmarks/runtime.py [SECTION ...]
"""

import argparse
import contextlib
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np

import replica

VECTOR = replica.Shape(np.float32, (8,))
COUNTER = replica.Shape(np.int32)
MIB = 1 << 20


def median_seconds(call: Callable[[], object], budget: float = 0.5) -> float:
    for _ in range(3):
        call()
    times: list[float] = []
    deadline = time.perf_counter() + budget
    while len(times) < 5 or time.perf_counter() < deadline:
        start = time.perf_counter()
        call()
        times.append(time.perf_counter() - start)
    return statistics.median(times)


def increment(leaves: int, by: float = 1.0) -> replica.Computation:
    b = replica.Builder("increment")
    return b.build(b.tuple(*(b.parameter(n, VECTOR) + by for n in range(leaves))))


def loop(effect: Callable[[replica.Builder], object], trips: int) -> replica.Computation:
    more, body, b = replica.Builder("more"), replica.Builder("body"), replica.Builder("loop")
    more.compare(more.parameter(0, COUNTER), trips, "LT")
    effect(body)
    body.add(body.parameter(0, COUNTER), 1)
    return b.build(b.while_(more.build(), body.build(), b.constant(np.int32(0))))


def resident_mib(pid: int) -> float:
    return int(Path(f"/proc/{pid}/statm").read_text().split()[1]) * os.sysconf("SC_PAGESIZE") / MIB


def cpu_seconds(pid: int) -> float:
    threads = Path(f"/proc/{pid}/task").glob("*/schedstat")
    return sum(int(thread.read_text().split()[0]) for thread in threads) / 1e9


@contextlib.contextmanager
def on_one_core() -> Iterator[None]:
    cores = os.sched_getaffinity(0)
    os.sched_setaffinity(0, {max(cores)})
    try:
        yield
    finally:
        os.sched_setaffinity(0, cores)


def start_up() -> None:
    script = (
        "import time; start = time.perf_counter(); import replica; "
        "client = replica.local_cluster(2); print(time.perf_counter() - start)"
    )
    runs = [float(subprocess.check_output([sys.executable, "-c", script])) for _ in range(5)]
    print(f"import and start two replicas: {statistics.median(runs):.2f} s")
    with replica.local_cluster(2) as client:
        client.execute(increment(1), [np.zeros(8, np.float32)])
        pid, seconds = client.devices[0].pid, 5
        before = cpu_seconds(pid)
        time.sleep(seconds)
        share = (cpu_seconds(pid) - before) / seconds
        print(f"idle worker: {share:.2%} of a core, {resident_mib(pid):.0f} MiB resident")


def our_launch(replicas: int, leaves: int) -> float:
    with replica.local_cluster(replicas) as client:
        executable = client.compile(increment(leaves))
        data = [client.transfer_to_server(np.zeros(8, np.float32)) for _ in range(leaves)]
        assert np.all(client.execute_and_transfer(executable, data)[-1] == 1)
        return median_seconds(lambda: client.execute(executable, data))


def jax_launch(replicas: int, leaves: int) -> float:
    """In a process of its own, so that its threads are not there while we are timed."""
    flags = f"--xla_force_host_platform_device_count={replicas}"
    command = [sys.executable, __file__, "--jax", str(replicas), str(leaves)]
    environment = os.environ | {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": flags}
    return float(subprocess.check_output(command, env=environment))


def time_jax(replicas: int, leaves: int) -> None:
    import jax
    from jax.sharding import Mesh, NamedSharding, PartitionSpec

    sharding = NamedSharding(Mesh(jax.devices(), ("i",)), PartitionSpec("i"))
    data = [jax.device_put(np.zeros((replicas, 8), np.float32), sharding) for _ in range(leaves)]
    compiled = jax.jit(lambda *xs: [x + 1 for x in xs]).lower(*data).compile()
    print(median_seconds(lambda: compiled(*data)[-1].block_until_ready()))


def launch() -> None:
    print(f"{'launch and wait':32}{'replica us':>12}{'JAX us':>10}{'ratio':>8}")
    for name, replicas, cores in (
        ("1 replica on one core", 1, on_one_core),
        ("1 replica", 1, contextlib.nullcontext),
        ("2 replicas", 2, contextlib.nullcontext),
    ):
        for leaves in (1, 32):
            with cores():
                ours, theirs = our_launch(replicas, leaves), jax_launch(replicas, leaves)
            label = f"{name}, {leaves} in and out"
            print(f"{label:36}{ours * 1e6:8.1f}{theirs * 1e6:10.1f}{theirs / ours:8.2f}")


def transfers() -> None:
    print(f"{'':28}{'GB/s':>8}{'plain copy':>12}{'share':>8}")
    with replica.local_cluster(1) as client:
        for mib in (4, 16, 64):
            transfers_of(client, np.arange(mib * MIB // 4, dtype=np.int32))


def transfers_of(client: replica.Client, value: np.ndarray) -> None:
    """Ways in are compared with a copy into warm memory, and ways out with one into a new array."""
    shape, target, trips = replica.Shape(value.dtype, value.shape), value.copy(), 8
    into_warm, into_new = (
        median_seconds(c) for c in (lambda: np.copyto(target, value), value.copy)
    )
    data = client.transfer_to_server(value)
    assert np.array_equal(client.transfer(data), value)
    consumer = client.compile(loop(lambda b: b.infeed(shape), trips))
    producer = client.compile(loop(lambda b: b.outfeed(b.constant(value)), trips))

    def stream(program: replica.Executable, move: Callable[[], object]) -> float:
        def once() -> None:
            run = client.execute_async(program)
            for _ in range(trips):
                move()
            run.result()

        return median_seconds(once) / trips

    for name, seconds, plain in (
        ("transfer_to_server", median_seconds(lambda: client.transfer_to_server(value)), into_warm),
        ("transfer", median_seconds(lambda: client.transfer(data)), into_new),
        ("infeed", stream(consumer, lambda: client.transfer_to_infeed(value)), into_warm),
        ("outfeed", stream(producer, client.transfer_from_outfeed), into_new),
    ):
        label, gigabytes = f"{name}, {value.nbytes // MIB} MiB", value.nbytes / 1e9
        print(
            f"{label:28}{gigabytes / seconds:8.1f}{gigabytes / plain:12.1f}{plain / seconds:8.2f}"
        )


def failures() -> None:
    def seconds_to(error: type[Exception], call: Callable[[], object]) -> float:
        start = time.perf_counter()
        try:
            call()
        except error:
            return time.perf_counter() - start
        raise AssertionError(f"expected {error.__name__}")

    b, nothing, total = replica.Builder(), replica.Builder(), replica.Builder()
    nothing.parameter(0, VECTOR)
    total.all_reduce(total.parameter(0, VECTOR))
    is_first = b.compare(b.replica_id(), 0, "EQ")
    b.conditional(is_first, [total.build(), nothing.build()], [b.iota(VECTOR)] * 2)
    with replica.local_cluster(2) as client, ThreadPoolExecutor(1) as pool:
        endless = client.compile(loop(lambda b: b.all_reduce(b.iota(VECTOR)), 2**31 - 1))
        lonely, quick = client.compile(b.build()), client.compile(increment(0))
        deadlock = seconds_to(replica.DeadlockError, lambda: client.execute(lonely))
        late = seconds_to(replica.DeadlineExceededError, lambda: client.execute(endless, timeout=1))
        victim, run = client.devices[1].pid, pool.submit(client.execute, endless)
        time.sleep(0.5)
        killed = time.perf_counter()
        os.kill(victim, signal.SIGKILL)
        lost = seconds_to(replica.ReplicaLostError, run.result)
        client.execute(quick)
        replaced = time.perf_counter() - killed
    print(
        f"deadlock proved after {deadlock:.3f} s; endless loop stopped {late - 1:.3f} s after its"
    )
    print(
        f"timeout; kill reported after {lost:.3f} s, and the next run done after {replaced:.3f} s"
    )


def memory() -> None:
    with replica.local_cluster(2) as client:
        pids = [os.getpid(), *(device.pid for device in client.devices)]
        data = [client.transfer_to_server(np.zeros(8, np.float32))]
        executable = client.compile(increment(1))

        def series(name: str, count: int, step: Callable[[int], object]) -> None:
            print(f"resident MiB of the client and each worker, over {name}")
            for n in range(1, count + 1):
                step(n)
                if n % (count // 5) == 0:
                    print(f"{n:10,}" + "".join(f"{resident_mib(pid):9.1f}" for pid in pids))

        series("executions", 100_000, lambda n: client.execute(executable, data))
        series("compile-run-drop cycles", 2000, lambda n: client.execute(increment(1, n), data))


SECTIONS = {f.__name__: f for f in (start_up, launch, transfers, failures, memory)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(SECTIONS))
    parser.add_argument("--jax", nargs=2, type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.jax:
        return time_jax(*options.jax)
    if unknown := set(options.sections) - set(SECTIONS):
        parser.error(f"there is no section {min(unknown)!r}")
    with tempfile.TemporaryDirectory() as cache:
        os.environ["REPLICA_CACHE_DIR"] = cache
        for name in options.sections or SECTIONS:
            SECTIONS[name]()
            print()


if __name__ == "__main__":
    main()
