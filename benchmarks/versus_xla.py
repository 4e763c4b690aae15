"""Checks and times JAX programs on XLA:CPU and on replica, from the same HLO text.

python benchmarks/versus_xla.py [NAME ...] [--mode MODE] [--programs FILE] [--json FILE]

The two take two turns each, XLA under each of its settings below, and the better time of each
counts. They have the same cores, start with their arguments on the device, and block on every call.
Compile times come from a started compiler, and replica's include parsing; its second turn finds the
program in the disk cache. Each result must agree to 1e-3 of its largest magnitude, or 1e-9 in f64.
A ratio above 1 means that replica is faster.
"""

import argparse
import importlib.util
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ml_dtypes
import numpy as np

KEEP_HEAP = {"MALLOC_ARENA_MAX": "1", "MALLOC_MMAP_MAX_": "0", "MALLOC_TRIM_THRESHOLD_": str(2**31)}
XLA_SETTINGS = ["", "--xla_cpu_experimental_ynn_fusion_type="]
WARM_UP = "HloModule m\nENTRY m {\n x = f32[3] parameter(0)\n ROOT y = f32[3] add(x, x)\n}"
SECONDS = 0.7

Figures = dict[str, float]


def timed(call: Callable[[], Any]) -> tuple[Any, float]:
    start = time.perf_counter()
    return call(), time.perf_counter() - start


def median_seconds(call: Callable[[], object]) -> float:
    call()
    times, deadline = [], time.perf_counter() + SECONDS
    while len(times) < 5 or time.perf_counter() < deadline:
        times.append(timed(call)[1])
    return statistics.median(times)


def load_programs(path: Path) -> Any:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    sys.modules[path.stem] = module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def arrays(folder: Path, kind: str) -> list[np.ndarray]:
    saved = np.load(folder / f"{kind}.npz").values()
    return [x.view(ml_dtypes.bfloat16) if x.dtype.kind == "V" else x for x in saved]


def on_xla(options: argparse.Namespace, folder: Path) -> Figures:
    """Also leaves the program's text, arguments and results in the folder."""
    import jax
    from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

    [name], module = options.names, load_programs(options.programs)
    jax.config.update("jax_enable_x64", name in getattr(module, "NEEDS_X64", ()))
    if options.mode == "replicated":
        function, args = module.REPLICATED[name]()
        whole, mesh = PartitionSpec(), AbstractMesh((2,), ("i",))
        one = jax.shard_map(function, mesh=mesh, in_specs=whole, out_specs=whole, check_vma=False)
        traced = jax.jit(one, keep_unused=True).trace(*jax.tree.map(lambda x: x[0], args))
        text = traced.lower(lowering_platforms=("cpu",)).as_text("hlo")
        args = jax.device_put(args, NamedSharding(Mesh(jax.devices(), ("i",)), PartitionSpec("i")))
        lowered = jax.pmap(function, axis_name="i").lower(*args)
    else:
        function, args = module.PROGRAMS[name]()
        args = jax.device_put(args)
        lowered = jax.jit(function, keep_unused=True).lower(*args)
        text = lowered.as_text("hlo")
    jax.jit(lambda x: x * 2 + 1)(np.ones(3, np.float32))  # starts the compiler
    compiled, compile_seconds = timed(lowered.compile)
    (folder / "program.hlo").write_text(text)
    np.savez(folder / "arguments.npz", *jax.tree.leaves(args))
    np.savez(folder / "results.npz", *jax.tree.leaves(compiled(*args)))
    return {
        "run": median_seconds(lambda: jax.block_until_ready(compiled(*args))),
        "compile": compile_seconds,
        "bytes": compiled.memory_analysis().temp_size_in_bytes,
        "tolerance": getattr(module, "TOLERANCE", {}).get(name, 1e-3),
    }


def on_replica(options: argparse.Namespace, folder: Path) -> Figures:
    import replica

    replicas = 2 if options.mode == "replicated" else 1
    threads = len(os.sched_getaffinity(0)) if options.mode == "all-cores" else 1
    text = (folder / "program.hlo").read_text()
    with replica.local_cluster(replicas, threads=threads) as client:
        client.compile(replica.parse_hlo(WARM_UP))
        computation, parse_seconds = timed(lambda: replica.parse_hlo(text))
        executable, compile_seconds = timed(lambda: client.compile(computation))
        shards = (list(x) if replicas > 1 else [x] for x in arrays(folder, "arguments"))
        data = [client.transfer_to_replicas(values) for values in shards]
        seconds = median_seconds(lambda: client.execute(executable, data))
        results = client.transfer_from_replicas(client.execute(executable, data))
    np.savez(
        folder / "ours.npz", *(x if replicas > 1 else x[0] for x in replica.tree_leaves(results))
    )
    memory = {
        "bytes": executable.memory.temporaries,
        "scratch": executable.memory.scratch,
    }
    return {
        "run": seconds,
        "parse": parse_seconds,
        "compile": parse_seconds + compile_seconds,
        **memory,
    }


def in_new_process(
    options: argparse.Namespace, name: str, side: str, folder: Path, flags: str = ""
) -> Figures:
    devices = f"--xla_force_host_platform_device_count={2 if options.mode == 'replicated' else 1}"
    settings = {"JAX_PLATFORMS": "cpu", "XLA_FLAGS": f"{devices} {flags}", **KEEP_HEAP}
    environment = (
        os.environ | {"REPLICA_CACHE_DIR": str(folder)} | (settings if side == "xla" else {})
    )
    command = [
        sys.executable,
        __file__,
        name,
        "--mode",
        options.mode,
        "--programs",
        options.programs,
    ]
    output = subprocess.check_output(
        [*command, "--side", side, "--folder", folder], env=environment
    )
    return json.loads(output.splitlines()[-1])


def turn(options: argparse.Namespace, name: str, folder: Path, flags: str) -> list[Figures]:
    return [in_new_process(options, name, side, folder, flags) for side in ("xla", "replica")]


def compare(options: argparse.Namespace, name: str) -> dict[str, Figures]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        runs, (cold, cached) = zip(*(turn(options, name, folder, flags) for flags in XLA_SETTINGS))
        xla = {key: min(run[key] for run in runs) for key in runs[0]} | {"bytes": runs[0]["bytes"]}
        ours = cold | {"run": min(cold["run"], cached["run"]), "cached": cached["compile"]}
        ours["cached_parse"] = cached["parse"]
        for got, wanted in zip(arrays(folder, "ours"), arrays(folder, "results"), strict=True):
            assert (got.dtype, got.shape) == (wanted.dtype, wanted.shape), name
            share = 1e-9 if wanted.dtype in (np.float64, np.complex128) else xla["tolerance"]
            got, exact = got.astype(np.complex128), wanted.astype(np.complex128)
            allowed = 0 if wanted.dtype.kind in "biu" else share * np.abs(exact).max(initial=0)
            np.testing.assert_allclose(got, exact, rtol=0, atol=allowed, err_msg=name)
    return {"xla": xla, "replica": ours}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("names", nargs="*")
    parser.add_argument(
        "--mode", choices=["one-core", "all-cores", "replicated"], default="one-core"
    )
    parser.add_argument("--programs", type=Path, default=Path(__file__).with_name("programs.py"))
    parser.add_argument("--json", type=Path, help="where to write every figure")
    parser.add_argument("--side", choices=["xla", "replica"], help=argparse.SUPPRESS)
    parser.add_argument("--folder", type=Path, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.side:
        print(
            json.dumps((on_xla if options.side == "xla" else on_replica)(options, options.folder))
        )
        return

    os.environ["JAX_PLATFORMS"] = "cpu"
    if options.mode == "one-core":
        os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    module, figures = load_programs(options.programs), {}
    print(f"{options.mode:20}   XLA ms replica ms  ratio | compile ms: XLA, cold, cached | KiB")
    for name in options.names or (
        module.REPLICATED if options.mode == "replicated" else module.PROGRAMS
    ):
        figures[name] = compare(options, name)
        xla, ours = figures[name].values()
        run = f"{xla['run'] * 1e3:9.3f}{ours['run'] * 1e3:11.3f}{xla['run'] / ours['run']:7.2f}"
        compiles = (xla["compile"], ours["compile"], ours["cached"])
        memory = f"{xla['bytes'] >> 10}, {ours['bytes'] >> 10} + {ours['scratch'] >> 10}"
        print(f"{name:20}{run} |", *(f"{s * 1e3:9.0f}" for s in compiles), "|", memory, flush=True)
    for kind in "run", "compile":
        ratios = [pair["xla"][kind] / pair["replica"][kind] for pair in figures.values()]
        mean = statistics.geometric_mean(ratios)
        print(f"{kind}: geometric mean {mean:.2f}x, worst {min(ratios):.2f}x")
    if options.json:
        options.json.write_text(json.dumps(figures, indent=1))


if __name__ == "__main__":
    main()
