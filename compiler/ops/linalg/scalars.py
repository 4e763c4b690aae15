"""Arithmetic on values that may be real or complex, and scratch memory that suits both."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.hlo.types import ElementType
from compiler.lir.index import IndexLike
from compiler.lir.maths import complexes
from compiler.lir.value import Value
from compiler.ops.traits import KernelBuilder


def real(x: Value) -> Value:
    return x.real if x.parts else x


def conjugate(x: Value) -> Value:
    return complexes.conjugate(x) if x.parts else x


def negate(x: Value) -> Value:
    return complexes.negate(x) if x.parts else -x


def promote(x: Value, type: ElementType) -> Value:
    """Converts a real number to `type`, which may be complex."""
    return Value.complex(x, x.like(0)) if type.is_complex else x


def abs1(x: Value) -> Value:
    """Returns |re| + |im|, the measure by which LAPACK chooses pivots."""
    return abs(x.real) + abs(x.imag) if x.parts else abs(x)


def plus(a: Value, b: Value) -> Value:
    return Value.complex(a.real + b.real, a.imag + b.imag) if a.parts else a + b


def times(a: Value, b: Value) -> Value:
    return complexes.multiply(a, b) if a.parts else a * b


def scale(x: Value, real_factor: Value) -> Value:
    return complexes.scaled(x, real_factor) if x.parts else x * real_factor


def minus_product(total: Value, a: Value, b: Value) -> Value:
    if not total.parts:
        return (-a.matched(b)[0]).mul_add(b, total)  # negated last, so that it joins the FMA
    return Value.complex(
        a.imag.mul_add(b.imag, minus_product(total.real, a.real, b.real)),
        minus_product(minus_product(total.imag, a.real, b.imag), a.imag, b.real),
    )


def divide(x: Value, divisor: Value) -> Value:
    """Divides. A complex `x` may have a real divisor."""
    if divisor.parts:
        return complexes.multiply(x, complexes.divide(divisor.like(1), divisor))
    return Value.complex(x.real / divisor, x.imag / divisor) if x.parts else x / divisor


class Rows:
    """Scratch memory whose last dimension is read as vectors. Complex parts are stored apart."""

    def __init__(self, work: KernelBuilder, type: ElementType, *dims: int) -> None:
        self.type, self.dims = type, dims
        self._view = work.scratch(type.real, *dims[:-1], 1 + type.is_complex, dims[-1])

    def __getitem__(self, at: Sequence[IndexLike]) -> Value:
        parts = [self._view[[*at[:-1], n, at[-1]]] for n in range(self._view.dims[-2])]
        return Value.complex(*parts) if self.type.is_complex else parts[0]

    def __setitem__(self, at: Sequence[IndexLike], value: Value) -> None:
        for n, part in enumerate(value.parts or [value]):
            self._view[[*at[:-1], n, at[-1]]] = part
