"""Checks a computation's compiled code, its NumPy reference and its gradient."""

import jax
import numpy as np
from compiled import run
from evaluation import evaluate

from compiler.hlo.shape import Shape
from compiler.hlo.values import flatten
from compiler.ops.elementwise import real
from compiler.ops.structure import computation_of, literal, summed, tuple_
from compiler.text.parser import parse_hlo
from compiler.transforms.autodiff import with_gradient

LAPACK_TYPES = (np.float32, np.float64, np.complex64, np.complex128)


def normal(dtype, *dims, seed=0):
    rng = np.random.default_rng([seed, *dims])
    x = rng.standard_normal(dims)
    if np.dtype(dtype).kind == "c":
        x = x + 1j * rng.standard_normal(dims)
    return np.asarray(x).astype(dtype)


def built(body, *arguments):
    """The computation that `body` makes of instructions. A list becomes a tuple."""

    def root(*parameters):
        result = body(*parameters)
        return tuple_(*result) if isinstance(result, list | tuple) else result

    return computation_of("test", root, *(Shape(x.dtype, x.shape) for x in arguments))


def lowered(function, *arguments):
    with jax.enable_x64():
        return parse_hlo(jax.jit(function, keep_unused=True).lower(*arguments).as_text("hlo"))


def assert_same(got, expected, ulps=0):
    """Within so many roundings of the largest element; with no allowance, bit for bit."""
    got, expected = list(flatten(got)), jax.tree.leaves(expected)
    assert len(got) == len(expected)
    for number, (a, b) in enumerate(zip(got, map(np.asarray, expected))):
        assert a.shape == b.shape, f"result {number}"
        if ulps and a.dtype.kind not in "biu":
            scale = np.abs(b[np.isfinite(b)].astype(complex)).max(initial=0)
            allowed = ulps * float(jax.numpy.finfo(a.dtype).eps) * scale
            np.testing.assert_allclose(
                a.astype(complex), b.astype(complex), 0, allowed, err_msg=f"result {number}"
            )
        else:
            assert a.dtype == b.dtype
            assert a.tobytes() == b.tobytes(), f"result {number} is {a}, expected {b}"


def check(computation, arguments, expected, ulps=0):
    assert_same(evaluate(computation, arguments), expected, ulps)
    assert_same(run(computation, *arguments), expected, ulps)


def check_like_jax(function, *arguments, ulps=0):
    with jax.enable_x64():
        expected = jax.jit(function)(*arguments)
    check(lowered(function, *arguments), arguments, expected, ulps)


def check_gradient(body, *arguments):
    """Against central differences of a random real function of the results, in double precision."""

    def loss(*parameters):
        results, total = body(*parameters), 0
        for number, y in enumerate(results if isinstance(results, list | tuple) else [results]):
            y = y * literal(normal(y.shape.dtype, *y.shape.dims, seed=10 + number))
            total += summed(real(y) if y.shape.type.is_complex else y, range(y.shape.rank))
        return [total]

    function, wanted = built(loss, *arguments), [x.dtype.kind in "fc" for x in arguments]
    _, *gradients = evaluate(with_gradient(function, wanted), arguments)
    for number, gradient in zip(np.flatnonzero(wanted), gradients, strict=True):
        x = arguments[number]
        step = 1e-6 * normal(x.dtype, *x.shape, seed=5)
        ends = [[*arguments[:number], x + s, *arguments[number + 1 :]] for s in (step, -step)]
        [high], [low] = (evaluate(function, end) for end in ends)
        np.testing.assert_allclose(np.sum(gradient * step).real, (high - low) / 2, 1e-5, 1e-13)
