"""Python integers among the arguments give Python's result or an error. They never wrap."""

import itertools

import numpy as np
import pytest
from traced_cases import assert_same

import replica
from replica import jit

NUMBERS = [0, 1, -1, 3, 40, 63, 64, -7, 3_000_000, 2**31, 2**62, -(2**62) - 1]


@pytest.mark.parametrize("operator", ["+", "-", "*", "//", "%", "**", "<<", ">>"])
def test_an_operator_gives_pythons_integer_or_an_error(operator):
    function = eval(f"lambda a, b: a {operator} b")
    compiled = jit(function)
    for a, b in itertools.product(NUMBERS, repeat=2):
        try:
            expected = function(a, min(b, 100 + b % 2) if operator in ("**", "<<") else b)
        except (ZeroDivisionError, ValueError, OverflowError):
            expected = None
        if type(expected) is int and -(2**63) <= expected < 2**63:
            assert_same(compiled(a, b), expected)
        else:
            with pytest.raises((replica.DomainError, replica.IntegerOverflowError), match=":1"):
                compiled(a, b)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, k: x + k,
        lambda x, k: np.maximum(x, k),
        lambda x, k: np.full_like(x, k),
        lambda x, k: np.clip(x, k, None),
        lambda x, k: np.clip(x, None, k),
        lambda x, k: (y := x.copy(), y.fill(k))[0],
        lambda x, k: x < k,
    ],
)
@pytest.mark.parametrize("dtype", [np.int8, np.uint8, np.uint64])
def test_an_integer_that_does_not_fit_an_array_is_refused_where_numpy_refuses_it(function, dtype):
    x, compiled = np.array([1, 100], dtype), jit(function)
    for k in 5, 127, 128, 300, -1, -129:
        try:
            expected = function(x, k)
        except OverflowError:
            with pytest.raises(OverflowError, match=f"test_python_numbers.py.* {k} does not fit"):
                compiled(x, k)
        else:
            assert_same(compiled(x, k), expected)


def test_a_starting_value_or_a_branch_that_does_not_fit_is_refused():
    x = np.int8([1, 2])
    with pytest.raises(OverflowError, match="300 does not fit int8"):
        replica.scan(lambda total, row: (np.where(row > 1, row, row), None), 300, x)
    with pytest.raises(OverflowError, match="300 does not fit int8"):
        replica.cond(True, lambda x: 300, lambda x: x[0], x)


@pytest.mark.parametrize("operator", ["/", "//", "%"])
@pytest.mark.parametrize("zero", [0, 0.0])
def test_a_python_number_divided_by_zero_is_an_error(operator, zero):
    function = eval(f"lambda a, b: a {operator} b")
    assert jit(function)(7.0, zero + 2) == function(7.0, 2)
    with pytest.raises(replica.DomainError, match=r":1\): division by zero"):
        jit(function)(7.0, zero)
    assert not np.isfinite(jit(function)(7.0, np.float64(zero)))


def test_powers_at_the_corners():
    x = np.array([-np.inf, -0.0, 4])
    with np.errstate(invalid="ignore"):
        expected = x**0.5
    got = jit(lambda x, p: x**p)(x, 0.5)
    assert_same((got, np.signbit(got[1])), (expected, np.signbit(expected[1])))
    with pytest.raises(ValueError, match="negative integer powers"):
        jit(np.power)(np.array([2, 2]), np.array([1, -1]))


def test_what_where_leaves_out_is_not_computed():
    def safe(x):
        reciprocals = np.divide(1, x, out=np.zeros_like(x), where=x != 0)
        return np.sum(reciprocals + np.log(x, out=np.zeros_like(x), where=x > 0))

    assert_same(replica.grad(safe)(np.array([2.0, 0])), np.array([0.25, 0]))
    powers = jit(lambda k: np.power(2, k, out=np.zeros_like(k), where=k >= 0))
    assert powers(np.array([-1, 3])).tolist() == [0, 8]


def test_python_bools_are_integers_in_arithmetic():
    def function(n, flag, x):
        return (n > 0) + (n > 1), (n > 0) - (n < 0), flag + flag, -flag, flag * 0.5 * x, flag & flag

    arguments = 3, True, np.ones(2, np.float32)
    assert_same(jit(function)(*arguments), function(*arguments))
    assert_same(jit(lambda flag: (replica.psum(flag), replica.pmean(flag)))(True), (1, 1.0))


@pytest.mark.parametrize("function", [lambda flag: ~flag, lambda flag: ~(flag + 1 > 0)])
def test_inverting_a_python_bool_is_refused(function):
    with pytest.raises(replica.InvalidArgumentError, match=r"numbers.py:\d+\)?: .*np.logical_not"):
        jit(function)(True)
    assert_same(jit(function)(np.True_), np.False_)
    assert_same(jit(lambda k: (~k, np.logical_not(k > 0), np.invert(k > 0)))(3), (-4, False, False))
