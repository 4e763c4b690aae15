"""Checks that the shape rules of several families share."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.hlo.instruction import Computation, Op
from compiler.hlo.shape import ProgramShape, Shape


def check_axes(op: Op, what: str, axes: Sequence[int], shape: Shape) -> None:
    """Requires distinct dimensions of `shape`."""
    if len(set(axes)) != len(axes) or not all(0 <= axis < shape.rank for axis in axes):
        raise op.error(f"{what} must be distinct dimensions of {shape}, got {tuple(axes)}")


def only_axis(op: Op, dimensions: Sequence[int], shape: Shape) -> int:
    """Verifies that `dimensions` names exactly one dimension of `shape`, and returns it."""
    if len(dimensions) != 1 or not 0 <= dimensions[0] < shape.rank:
        raise op.error(f"expected one dimension of {shape}, got {tuple(dimensions)}")
    return dimensions[0]


def check_signature(
    op: Op,
    role: str,
    computation: Computation,
    parameters: Sequence[Shape],
    result: Shape | None = None,
) -> None:
    """Requires a called computation to take `parameters`, and to return `result` if given."""
    actual = computation.program_shape
    expected = ProgramShape(tuple(parameters), result or actual.result)
    if actual != expected:
        raise op.error(f"the {role} {computation.name} must be {expected}, got {actual}")


def listed(shapes: Sequence[Shape]) -> str:
    return ", ".join(map(str, shapes)) or "none"


def one_or_tuple(shapes: Sequence[Shape]) -> Shape:
    """Returns the result shape of a variadic op: a tuple only if there are several."""
    return shapes[0] if len(shapes) == 1 else Shape.tuple_of(*shapes)
