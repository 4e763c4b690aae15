"""Checks tables of NumPy expressions, traced and compiled, against NumPy itself."""

import functools
import re
import types
import warnings
import zlib

import numpy as np
import optree
import pytest

import replica

CASES_PER_PROGRAM = 16
TOLERANCES = {"float16": 2e-3, "bfloat16": 2e-2, "float32": 2e-5, "complex64": 2e-5}


def sample(dtype, *shape, low=-2, high=2):
    """Numbers that are the same on every run, and different for each shape and type."""
    rng = np.random.default_rng(zlib.crc32(repr((dtype, shape, low, high)).encode()))
    kind = np.dtype(dtype).kind
    if kind == "b":
        return np.asarray(rng.random(shape) < 0.5)
    if kind in "iu":
        return np.asarray(rng.integers(max(low, 0) if kind == "u" else low, high, shape), dtype)
    real, imag = rng.uniform(low, high, (2, *shape))
    return np.asarray(real + 1j * imag if kind == "c" else real, dtype)


def assert_same(actual, expected, tolerance=None):
    """The same containers, shapes and dtypes, and the same values to within rounding."""
    actual, expected = optree.tree_leaves(actual), optree.tree_leaves(expected)
    assert len(actual) == len(expected)
    for got, wanted in zip(map(np.asarray, actual), map(np.asarray, expected)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype)
        if wanted.dtype.kind in "biu":
            np.testing.assert_array_equal(got, wanted)
        else:
            error = tolerance or TOLERANCES.get(wanted.dtype.name, 1e-11)
            wide = np.complex128 if wanted.dtype.kind == "c" else np.float64
            np.testing.assert_allclose(got.astype(wide), wanted.astype(wide), error, error)


def evaluate(case, arrays):
    """A case is an expression over the arrays, after any statements, separated by `;`."""
    names = {"np": np, "replica": replica, **{name: x.copy() for name, x in arrays.items()}}
    statements, _, expression = case.rpartition(";")
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        exec(statements, names)
        return eval(expression, names)


def compiled_in_groups(cases, compute, arrays, size=CASES_PER_PROGRAM):
    """`result(case)` gives `compute(case, traced arrays)`. Neighbours share one program."""

    @functools.cache
    def run(group):
        return replica.jit(lambda given: [compute(case, given) for case in group])(arrays)

    def result(case):
        start = cases.index(case) // size * size
        group = tuple(cases[start : start + size])
        try:
            return run(group)[group.index(case)]
        except replica.ReplicaError:  # so that only the case at fault fails
            return run((case,))[0]

    return result


def lines(table):
    """The cases of a table. A line that ends in `,` or `;` goes on in the next."""
    joined = re.sub(r"(?<=[,;])\n\s*", " ", table)
    return [line.strip() for line in joined.splitlines() if line.strip()]


def agrees_with_numpy(table, **arrays):
    """A test for each line of the table."""
    cases = lines(table)
    result = compiled_in_groups(cases, evaluate, arrays)

    @pytest.mark.parametrize("case", cases)
    def test(case):
        assert_same(result(case), evaluate(case, arrays))

    return test


def python_while(condition, body, state):
    while condition(state):
        state = body(state)
    return state


def python_scan(step, carry, xs=None, length=None, reverse=False):
    for n in range(length if xs is None else len(xs))[:: -1 if reverse else 1]:
        carry, _ = step(carry, None if xs is None else xs[n])
    return carry, None


# What the transformations mean, in plain Python.
PYTHON = types.SimpleNamespace(
    while_loop=python_while,
    scan=python_scan,
    cond=lambda chosen, a, b, *operands: (a if chosen else b)(*operands),
    jit=lambda function: function,
    value_and_grad=lambda function: lambda *given: (function(*given), None),
)
