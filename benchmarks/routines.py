"""Times sorts, indexing, FFTs and linear algebra beside XLA:CPU on one core, checking results.

python benchmarks/routines.py [WORD ...]    # only the programs whose names hold a word
"""

import os
import sys
import time
from collections.abc import Callable, Iterator
from statistics import geometric_mean
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

from compiler.pipeline import compile_program
from compiler.runtime.loader import LoadedProgram
from compiler.text.parser import parse_hlo

Case = tuple[str, Callable[..., Any], *tuple[np.ndarray, ...]]

SECONDS_EACH = 0.1
RNG = np.random.default_rng(0)


def normal(*dims: int, dtype: Any = np.float32) -> np.ndarray:
    x = RNG.standard_normal(dims)
    return (x + 1j * RNG.standard_normal(dims) if np.dtype(dtype).kind == "c" else x).astype(dtype)


def integers(limit: int, *dims: int) -> np.ndarray:
    return RNG.integers(limit, size=dims, dtype=np.int32)


def positive(*dims: int, dtype: Any = np.float32) -> np.ndarray:
    a = normal(*dims, dtype=dtype)
    return (a @ a.mT.conj() / dims[-1] + np.eye(dims[-1])).astype(dtype)


def sorts() -> Iterator[Case]:
    yield "sort f32 32x2048", jnp.sort, normal(32, 2048)
    yield "sort f32 4096x16", jnp.sort, normal(4096, 16)
    yield "sort f64 200000", jnp.sort, normal(200_000, dtype=float)
    yield "sort c64 16x1024", jnp.sort, normal(16, 1024, dtype=np.complex64)
    yield "argsort s32 512x128 axis 0", lambda x: jnp.argsort(x, 0), integers(1000, 512, 128)
    yield "top_k 16 of 32x2048", lambda x: lax.top_k(x, 16), normal(32, 2048)
    yield "top_k 2 of 8192x8", lambda x: lax.top_k(x, 2), normal(8192, 8)
    yield "top_k 50 of 8x50000", lambda x: lax.top_k(x, 50), normal(8, 50_000)


def pool_gradient(size: tuple[int, ...], stride: tuple[int, ...]) -> Callable[..., Any]:
    return jax.grad(
        lambda x: jnp.sum(lax.reduce_window(x, -jnp.inf, lax.max, size, stride, "SAME") ** 2)
    )


def indexing() -> Iterator[Case]:
    table, ids = normal(8192, 128), integers(8192, 4096)
    yield "embedding gather", lambda t, i: t[i], table, ids
    yield "embedding scatter-add", lambda t, i, u: t.at[i].add(u), table, ids, normal(4096, 128)
    yield "gather elements", lambda t, i: t[i], normal(10_000), integers(10_000, 200_000)
    yield (
        "segment_sum",
        lambda x, i: jax.ops.segment_sum(x, i, 64),
        normal(20_000, 32),
        integers(64, 20_000),
    )
    yield "bincount", lambda i: jnp.bincount(i, length=256), integers(256, 200_000)
    yield "max-pool gradient 2x2", pool_gradient((1, 2, 2, 1), (1, 2, 2, 1)), normal(64, 28, 28, 16)
    yield "max-pool gradient 3x3", pool_gradient((1, 3, 3, 1), (1, 2, 2, 1)), normal(16, 28, 28, 32)
    yield (
        "max-pool gradient NCHW",
        pool_gradient((1, 1, 2, 2), (1, 1, 2, 2)),
        normal(16, 16, 32, 32),
    )


def transforms() -> Iterator[Case]:
    yield "fft c64 64x1024", jnp.fft.fft, normal(64, 1024, dtype=np.complex64)
    yield "fft c128 256x120", jnp.fft.fft, normal(256, 120, dtype=complex)
    yield "fft c64 65536", jnp.fft.fft, normal(65536, dtype=np.complex64)
    yield "fft c64 32x1009", jnp.fft.fft, normal(32, 1009, dtype=np.complex64)
    yield "fft2 c64 256x256", jnp.fft.fft2, normal(256, 256, dtype=np.complex64)
    yield "rfft f32 65536", jnp.fft.rfft, normal(65536)
    yield "rfft f32 256x512", jnp.fft.rfft, normal(256, 512)
    yield (
        "rfft2 and back f64 128x128",
        lambda x: jnp.fft.irfft2(jnp.fft.rfft2(x)),
        normal(128, 128, dtype=float),
    )


def linear_algebra() -> Iterator[Case]:
    for dims, dtype in (
        ((2048, 4, 4), np.float32),
        ((128, 16, 16), np.float64),
        ((16, 64, 64), np.complex64),
        ((256, 256), np.float64),
        ((1024, 1024), np.float32),
    ):
        a, name = positive(*dims, dtype=dtype), f"{np.dtype(dtype)} {'x'.join(map(str, dims))}"
        yield f"cholesky {name}", jnp.linalg.cholesky, a
        yield f"solve {name}", jnp.linalg.solve, a, normal(*dims[:-1], 2, dtype=dtype)
        yield f"inv {name}", jnp.linalg.inv, a
        yield f"qr {name}", jnp.linalg.qr, a
        if dims[-1] < 1024:
            yield f"eigh {name}", lambda a: jnp.linalg.eigh(a)[0], a
            yield f"svd {name}", jnp.linalg.svdvals, a


def in_loops() -> Iterator[Case]:
    def mapped(function: Callable[..., Any]) -> Callable[..., Any]:
        return lambda xs: lax.map(function, xs)

    yield "loop of solve 4x4", mapped(lambda a: jnp.linalg.solve(a, a[0])), positive(1000, 4, 4)
    yield "loop of eigh 6x6", mapped(jnp.linalg.eigh), positive(200, 6, 6)
    yield "loop of svd 6x6", mapped(jnp.linalg.svd), positive(200, 6, 6)
    yield "loop of fft 256", mapped(jnp.fft.fft), normal(200, 256, dtype=np.complex64)
    yield "loop of fft 64", mapped(jnp.fft.fft), normal(200, 64, dtype=np.complex64)
    yield "loop of rfft 1024", mapped(jnp.fft.rfft), normal(200, 1024)
    yield (
        "loop of tridiagonal 256",
        mapped(lambda d: lax.linalg.tridiagonal_solve(d[0], d[1] + 9, d[2], d[3:].T)),
        normal(200, 4, 256),
    )


def seconds(action: Callable[[], Any]) -> float:
    times: list[float] = []
    while len(times) < 3 or sum(times) < SECONDS_EACH:
        start = time.perf_counter()
        action()
        times.append(time.perf_counter() - start)
    return min(times)


def speedup(name: str, function: Callable[..., Any], *arguments: np.ndarray) -> float:
    lowered = jax.jit(function).lower(*arguments)
    text, start = lowered.as_text("hlo"), time.perf_counter()
    ours, middle = LoadedProgram(compile_program(parse_hlo(text))), time.perf_counter()
    theirs, end = lowered.compile(), time.perf_counter()
    placed = jax.device_put(arguments)
    for got, expected in zip(ours.call(*arguments), jax.tree.leaves(theirs(*placed)), strict=True):
        allowed = 1e-3 * np.abs(expected).max() if got.dtype.kind in "fc" else 0
        np.testing.assert_allclose(got, expected, rtol=0, atol=allowed, err_msg=name)
    mine, xla = (
        seconds(lambda: ours.call(*arguments)),
        seconds(lambda: jax.block_until_ready(theirs(*placed))),
    )
    print(
        f"{name:32}{mine * 1e6:10.0f}{xla * 1e6:10.0f}{xla / mine:8.2f}x"
        f"{(middle - start) * 1e3:12.0f}{(end - middle) * 1e3:8.0f}",
        flush=True,
    )
    return xla / mine


def main(words: list[str]) -> None:
    if len(cores := os.sched_getaffinity(0)) > 1:  # start again, so that no thread pool has more
        os.sched_setaffinity(0, {max(cores)})
        os.execv(sys.executable, [sys.executable, *sys.argv])
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_x64", True)
    print(f"{'program':32}{'run, us':>10}{'XLA':>10}{'ratio':>9}{'compile, ms':>12}{'XLA':>8}")
    cases = (
        case
        for family in (sorts, indexing, transforms, linear_algebra, in_loops)
        for case in family()
    )
    ratios = [speedup(*case) for case in cases if not words or any(w in case[0] for w in words)]
    print(f"geometric mean {geometric_mean(ratios):.2f}x")


if __name__ == "__main__":
    main(sys.argv[1:])
