"""Times matrix products beside NumPy's OpenBLAS on one core, checking results."""

import os
import statistics
import time
import timeit

os.environ["OPENBLAS_NUM_THREADS"] = "1"

import numpy as np
import threadpoolctl

import replica

SECONDS_EACH, MIN_TURNS = 2.0, 7
SHAPES = [  # rows, terms, columns, type
    (32, 1024, 1024, np.float32),
    (128, 784, 512, np.float32),
    (512, 512, 512, np.float32),
    (1024, 1024, 1024, np.float32),
    (2048, 2048, 2048, np.float32),
    (1024, 1024, 1024, np.float64),
]


def compare(client: replica.Client, m: int, k: int, n: int, dtype: type) -> tuple[float, float]:
    """Replica's GFLOP/s, and the median of its speed relative to OpenBLAS's in the same turn."""
    a, b = (np.random.default_rng(0).random(dims, dtype) for dims in ((m, k), (k, n)))
    builder, product = replica.Builder("product"), a @ b
    factors = (builder.parameter(i, replica.Shape(dtype, x.shape)) for i, x in enumerate((a, b)))
    executable = client.compile(builder.build(builder.dot(*factors)))
    data = [client.transfer_to_server(x) for x in (a, b)]
    np.testing.assert_allclose(client.execute_and_transfer(executable, data), product, rtol=1e-4)
    calls = (lambda: client.execute(executable, data)), (lambda: np.matmul(a, b, out=product))
    turns, deadline = [], time.perf_counter() + SECONDS_EACH
    while len(turns) < MIN_TURNS or time.perf_counter() < deadline:
        turns.append([min(timeit.repeat(call, number=1, repeat=2)) for call in calls])
    rate = 2e-9 * m * k * n / statistics.median(ours for ours, _ in turns)
    return rate, statistics.median(theirs / ours for ours, theirs in turns)


def main() -> None:
    os.sched_setaffinity(0, {max(os.sched_getaffinity(0))})
    for library in threadpoolctl.threadpool_info():  # OPENBLAS_CORETYPE can hold it back
        print(library["internal_api"], library["version"], "with", library.get("architecture"))
    with replica.local_cluster(1) as client:
        for m, k, n, dtype in SHAPES:
            rate, ratio = compare(client, m, k, n, dtype)
            print(f"{m:5} x {k:4} x {n:4} {dtype.__name__}: {rate:3.0f} GFLOP/s, {ratio:.2f}x")


if __name__ == "__main__":
    main()
