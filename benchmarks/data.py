"""Shuffled Parquet beside pyarrow and a PyTorch DataLoader; memory; resuming; a list of batches.

python benchmarks/data.py [SECTION ...] [--torch PYTHON] [--layouts NAME ...]
"""

import argparse
import contextlib
import functools
import os
import re
import subprocess
import sys
import tempfile
import time
import timeit
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import training

import replica

FILES, BATCH, EPOCHS, TURNS = 24, 1024, 6, 3
CORES = len(os.sched_getaffinity(0))


def vectors(rng, rows):
    return {"x": pa.FixedSizeListArray.from_arrays(rng.standard_normal(rows * 64, np.float32), 64)}


def scalars(rng, rows):
    return {f"x{number}": rng.standard_normal(rows, np.float32) for number in range(32)}


def clicks(rng, rows):
    return {"user": rng.integers(0, 10**6, rows), "x": rng.standard_normal(rows, np.float32)}


# The columns beside the label, the rows of a file, and those of a row group.
LAYOUTS = {
    "vectors": (vectors, 40_000, None),
    "scalars": (scalars, 80_000, None),
    "clicks": (clicks, 500_000, 100_000),
}


@contextlib.contextmanager
def written(columns, rows, group_rows=None):
    """Yields a folder of shards in pyarrow's default encoding, and the sum of their labels."""
    rng, total = np.random.default_rng(0), 0
    with tempfile.TemporaryDirectory() as folder:
        for number in range(FILES):
            total += (labels := rng.integers(0, 10, rows)).sum()
            table = pa.table({**columns(rng, rows), "y": labels})
            pq.write_table(table, Path(folder, f"{number:02}.parquet"), group_rows)
        yield Path(folder), total


def add_up(totals, batch, mask):
    """Reads every value, and does no more."""
    return {name: total + np.sum(batch[name]) for name, total in totals.items()}, None


def run(client, folder, epochs, **options):
    """Returns the sum of the labels that reached the step."""
    schema = pq.read_schema(folder / "00.parquet")
    types = {x.name: getattr(x.type, "value_type", x.type).to_pandas_dtype() for x in schema}
    totals = replica.PerReplica({k: np.zeros(client.replicas, type) for k, type in types.items()})
    data = replica.Dataset(folder, BATCH, shuffle=0, epochs=epochs)
    return client.run_steps(add_up, totals, data, progress=False, **options)[0]["y"].sum()


def seconds(function):
    return timeit.timeit(function, number=1)


def pyarrow_seconds(folder):
    """The faster of a thread for each file and pyarrow's own threads. Nothing is kept."""
    paths = sorted(folder.iterdir())

    def decode(path, use_threads=False):
        pq.ParquetFile(path).read(use_threads=use_threads)

    with ThreadPoolExecutor(CORES) as pool:
        by_file = seconds(lambda: list(pool.map(decode, paths)))
    return min(by_file, seconds(lambda: [decode(path, True) for path in paths]))


def torch_rates(python, folder):
    script = Path(__file__).with_name("torch_loaders.py")
    printed = subprocess.check_output([python, script, folder, str(BATCH), str(CORES)])
    return [float(word) for word in printed.split()]


def rates(options):
    print(f"Millions of shuffled rows a second that reach the step, on {CORES} cores")
    with replica.local_cluster(CORES) as client:
        for name in options.layouts:
            with written(*LAYOUTS[name]) as (folder, total):
                if run(client, folder, 2) != 2 * total:
                    sys.exit(f"the labels of {name} do not add up")
                turns = [
                    [seconds(functools.partial(run, client, folder, n)) for n in (1, 1 + EPOCHS)]
                    + [pyarrow_seconds(folder)]
                    for _ in range(TURNS)
                ]
                first, longer, decoding = np.min(turns, axis=0)  # a run's start is not counted
                rows = FILES * LAYOUTS[name][1]
                ours, alone = rows * EPOCHS / (longer - first), rows / decoding
                print(f"{name:8} {ours / 1e6:6.2f}: {ours / alone:.0%} of pyarrow alone", end="")
                peers = torch_rates(options.torch, folder) if options.torch else []
                for kind, rate in zip(("rows", "whole batches"), peers):
                    print(f", {ours / rate:.1f}x a DataLoader of {kind}", end="")
                print(flush=True)


def peak_mib(pid):
    return int(re.search(r"VmHWM:\s*(\d+)", Path(f"/proc/{pid}/status").read_text())[1]) / 1024


def memory(options):
    print("Peak resident MiB over two epochs")
    with written(*LAYOUTS["vectors"]) as (folder, _):
        paths = sorted(folder.iterdir())
        for copies in 2, 20:
            for number in range(len(list(folder.iterdir())), copies * FILES):
                os.link(paths[number % FILES], folder / f"{number}.parquet")
            Path("/proc/self/clear_refs").write_text("5")  # forgets this process's peak
            with replica.local_cluster(CORES) as client:
                run(client, folder, 2)
                worker = max(peak_mib(device.pid) for device in client.devices)
            size = sum(path.stat().st_size for path in folder.iterdir()) / 2**20
            print(f"{size:7,.0f} MiB of files: client {peak_mib('self'):.0f}, worker {worker:.0f}")


class Resumed(Exception):
    pass


def resuming(options):
    print("Milliseconds from the call of run_steps to the first step after a checkpoint")
    steps = 48

    def give_up(step, outputs):
        raise Resumed

    def resume(checkpoint):
        with contextlib.suppress(Resumed):
            run(client, folder, None, checkpoint=checkpoint, callback=give_up)

    with (
        written(vectors, steps * BATCH // FILES) as (folder, _),
        tempfile.TemporaryDirectory() as runs,
        replica.local_cluster(CORES) as client,
    ):
        for epoch in 1, 100:
            checkpoint, last = Path(runs, str(epoch)), epoch * steps - steps // 2
            run(client, folder, None, checkpoint=checkpoint, callback=lambda n, _, k=last: n == k)
            times = []
            for _ in range(5):
                start = time.perf_counter()
                resume(checkpoint)
                times.append(time.perf_counter() - start)
            print(f"in epoch {epoch:3}: {min(times) * 1e3:.0f}")


def main() -> None:
    sections = {x.__name__: x for x in (rates, memory, resuming, training.feeding)}
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("sections", nargs="*", metavar="SECTION", help=", ".join(sections))
    parser.add_argument("--torch", metavar="PYTHON", help="an interpreter with torch and pyarrow")
    parser.add_argument("--layouts", nargs="+", choices=LAYOUTS, default=list(LAYOUTS))
    options = parser.parse_args()
    if unknown := set(options.sections) - set(sections):
        parser.error(f"no section is called {unknown.pop()}")
    for name in options.sections or sections:
        sections[name](options)
        print()


if __name__ == "__main__":
    main()
