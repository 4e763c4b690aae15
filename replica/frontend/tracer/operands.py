"""Turns what users pass into instructions, by NumPy's rules of promotion and broadcasting."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
from numpy.lib.array_utils import normalize_axis_tuple
from numpy.typing import DTypeLike

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import Array, element_type
from compiler.hlo.values import Literal, as_host_value
from compiler.ops.elementwise import converted, real
from compiler.ops.structure import broadcast_to, constant, literal, reshaped
from replica.call_site import user_source
from replica.frontend.tracer.array import Tensor, Traced
from replica.frontend.tracer.masks import MaskedRows
from replica.frontend.tracer.overrides import api_call
from replica.frontend.tracer.python_integers import is_traced_integer, require_fits
from replica.frontend.tracer.scope import active_scope, current_scope, trace_error
from replica.frontend.tracer.strides import of_host_array
from replica.frontend.tracer.variables import element_type_of, holds, instruction_of, is_weak

Axes = int | Sequence[int] | None


@api_call
def asarray(value: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """`np.asarray` for traced functions, where NumPy offers no hook.

    It makes a traced array of a NumPy array, so that it can take traced indices and assignments,
    or of nested lists that hold traced values. Outside a traced function it is `np.asarray`.
    """
    if not (scope := active_scope()):
        return np.asarray(value, dtype)
    x = as_traced(value, dtype)
    if not isinstance(value, np.ndarray) or x.dtype != value.dtype:
        return x
    contents = instruction_of(x)
    wrapper = Traced(contents, strides=of_host_array(value))
    scope.wrapped.add(value, lambda: not holds(wrapper, contents), user_source())
    return wrapper


def as_traced(value: Tensor, dtype: DTypeLike | None = None) -> Tensor:
    """The value as a traced array, of `dtype` if one is given."""
    if isinstance(value, Traced):
        if dtype is not None and is_traced_integer(value):
            require_fits(value, np.dtype(dtype))
        return value if dtype is None else cast(value, dtype)
    if contains_traced(value):
        return np.stack([as_traced(item, dtype) for item in value])
    if value is None or isinstance(value, str | dict):
        raise InvalidArgumentError(f"expected an array or a number, got {reprlib.repr(value)}")
    refuse_masked(value)
    if isinstance(value, np.ndarray):
        current_scope().wrapped.refuse_if_assigned(value)
    return Traced(_constant(as_host_value(np.asarray(value, dtype))))


def refuse_masked(value: object) -> None:
    if isinstance(value, MaskedRows):
        value.refuse()
    if isinstance(value, np.ndarray) and hasattr(value, "mask"):
        raise trace_error("a masked array would lose its mask; pass its .filled(0) and its .mask")


def contains_traced(value: object) -> bool:
    if isinstance(value, list | tuple):
        return any(map(contains_traced, value))
    return isinstance(value, Traced)


def _constant(array: Array) -> Instruction:
    """A constant without the repetition that `np.zeros`, `np.broadcast_to` and the like give."""
    varying = [axis for axis, stride in enumerate(array.strides) if stride or not array.size]
    distinct = Literal(array[tuple(slice(None) if d in varying else 0 for d in range(array.ndim))])
    first = distinct.data[: array.itemsize]
    if (
        array.size
        and distinct.data.endswith(first)
        and distinct.data == first * distinct.shape.size
    ):
        return broadcast_to(literal(array[(0,) * array.ndim]), array.shape)
    # An array that an unrolled loop uses many times is held once.
    shared = current_scope().outermost.constants.setdefault(distinct, constant(literal=distinct))
    return broadcast_to(shared, array.shape, varying)


def cast(x: Traced, dtype: DTypeLike) -> Traced:
    """`astype` without a copy. Integers wrap."""
    type, instruction = element_type(np.dtype(dtype)), instruction_of(x)  # HLO's "u8" is one byte
    if type is element_type_of(x) and not is_weak(x):
        return x
    if element_type_of(x).is_complex and not type.is_complex and type.dtype != bool:
        instruction = real(instruction)
    return Traced(converted(instruction, type))


def result_type(*values: Any) -> np.dtype[Any]:
    """`np.result_type`, for which weak traced values count as the Python numbers that they are."""
    return np.result_type(*map(_for_promotion, values))


def _for_promotion(value: Any) -> Any:
    if isinstance(value, Traced):
        return value.dtype.type(0).item() if is_weak(value) else value.dtype
    if is_weak(value) or isinstance(value, np.ndarray | np.generic | np.dtype | type):
        return value
    return as_traced(value).dtype


def promote(*values: Tensor) -> list[Tensor]:
    dtype = result_type(*values)
    return [as_traced(value, dtype) for value in values]


def promote_inexact(*values: Tensor) -> list[Tensor]:
    """The values in one floating or complex type, which for integers is float64."""
    dtype = result_type(*values)
    return [as_traced(value, np.float64 if dtype.kind in "biu" else dtype) for value in values]


def as_real(name: str, value: Tensor) -> Tensor:
    """The value as a traced array, unless it has an imaginary part that would be dropped."""
    if (x := as_traced(value)).dtype.kind == "c":
        raise InvalidArgumentError(f"the {name} must be real, got {x.dtype}; take .real or abs")
    return x


def widen(x: Tensor) -> Tensor:
    """Half floats as float32, in which formulas of several steps are computed."""
    return as_traced(x, element_type_of(x).arithmetic.dtype)


def loop_dtypes(ufunc: np.ufunc, inputs: Sequence[Tensor], dtype: Any = None) -> Sequence[Any]:
    """The dtypes of the inputs and then the outputs of the loop that NumPy would choose."""
    given: list[Any] = [_for_promotion(x) for x in inputs]
    meets_array = not all(map(is_weak, inputs))
    yields = [meets_array and type(x) in (int, float, complex) for x in given]
    given = [type(x) if weak else np.result_type(x) for x, weak in zip(given, yields)]
    signature = (None,) * ufunc.nin + (None if dtype is None else np.dtype(dtype),) * ufunc.nout
    return ufunc.resolve_dtypes((*given, *[None] * ufunc.nout), signature=signature)


def expand(x: Tensor, shape: Sequence[int]) -> Tensor:
    """`np.broadcast_to`."""
    x, shape = as_traced(x), tuple(shape)
    if x.shape == shape:
        return x
    extra = len(shape) - x.ndim
    if extra < 0 or any(n not in (1, m) for n, m in zip(x.shape, shape[extra:])):
        raise InvalidArgumentError(f"cannot broadcast the shape {x.shape} to {shape}")
    kept = [axis + extra for axis, n in enumerate(x.shape) if n == shape[axis + extra]]
    return Traced(broadcast_to(reshaped(instruction_of(x), [shape[d] for d in kept]), shape, kept))


def broadcast_together(*values: Tensor) -> list[Tensor]:
    arrays = [as_traced(value) for value in values]
    shapes = [x.shape for x in arrays]
    try:
        shape = shapes[0] if len(set(shapes)) == 1 else np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise InvalidArgumentError(f"the shapes {listed} cannot be broadcast together") from None
    return [expand(x, shape) for x in arrays]


def apply(build: Callable[..., Instruction], *operands: Tensor, **attributes: Any) -> Tensor:
    """An op's record, or any function of instructions, on arrays."""
    return Traced(build(*(instruction_of(as_traced(x)) for x in operands), **attributes))


def axes_of(x: Tensor, axis: Axes) -> tuple[int, ...]:
    """The axes that a NumPy `axis` argument means; None is all of them."""
    return tuple(range(x.ndim)) if axis is None else normalize_axis_tuple(axis, x.ndim)


def resolve_axis(x: Tensor, axis: int | None) -> tuple[Tensor, int]:
    """The array and axis for functions that take None to mean the flattened array."""
    x = as_traced(x)
    return (x.ravel(), 0) if axis is None else (x, axes_of(x, operator.index(axis))[0])


def as_ints(values: Any) -> tuple[int, ...]:
    """A shape, or the like, from one integer or several."""
    is_one = isinstance(values, int) or getattr(values, "ndim", 1) == 0
    return tuple(map(operator.index, [values] if is_one else values))


def axis_index(axis: int, key: Any) -> tuple[Any, ...]:
    """The index that applies `key` to one axis, counted from the front."""
    return (*[slice(None)] * axis, key)
