"""The error bounds of docs/numerics.md, against answers in extended precision."""

import re
from pathlib import Path

import mpmath
import numpy as np
import pytest
from compiled import traced
from pointwise import (
    any_bits,
    assert_same,
    assert_within,
    awkward,
    compiled,
    every_combination,
    on_oldest_and_newest_target,
)

from compiler.hlo.types import BF16, C64, C128, F16, F32, F64
from compiler.ops.catalogue import OPS
from compiler.ops.structure import full_like
from compiler.pipeline import compile_program
from compiler.runtime.loader import LoadedProgram

SAMPLES = 10_000
pytestmark = [pytest.mark.slow, pytest.mark.filterwarnings("ignore::RuntimeWarning")]


def erf(x):
    def one(value):
        with mpmath.workprec(80):
            return np.longdouble(str(mpmath.erf(float(value)))) if value else value

    return np.array([one(value) for value in x])


def log1p(z):
    series = sum((-1) ** (n + 1) * z**n / n for n in range(8, 0, -1))
    return np.where(abs(z) < 2**-8, series, np.log1p(z)) if z.dtype.kind == "c" else np.log1p(z)


EXACT = {
    "sqrt": np.sqrt,
    "rsqrt": lambda x: 1 / np.sqrt(x),
    "cbrt": lambda x: x ** (1 / np.longdouble(3)) if x.dtype.kind == "c" else np.cbrt(x),
    "exponential": np.exp,
    "exponential-minus-one": np.expm1,
    "exp2": np.exp2,
    "log": np.log,
    "log2": np.log2,
    "log-plus-one": log1p,
    "logistic": lambda x: 1 / (1 + np.exp(-x)),
    "erf": erf,
    "sine": np.sin,
    "cosine": np.cos,
    "tan": np.tan,
    "asin": np.arcsin,
    "acos": np.arccos,
    "sinh": np.sinh,
    "cosh": np.cosh,
    "tanh": np.tanh,
    "asinh": np.arcsinh,
    "acosh": np.arccosh,
    "atanh": np.arctanh,
    "atan2": np.arctan2,
    "power": np.power,
}
EXACT_FOR_COMPLEX = {"abs": np.abs, "sign": lambda z: z / abs(z), "divide": np.divide}


def documented_bounds():
    page = (Path(__file__).parents[4] / "docs" / "numerics.md").read_text()
    rows = re.findall(r"^\| `([\w-]+)` \|([\d. ]+)\|([\d. ]+)\|([\d. ]+)\|$", page, re.MULTILINE)
    return {
        (name, type): float(bound)
        for name, single, double, complex_ in rows
        for type, bound in ((F32, single), (F64, double), (C64, complex_), (C128, complex_))
        if bound.strip()
    }


BOUNDS = documented_bounds()


def samples(type, count, seed):
    """Every binade, the ranges in which results are neither 0 nor infinite, and the seams."""
    rng, reach = np.random.default_rng(seed), np.log(np.finfo(type.dtype).max)
    near = rng.choice([-1, 1], count) * 2.0 ** rng.uniform(-30, 0, count)
    parts = [
        any_bits(type, count, seed),
        *(rng.uniform(-limit, limit, count) for limit in (1, 4, 20, 1.2 * reach)),
        near,
        near + rng.choice([-1, 1], count),
        np.round(2.0 ** rng.uniform(0, 40, count)) * (np.pi / 2),
    ]
    return np.concatenate([part.astype(type.dtype) for part in parts])


def real_arguments(name, type):
    count = SAMPLES // 20 if name == "erf" else SAMPLES
    edges = every_combination(*[awkward(type)] * OPS[name].arity)
    drawn = [samples(type, count, seed) for seed in range(OPS[name].arity)]
    if name == "power":  # exponents that lead anywhere in the range of results, and whole ones
        x, y = drawn
        reach = np.random.default_rng(2).uniform(-1.1, 1, x.size) * np.log(np.finfo(x.dtype).max)
        y = np.concatenate([y, reach / np.log(abs(x)), np.round(y[::-1])]).astype(x.dtype)
        drawn = [np.tile(x, 3), y]
    return [np.concatenate([edge, more, edge[:7]]) for edge, more in zip(edges, drawn)]


@on_oldest_and_newest_target
@pytest.mark.parametrize("type", [F32, F64], ids=str)
@pytest.mark.parametrize("name", EXACT)
def test_a_real_function_keeps_its_bound(name, type, target):
    arguments = real_arguments(name, type)
    exact = EXACT[name](*(x.astype(np.longdouble) for x in arguments))
    got = compiled(OPS[name], *arguments, target=target)
    assert_within(BOUNDS[name, type], got, exact, *arguments)
    assert_same(compiled(OPS[name], *arguments, target=target, width=1), got, *arguments)


@on_oldest_and_newest_target
@pytest.mark.parametrize("type", [F16, BF16], ids=str)
@pytest.mark.parametrize("name", ["sqrt", "exponential", "log", "tanh", "logistic", "sine"])
def test_every_half_float_gives_the_nearest_or_all_but(name, type, target):
    x = np.arange(1 << 16, dtype=np.uint16).view(type.dtype)
    exact = EXACT[name](x.astype(np.float64))
    assert_within(0.501, compiled(OPS[name], x, target=target), exact, x)


@on_oldest_and_newest_target
@pytest.mark.parametrize("type", [F32, F64], ids=str)
@pytest.mark.parametrize("y", [-6, -1.5, -0.5, 0.5, 0.75, 1.5, 3, 5.5])
def test_a_constant_exponent_keeps_the_bound(y, type, target):
    [x] = real_arguments("sqrt", type)
    got = compiled(lambda x: OPS["power"](x, full_like(x, y)), x, target=target)
    exact = np.power(x.astype(np.longdouble), np.full(x.shape, y, np.longdouble))
    assert_within(BOUNDS["power", type], got, exact, x)


def complex_samples(type, seed):
    parts = [samples(type.real, SAMPLES // 20, seed + n) for n in range(2)]
    mixed = np.random.default_rng(seed).permutation(parts[1])
    axes = every_combination(*[np.array([-3, -1, -0.5, -0.0, 0.0, 0.5, 1, 3])] * 2)
    z = np.empty(2 * mixed.size + axes[0].size, type.dtype)
    z.real = np.concatenate([parts[0], parts[0], axes[0]])
    z.imag = np.concatenate([parts[1], mixed, axes[1]])
    return np.where(np.isfinite(abs(z)), z, 2 + 1j)


@on_oldest_and_newest_target
@pytest.mark.parametrize("type", [C64, C128], ids=str)
@pytest.mark.parametrize("name", [name for name, type in BOUNDS if type is C64])
def test_a_complex_function_keeps_its_bound(name, type, target):
    arguments = [complex_samples(type, 2 * n) for n in range(OPS[name].arity)]
    exact = (EXACT | EXACT_FOR_COMPLEX)[name](*(z.astype(np.clongdouble) for z in arguments))
    finite = np.isfinite(exact.astype(type.dtype))
    got = compiled(OPS[name], *arguments, target=target)
    assert_within(BOUNDS[name, type], got[finite], exact[finite], *(z[finite] for z in arguments))


@on_oldest_and_newest_target
def test_the_angles_nearest_to_a_multiple_of_half_pi_are_reduced_right(target):
    for x in np.float32([16367173 * 2.0**72]), np.float64([6381956970095103 * 2.0**797]):
        got = compiled(OPS["cosine"], x, target=target)
        assert_within(2, got, np.cos(x.astype(np.longdouble)), x)


@on_oldest_and_newest_target
@pytest.mark.parametrize("name", ["sine", "remainder"])
def test_a_lane_on_the_slow_path_leaves_its_neighbours_alone(name, target):
    x = np.random.default_rng(0).uniform(-100, 100, 800).astype(np.float32)
    others = [x[::-1]] * (OPS[name].arity - 1)
    spoiled = np.where(np.arange(x.size) % 8 == 0, np.float32(1e30), x)
    calm, disturbed = (compiled(OPS[name], v, *others, target=target) for v in (x, spoiled))
    assert_same(disturbed[x == spoiled], calm[x == spoiled])


@on_oldest_and_newest_target
@pytest.mark.parametrize("dtype", [np.float32, np.float64])
def test_results_that_programs_count_on_are_exact(dtype, target):
    def check(name, want, *arguments):
        arguments = [np.array(x, dtype) for x in arguments]
        assert_same(compiled(OPS[name], *arguments, target=target), np.array(want, dtype))

    whole = np.arange(-40.0, 41)
    check("exponential", [1, 0], [0, -np.inf])
    check("log", [0], [1])
    check("exp2", 2**whole, whole)
    check("log2", whole, 2**whole)
    check("cosine", [1], [0])
    check("tanh", [1, -1], [30, -np.inf])
    check("erf", [1, -1], [6, -np.inf])
    check("logistic", [0.5, 1, 0], [0, 50, -np.inf])
    check("cbrt", whole, whole**3)
    check("power", 2**whole, np.full_like(whole, 2), whole)
    check("power", whole**3, whole, np.full_like(whole, 3))
    check("power", 10 ** np.arange(11), np.full(11, 10), np.arange(11))


@on_oldest_and_newest_target
@pytest.mark.parametrize("type", [C64, C128], ids=str)
def test_a_complex_tangent_has_its_limit_at_any_angle(type, target):
    limits = [complex(a, b) for a in (np.inf, -np.inf) for b in (np.inf, -np.inf, np.nan, 0)]
    z = np.array([*limits, complex(np.nan, 0), complex(1, np.inf)], type.dtype)
    turned = z.view(z.real.dtype)[::-1].copy().view(z.dtype)
    for name, argument in ("tanh", z), ("tan", turned):
        got, want = compiled(OPS[name], argument, target=target), getattr(np, name)(argument)
        np.testing.assert_array_equal([got.real, got.imag], [want.real, want.imag])


@on_oldest_and_newest_target
@pytest.mark.parametrize("type", [C64, C128], ids=str)
def test_complex_powers_and_quotients_keep_their_real_limits(type, target):
    def check(name, want, *arguments):
        got = compiled(OPS[name], *(np.array(z, type.dtype) for z in arguments), target=target)
        assert got.tolist() == want

    inf = np.inf
    check("power", [1, 1, 0, inf, 0, inf], [1, 1, inf, inf, 2, 2], [inf, np.nan, -2, 2, -inf, inf])
    corners = [complex(inf, inf), complex(-inf, inf)]
    check("divide", corners, [corners[0], complex(-2, inf)], [0, 0])


@on_oldest_and_newest_target
@pytest.mark.parametrize("type", [F32, F64], ids=str)
def test_a_scalar_power_has_the_bits_of_a_vector(type, target):
    rng, specials = np.random.default_rng(0), every_combination(*[awkward(type)] * 2)
    usual = np.exp(5 * rng.standard_normal(2000)), 8 * rng.standard_normal(2000)
    x, y = (np.concatenate(parts).astype(type.dtype) for parts in zip(specials, usual))
    scalar = LoadedProgram(compile_program(traced(OPS["power"], x[0], y[0]), target=target))
    one_by_one = np.array([scalar.call(*pair)[0] for pair in zip(x, y)])
    assert_same(one_by_one, compiled(OPS["power"], x, y, target=target))
