"""The log-gamma and digamma functions, as elementwise ops in f64.

A small argument is moved next to 2 by Γ(x + 1) = x Γ(x), where a Taylor series keeps the relative
accuracy at the roots 1 and 2. A large one takes Stirling's series, and a negative one is reflected.
Each branch gets a harmless argument where it is not chosen, so that gradients stay finite.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from compiler.hlo.instruction import Instruction
from compiler.hlo.types import F64, ElementType
from compiler.ops import elementwise as ops
from compiler.ops.elementwise import compared, converted, selected
from compiler.ops.structure import full_like

_STIRLING_FROM = 10
_BERNOULLI = 1 / 6, -1 / 30, 1 / 42, -1 / 30, 5 / 66, -691 / 2730, 7 / 6, -3617 / 510  # B(2k)


def log_gamma(given: Instruction) -> Instruction:
    """log |Γ(x)|, which is +inf at the poles and at both infinities."""
    x = converted(given, F64)
    at = _ReducedArgument.of(x)
    small = at.offset * _polynomial(at.offset, _taylor_series(given.shape.type))
    product = functools.reduce(ops.multiply, at.factors)
    logarithm = ops.log(ops.abs_(selected(at.is_large, at.large, product)))
    terms = [b / (2 * k * (2 * k - 1)) for k, b in enumerate(_BERNOULLI, 1)]
    large = (at.large - 0.5) * (logarithm - 1) + (math.log(2 * math.pi) - 1) / 2
    large += _polynomial(1 / (at.large * at.large), terms) / at.large
    small += selected(at.is_raised, -logarithm, logarithm)
    value = selected(at.is_large, large, small)
    mirrored = -ops.log(ops.abs_(at.negative * ops.sine(at.angle)) * (1 / math.pi)) - value
    value = selected(at.is_reflected, mirrored, value)
    return converted(selected(compared(x, -math.inf, "EQ"), math.inf, value), given.shape.type)


def digamma(given: Instruction) -> Instruction:
    """The derivative of `log_gamma`, which is NaN at the negative integers."""
    x = converted(given, F64)
    at = _ReducedArgument.of(x)
    product, slope = full_like(x, 1), full_like(x, 0)
    for factor, is_used in zip(at.factors, at.are_used):
        product, slope = product * factor, slope * factor + selected(is_used, product, 0)
    series = [k * c for k, c in enumerate(_taylor_series(given.shape.type), 1)]
    small = _polynomial(at.offset, series) + selected(at.is_raised, -slope, slope) / product
    square = 1 / (at.large * at.large)
    terms = [b / (2 * k) for k, b in enumerate(_BERNOULLI, 1)]
    large = ops.log(at.large) - (0.5 / at.large + square * _polynomial(square, terms))
    value = selected(at.is_large, large, small)
    mirrored = value - 1 / at.negative - math.pi / ops.tan(at.angle)
    mirrored = selected(compared(at.angle, 0, "EQ"), math.nan, mirrored)
    return converted(selected(at.is_reflected, mirrored, value), given.shape.type)


class _ReducedArgument(NamedTuple):
    """An argument x after range reduction. Below, z is -x if it is reflected, and else x."""

    is_reflected: Instruction
    negative: Instruction  # x, if reflected
    angle: Instruction  # π x less a multiple of π, if reflected
    is_large: Instruction
    large: Instruction  # z, if large
    offset: Instruction  # z less the nearest integer, if not large
    is_raised: Instruction  # whether the factors lead from z up to 2 + offset, rather than down
    factors: list[Instruction]
    are_used: list[Instruction]  # an unused factor is 1

    @staticmethod
    def of(x: Instruction) -> _ReducedArgument:
        is_reflected = compared(x, -0.5, "LT")
        negative, z = selected(is_reflected, x, -1.5), selected(is_reflected, -x, x)
        is_large = compared(z, _STIRLING_FROM, "GE")
        small = selected(is_large, 2, z)
        whole = ops.round_nearest_even(small)
        offset, steps = small - whole, range(2, _STIRLING_FROM)
        are_used = [compared(whole, 2, "LT"), compared(whole, 1, "LT")]
        are_used += [compared(whole, k, "GT") for k in steps]
        factors = [small, small + 1, *(offset + k for k in steps)]
        return _ReducedArgument(
            is_reflected,
            negative,
            math.pi * (negative - ops.round_nearest_even(negative)),
            is_large,
            selected(is_large, z, _STIRLING_FROM),
            offset,
            are_used[0],
            [selected(is_used, factor, 1) for is_used, factor in zip(are_used, factors)],
            are_used,
        )


def _polynomial(x: Instruction, coefficients: Sequence[float]) -> Instruction:
    """Horner's rule, lowest power first."""
    total = full_like(x, coefficients[-1])
    for coefficient in reversed(coefficients[:-1]):
        total = total * x + coefficient
    return total


@functools.cache
def _taylor_series(type: ElementType) -> list[float]:
    """The coefficients of log Γ(2 + t) / t. For |t| <= 1/2, each term adds two bits."""
    powers = range(2, 30 if type is F64 else 18)
    return [1 - np.euler_gamma, *((-1) ** k * _zeta_less_one(k) / k for k in powers)]


def _zeta_less_one(s: int) -> float:
    """Computes ζ(s) - 1 by the Euler-Maclaurin formula."""
    n = 2 * _STIRLING_FROM
    terms = [*(k**-s for k in range(2, n)), n ** (1 - s) / (s - 1), n**-s / 2]
    for k, b in enumerate(_BERNOULLI, 1):
        rising = math.prod(range(s, s + 2 * k - 1))
        terms.append(b * rising / math.factorial(2 * k) * n ** (1 - s - 2 * k))
    return math.fsum(terms)
