"""All-reduce of f32 beside JAX, Open MPI and gloo, in microseconds.

python benchmarks/collectives.py [--replicas N] [--json]

Each contender runs in processes of its own and feeds every sum into the next all-reduce, so its
operands are always freshly written. The last sum is checked. Peers not installed are left out.
"""

import argparse
import importlib.util
import json
import math
import os
import shutil
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

SIZES = {"4 KiB": 4 << 10, "256 KiB": 256 << 10, "4 MiB": 4 << 20}
REPEATS = 9

Contender = Callable[[int, int], tuple[Callable[[], Any], Callable[[Any], np.ndarray]]]


def trips_for(nbytes: int, replicas: int) -> int:
    """As many as f32 can take before the sums overflow, and fewer of the largest."""
    return min(int(200 / math.log2(max(2, replicas))), max(2, (128 << 20) // nbytes))


def operand(nbytes: int, rank: int) -> np.ndarray:
    return (np.arange(nbytes // 4) % 7 + rank + 1).astype(np.float32) * np.float32(2.0**-110)


def measure(contender: Contender, replicas: int, sizes: Sequence[int]) -> list[float]:
    """`contender(nbytes, trips)` gives a call to time, and a way to read what that returns."""
    microseconds = []
    for nbytes in sizes:
        trips = trips_for(nbytes, replicas)
        run, read = contender(nbytes, trips)
        first_sum = sum(operand(nbytes, rank).astype(np.float64) for rank in range(replicas))
        np.testing.assert_allclose(read(run()), first_sum * float(replicas) ** (trips - 1), 1e-4)
        seconds = []
        for _ in range(REPEATS):
            start = time.perf_counter()
            run()
            seconds.append(time.perf_counter() - start)
        microseconds.append(statistics.median(seconds) / trips * 1e6)
    return microseconds


def on_client(client: Any, sizes: Sequence[int]) -> list[float]:
    import replica

    def contender(nbytes: int, trips: int) -> Any:
        vector = replica.Shape(np.float32, (nbytes // 4,))
        state = replica.Shape.tuple_of(replica.Shape(np.int32), vector)
        more, body, b = (replica.Builder(name) for name in ("more", "body", "sums"))
        more.compare(more.get_tuple_element(more.parameter(0, state), 0), trips, "LT")
        trip, x = (body.get_tuple_element(p, n) for p in [body.parameter(0, state)] for n in (0, 1))
        body.tuple(trip + 1, body.all_reduce(x))
        start = b.tuple(b.constant(np.int32(0)), b.parameter(0, vector))
        last = b.get_tuple_element(b.while_(more.build(), body.build(), start), 1)
        program = client.compile(b.build(last))
        data = client.transfer_to_replicas([operand(nbytes, r) for r in range(client.replicas)])
        return lambda: client.execute(program, [data]), client.transfer

    return measure(contender, client.replicas, sizes)


def with_replica(replicas: int, sizes: Sequence[int]) -> list[float]:
    import replica

    with replica.local_cluster(replicas) as client:
        return on_client(client, sizes)


def with_jax(replicas: int, sizes: Sequence[int]) -> list[float]:
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    jax.config.update("jax_num_cpu_devices", replicas)
    mesh, rows = jax.sharding.Mesh(np.array(jax.devices()), ("r",)), jax.P("r")

    def contender(nbytes: int, trips: int) -> Any:
        def sums(x: Any) -> Any:
            return jax.lax.fori_loop(0, trips, lambda _, x: jax.lax.psum(x, "r"), x)

        run = jax.jit(
            jax.shard_map(sums, mesh=mesh, in_specs=rows, out_specs=rows, check_vma=False)
        )
        stacked = np.stack([operand(nbytes, rank) for rank in range(replicas)])
        data = jax.device_put(stacked, jax.NamedSharding(mesh, rows))
        return lambda: run(data).block_until_ready(), lambda result: np.asarray(result)[0]

    return measure(contender, replicas, sizes)


def with_mpi(replicas: int, sizes: Sequence[int]) -> list[float] | None:
    from mpi4py import MPI

    world = MPI.COMM_WORLD

    def contender(nbytes: int, trips: int) -> Any:
        first = operand(nbytes, world.rank)
        buffers = [np.empty_like(first), np.empty_like(first)]

        def run() -> np.ndarray:
            x = first
            for trip in range(trips):
                world.Allreduce(x, x := buffers[trip & 1])
            return x

        return run, np.asarray

    microseconds = measure(contender, replicas, sizes)
    return None if world.rank else microseconds


def with_gloo(replicas: int, sizes: Sequence[int]) -> list[float] | None:
    import torch
    import torch.distributed as distributed

    rank, rendezvous = int(os.environ["RANK"]), os.environ["RENDEZVOUS"]
    torch.set_num_threads(1)
    distributed.init_process_group("gloo", f"file://{rendezvous}", world_size=replicas, rank=rank)

    def contender(nbytes: int, trips: int) -> Any:
        first = torch.from_numpy(operand(nbytes, rank))
        x = torch.empty_like(first)

        def run() -> Any:
            x.copy_(first)
            for _ in range(trips):
                distributed.all_reduce(x)
            return x

        return run, torch.Tensor.numpy

    microseconds = measure(contender, replicas, sizes)
    distributed.destroy_process_group()
    return None if rank else microseconds


CONTENDERS = {"replica": with_replica, "JAX": with_jax, "Open MPI": with_mpi, "gloo": with_gloo}


def command(name: str, replicas: int, sizes: Sequence[int]) -> list[str]:
    options = ["--as", name, "--replicas", str(replicas), "--bytes", *map(str, sizes)]
    return [sys.executable, __file__, *options]


def first_output(commands: Sequence[Sequence[str]]) -> list[float]:
    processes = [subprocess.Popen(each, stdout=subprocess.PIPE) for each in commands]
    outputs = [process.communicate()[0] for process in processes]
    if any(process.returncode for process in processes):
        raise SystemExit(f"failed: {' '.join(commands[0])}")
    return json.loads(outputs[0].splitlines()[-1])


def gloo_times(places: Sequence[tuple[list[str], str]], sizes: Sequence[int]) -> list[float]:
    """Each rank's place is a command prefix and a network interface."""
    with tempfile.TemporaryDirectory() as directory:
        commands = []
        for rank, (prefix, interface) in enumerate(places):
            settings = (
                f"RANK={rank}",
                f"RENDEZVOUS={directory}/f",
                f"GLOO_SOCKET_IFNAME={interface}",
            )
            commands.append([*prefix, "env", *settings, *command("gloo", len(places), sizes)])
        return first_output(commands)


def contests(replicas: int, sizes: Sequence[int]) -> Iterator[tuple[str, list[float]]]:
    yield "replica", first_output([command("replica", replicas, sizes)])
    if importlib.util.find_spec("jax"):
        yield "JAX", first_output([command("JAX", replicas, sizes)])
    if importlib.util.find_spec("mpi4py") and shutil.which("mpirun"):
        mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", str(replicas)]
        mpirun += ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
        yield "Open MPI", first_output([[*mpirun, *command("Open MPI", replicas, sizes)]])
    if importlib.util.find_spec("torch"):
        yield "gloo", gloo_times([([], "lo")] * replicas, sizes)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--replicas", type=int, default=2)
    parser.add_argument("--json", action="store_true")
    parser.add_argument("--as", dest="contender", choices=CONTENDERS, help=argparse.SUPPRESS)
    parser.add_argument("--bytes", type=int, nargs="+", help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.contender:
        if times := CONTENDERS[arguments.contender](arguments.replicas, arguments.bytes):
            print(json.dumps(times))
        return
    results = dict(contests(arguments.replicas, list(SIZES.values())))
    if arguments.json:
        print(json.dumps({name: dict(zip(SIZES, times)) for name, times in results.items()}))
        return
    print(f"{'':10}", *(f"{name:>10}" for name in results), "  best peer / replica")
    for label, (ours, *peers) in zip(SIZES, zip(*results.values())):
        ratio = f"{min(peers) / ours:10.1f}x" if peers else ""
        print(f"{label:10}", *(f"{time:10.1f}" for time in (ours, *peers)), ratio)


if __name__ == "__main__":
    main()
