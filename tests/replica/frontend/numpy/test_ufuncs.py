"""Ufuncs, operators and the other elementwise functions, with NumPy's promotion."""

import ml_dtypes
import numpy as np
import scipy.special
from traced_cases import agrees_with_numpy, assert_same, sample

import replica

SPECIAL = np.array([0.0, -0.0, 1, -1, 0.5, -2.5, 7, np.inf, -np.inf, np.nan, 1e-310, 1e300])
WHOLE = np.array([0, 1, -1, 2, -7, 9, 33, 127, -128], np.int8)
ARRAYS = {
    "x": sample("f4", 3, 7),
    "y": sample("f4", 7),
    "d": sample("f8", 3, 1),
    "h": sample("f2", 7),
    "g": sample("f4", 7).astype(ml_dtypes.bfloat16),
    "z": sample("c8", 7),
    "i": sample("i4", 3, 7, low=-9, high=9),
    "u": sample("u1", 7, high=255),
    "b": sample("?", 3, 7),
    "c": sample("?", 7),
    "s": SPECIAL,
    "t": SPECIAL[:, None],
    "m": WHOLE,
    "n": WHOLE[:, None],
    "big": np.array([0, 5, 2**63, 2**64 - 1], np.uint64),
}

UNARY = """absolute arccos arccosh arcsin arcsinh arctan arctanh cbrt ceil conjugate cos cosh
    deg2rad degrees exp exp2 expm1 fabs floor frexp isfinite isinf isnan log log10 log1p log2
    logical_not modf negative positive rad2deg radians reciprocal rint sign signbit sin sinh sqrt
    square tan tanh trunc"""
BINARY = """add arctan2 copysign divide divmod equal float_power floor_divide fmax fmin fmod
    greater greater_equal heaviside hypot less less_equal logaddexp logaddexp2 logical_and
    logical_or logical_xor maximum minimum multiply nextafter not_equal power remainder
    subtract"""
ON_INTEGERS = """add bitwise_and bitwise_or bitwise_xor divide divmod floor_divide fmod gcd lcm
    left_shift less maximum minimum multiply remainder right_shift subtract"""
ON_COMPLEX = """absolute arccos arccosh arcsin arcsinh arctan arctanh conjugate cos cosh exp expm1
    isfinite isinf isnan log log10 log1p log2 negative reciprocal rint sign sin sinh sqrt square
    tan tanh"""


def each(names, arguments):
    return "\n".join(f"np.{name}({arguments})" for name in names.split())


test_unary = agrees_with_numpy(each(UNARY, "x") + "\n" + each(UNARY, "s"), **ARRAYS)
test_binary = agrees_with_numpy(each(BINARY, "x, y") + "\n" + each(BINARY, "s, t"), **ARRAYS)
test_integers = agrees_with_numpy(each(ON_INTEGERS, "m, n"), **ARRAYS)
test_complex = agrees_with_numpy(each(ON_COMPLEX, "z"), **ARRAYS)

test_operators_promote_as_numpy_does = agrees_with_numpy(
    """
    x + 1, 2.5 - x, x * 1j, 1 / x, x // 0.3, x % 0.3, divmod(7, x), 2**x, -x, +x, abs(x)
    x + d, x + i, x + u, x + h, x + b, x * z, d * z, i + u, i / u, u * 2.0, h * 2.0, b * 2
    x * np.float64(2), x * np.float32(2), u + np.int8(1), np.ones(7) * x, x * [1, 2, 3, 4, 5, 6, 7]
    b + c, b * c, b & c, b | True, b ^ c, ~b, ~u, u >> 1, 1 << (u & 7), i & 5, u - 200, b / 2
    x < 0, 0.5 <= x, x == y, i != u, z == 1, z < z[::-1], b > c
    u < -1, u == 300, -1 < u, m > 1000, big > m[:4], m[:4] == big, m[:4] <= big
    x**2, x**3, x**0, x**-1, x**-2, abs(x)**0.5, i**2, i**(u & 3), z**2, z**z, h**3, 2**abs(i)
    s**0.5, np.float_power(s, 0.5), np.power(s, np.full(len(s), 0.5))
    g + g, g * x, np.exp(g), np.maximum(g, g[::-1])
    np.sqrt(u), np.exp(i), np.floor(i), np.abs(b), np.abs(m), np.sign(m), np.sign(u), np.isnan(i)
    np.hypot(h, h), np.logaddexp(h, 1), np.log2(h), np.nextafter(h, 0), np.copysign(h, -1)
    np.invert(m), np.bitwise_count(m), np.bitwise_count(big), np.isinf(i), np.isfinite(b)
    np.ldexp(x, i), np.ldexp(t, [-2000, -1074, -3, 0, 1030, 2100])
    np.add(i, i, dtype=np.float32), np.multiply(u, u, dtype=np.int32)
    np.floor(np.log2(replica.asarray(2.0 ** np.arange(-60, 60))))
    np.floor(np.log10(replica.asarray(10.0 ** np.arange(23))))
    x += y; x *= 2; x -= d; x /= 3; x **= 2; i //= 2; i %= 3; i <<= 1; b |= c; x, i, b
    np.exp(y, out=x); np.copyto(i, 7, where=b); x, i, x.view(np.int32) >> 23
    np.divide(x, i, out=np.zeros_like(x, float), where=i != 0)
    total = x[0, 0]; alias = total; total += d[0, 0]; total, alias
    """,
    **ARRAYS,
)

test_elementwise_functions = agrees_with_numpy(
    """
    np.where(b, x, 0), np.where(x, 1, 2.5), np.where(c, i, y), np.where([True], u, 3)
    np.select([x < -1, x < 1], [x, y], 9), np.choose(i % 3, [x, y, 5]),
        i.choose([1, 2], mode="wrap")
    np.clip(x, -1, 1), x.clip(min=y), np.clip(i, None, 2), np.clip(u, -5, 300), np.clip(i, 0.5, 3)
    round(x.sum()), round(x.sum(), 1), x.to_device(x.device)
    np.round(x), np.around(s, 1), x.round(2), np.round(i * 7, -1), np.round(z, 1), np.fix(x)
    np.real(z), np.imag(z), x.real, x.imag, z.conj(), np.angle(z), np.angle(x, deg=True)
    np.nan_to_num(s), np.nan_to_num(s, nan=1, posinf=2, neginf=3), np.nan_to_num(i), np.sinc(i / 4)
    np.angle(b), np.angle(u), np.nan_to_num(s, copy=False), s, np.clip(x, 0, 1, x), x
    np.isclose(s, t), np.isclose(s, t, atol=1, equal_nan=True), np.allclose(x, x + 1e-9)
    np.array_equal(x, x), np.array_equal(x, y), np.array_equal(s, s, equal_nan=True)
    np.isposinf(s), np.isneginf(s), np.isreal(z), np.iscomplex(z),
        np.iscomplexobj(z), np.isrealobj(z)
    x.astype(int), np.astype(i, np.uint8), z.astype(float), z.astype(bool), b.astype("f2")
    np.zeros(1, np.result_type(x, i, 1j)), np.can_cast(i, np.int8), np.copy(x), x.nbytes, len(x)
    """,
    **ARRAYS,
)


def test_scipy_ufuncs_are_traced_too():
    def function(x):
        return scipy.special.erf(x), scipy.special.expit(x)

    assert_same(replica.jit(function)(ARRAYS["x"]), function(ARRAYS["x"]))
