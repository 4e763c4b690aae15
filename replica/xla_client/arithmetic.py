"""The 2018 builder's scalar constants and elementwise operations."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from replica.xla_client.arguments import Integers, widest
from replica.xla_client.builder_base import BuilderBase, Handle, deferred


def _unary(name: str) -> Callable[..., Handle]:
    def method(self: BuilderBase, operand: Handle) -> Handle:
        result: Handle = getattr(self._builder, name)(operand)
        return result

    method.__doc__ = f"Elementwise `{name}`."
    return deferred(method)


def _power_of(exponent: float) -> Callable[..., Handle]:
    def method(self: BuilderBase, operand: Handle) -> Handle:
        base, power = widest(operand, self._builder.constant(np.float32(exponent)))
        return self._builder.power(base, power)

    method.__doc__ = f"Elementwise `Pow` by {exponent}."
    return deferred(method)


def _binary(name: str, *direction: str) -> Callable[..., Handle]:
    def method(
        self: BuilderBase, lhs: Handle, rhs: Handle, *, broadcast_dimensions: Integers = ()
    ) -> Handle:
        apply = getattr(self._builder, name)
        result: Handle = apply(*widest(lhs, rhs), *direction, broadcast_dimensions)
        return result

    method.__doc__ = f"Elementwise `{' '.join([name, *direction])}`."
    return deferred(method)


def _scalar(dtype: type[np.generic]) -> Callable[..., Handle]:
    def method(self: BuilderBase, value: Any) -> Handle:
        return self._builder.constant(np.array(value, dtype))

    method.__doc__ = f"A constant of type {dtype.__name__}."
    return deferred(method)


class ArithmeticMethods(BuilderBase):
    """The elementwise methods. They neither promote types nor broadcast as NumPy does."""

    ConstantF32Scalar = _scalar(np.float32)
    ConstantF64Scalar = _scalar(np.float64)
    ConstantS32Scalar = _scalar(np.int32)
    ConstantS64Scalar = _scalar(np.int64)
    ConstantPredScalar = _scalar(np.bool_)

    Not = _unary("not_")
    Abs = _unary("abs")
    Exp = _unary("exponential")
    Floor = _unary("floor")
    Round = _unary("round_nearest_afz")
    Ceil = _unary("ceil")
    Log = _unary("log")
    Sign = _unary("sign")
    Cos = _unary("cosine")
    Sin = _unary("sine")
    Tanh = _unary("tanh")
    IsFinite = _unary("is_finite")
    Neg = _unary("negate")
    SqrtF32 = _power_of(0.5)
    SquareF32 = _power_of(2)
    ReciprocalF32 = _power_of(-1)

    Eq = _binary("compare", "EQ")
    Ne = _binary("compare", "NE")
    Ge = _binary("compare", "GE")
    Gt = _binary("compare", "GT")
    Lt = _binary("compare", "LT")
    Le = _binary("compare", "LE")
    Add = _binary("add")
    Sub = _binary("subtract")
    Mul = _binary("multiply")
    Div = _binary("divide")
    Rem = _binary("remainder")
    Max = _binary("maximum")
    Min = _binary("minimum")
    And = _binary("and_")
    Or = _binary("or_")
    Pow = _binary("power")
