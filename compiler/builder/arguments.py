"""Checks the arguments of builder methods against their annotations, and normalises them."""

from __future__ import annotations

import operator
import reprlib
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import DTypeLike

from compiler.errors import InvalidArgumentError
from compiler.hlo.attributes import WindowDimension
from compiler.hlo.channel import ChannelHandle
from compiler.hlo.instruction import Computation, Instruction, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array, ElementType, element_type
from compiler.hlo.window import dilated, same_padding, windowed_dims
from compiler.ops.structure import fitting_scalar, literal

# A NumPy value becomes a constant. A Python number takes the type of the operand beside it.
Operand: TypeAlias = Instruction | Array | np.generic | complex
Operands: TypeAlias = Operand | Sequence[Operand]
TypeLike: TypeAlias = ElementType | DTypeLike
Reducer: TypeAlias = Computation | str  # a str names an opcode, such as "maximum"
WindowPadding: TypeAlias = str | Sequence[Sequence[int]]  # "VALID", "SAME" or (low, high) pairs


def _instance_of(*classes: type) -> Callable[[Any], Any]:
    def check(value: Any) -> Any:
        if not isinstance(value, classes):
            raise TypeError
        return value

    return check


def _sequence_of(convert: Callable[[Any], Any]) -> Callable[[Any], Any]:
    return lambda values: tuple(map(convert, _instance_of(Sequence, np.ndarray)(values)))


def _instruction(value: Any) -> Instruction:
    if isinstance(value, np.ndarray | np.generic):
        return literal(value)
    checked: Instruction = _instance_of(Instruction)(value)
    return checked


def _operand(value: Any) -> Any:
    return value if type(value) in (bool, int, float, complex) else _instruction(value)


def _operands(value: Any) -> Any:
    return tuple(map(_operand, value if isinstance(value, list | tuple) else [value]))


_integers = _sequence_of(operator.index)
_integer_rows = _sequence_of(_integers)


# By annotation: what errors call it, and the conversion, which raises TypeError.
_EXPECTATIONS: Mapping[str, tuple[str, Callable[[Any], Any]]] = {
    "Instruction": ("an instruction or a NumPy value", _instruction),
    "Sequence[Instruction]": ("a list of instructions", _sequence_of(_instruction)),
    "Operand": ("an instruction, a NumPy value or a number", _operand),
    "Operands": ("one or several instructions or numbers", _operands),
    "Computation": ("a built computation", _instance_of(Computation)),
    "Sequence[Computation]": ("a list of computations", _sequence_of(_instance_of(Computation))),
    "Reducer": ("a built computation or an opcode", _instance_of(Computation, str)),
    "Shape": ("a Shape", _instance_of(Shape)),
    "ChannelHandle": ("a ChannelHandle", _instance_of(ChannelHandle)),
    "TypeLike": ("an element type", element_type),
    "int": ("an integer", operator.index),
    "Sequence[int]": ("a list of integers", _integers),
    "Sequence[Sequence[int]]": ("lists of integers in a list", _integer_rows),
    "WindowPadding": (
        '"VALID", "SAME" or (low, high) pairs',
        lambda value: value if isinstance(value, str) else _integer_rows(value),
    ),
    "float": ("a number", lambda x: float(_instance_of(int, float, np.number)(x))),
    "bool": ("True or False", lambda x: bool(_instance_of(int, np.bool_)(x))),
    "str": ("a string", _instance_of(str)),
    "object": ("anything", lambda value: value),
}


def checker(method: str, name: str, annotation: str) -> Callable[[Any], Any]:
    """Returns the function that normalises one argument of a method, or raises an error."""
    required = annotation.removesuffix(" | None")
    description, convert = _EXPECTATIONS[required]

    def check(value: Any) -> Any:
        if value is None and required != annotation:
            return None
        try:
            return convert(value)
        except (TypeError, OverflowError):
            raise InvalidArgumentError(
                f"{method}: `{name}` must be {description}, got {reprlib.repr(value)}"
            ) from None

    return check


def typed(value: Operand, type: ElementType) -> Instruction:
    """Converts an operand to an instruction. A Python number must fit `type`."""
    if isinstance(value, Instruction):
        return value
    assert isinstance(value, int | float | complex)
    return fitting_scalar(type, value)


def as_type(given: object, array: Array, type: TypeLike) -> Array:
    """Converts `array`, made from `given`, to a type. As in `np.array`, Python numbers must fit."""
    dtype = element_type(type).dtype
    if isinstance(given, np.ndarray | np.generic):
        return array.astype(dtype)
    try:
        return np.array(given, dtype)
    except (OverflowError, TypeError, ValueError) as error:
        raise InvalidArgumentError(
            f"constant: {reprlib.repr(given)} does not fit {element_type(type)}: {error}"
        ) from None


def alike(*values: Operand) -> list[Instruction]:
    """Converts operands to instructions. Python numbers take the first instruction's type."""
    model = next((x for x in values if isinstance(x, Instruction)), None)
    if model is None:
        raise InvalidArgumentError(
            f"the numbers {values} have no element type; make one a constant, such as np.float32(1)"
        )
    return [typed(value, model.shape.type) for value in values]


def instructions(values: Operands) -> list[Instruction]:
    """Converts operands to instructions, and refuses Python numbers, which have no type."""
    assert isinstance(values, tuple)
    return [alike(value)[0] for value in values]


def make_window(
    op: Op,
    dims: Sequence[int],
    sizes: Sequence[int],
    strides: Sequence[int] | None,
    padding: WindowPadding,
    base_dilation: Sequence[int] | None = None,
    window_dilation: Sequence[int] | None = None,
) -> tuple[WindowDimension, ...]:
    """Builds a window over `dims`. Strides and dilations default to 1."""
    ones = (1,) * len(dims)
    columns = {
        "sizes": sizes,
        "strides": strides or ones,
        "base dilations": base_dilation or ones,
        "window dilations": window_dilation or ones,
    }
    for what, column in columns.items():
        if len(column) != len(dims):
            raise op.error(f"a window over {tuple(dims)} needs {len(dims)} {what}, got {column}")
    bare = [
        WindowDimension(size, stride, base_dilation=base, window_dilation=own)
        for size, stride, base, own in zip(*columns.values())
    ]
    windowed_dims(op, dims, bare)
    pairs = _padding_pairs(op, dims, bare, padding)
    return tuple(w._replace(low=low, high=high) for w, (low, high) in zip(bare, pairs))


def _padding_pairs(
    op: Op, dims: Sequence[int], window: Sequence[WindowDimension], padding: WindowPadding
) -> Sequence[Sequence[int]]:
    if padding == "VALID":
        return [(0, 0)] * len(dims)
    if padding == "SAME":
        return [
            same_padding(dilated(n, w.base_dilation), dilated(w.size, w.window_dilation), w.stride)
            for n, w in zip(dims, window)
        ]
    if isinstance(padding, str) or [len(pair) for pair in padding] != [2] * len(dims):
        raise op.error(
            f'the padding must be "VALID", "SAME" or {len(dims)} (low, high) pair(s), '
            f"got {padding!r}"
        )
    return padding
