"""Layout normalization: the layouts of arguments and results become transposes."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.shape import Shape
from compiler.ops.control import call
from compiler.ops.structure import inverse_permutation, members, parameter, transposed, tuple_


def normalize_layouts(
    computation: Computation, parameters: Sequence[Shape], result: Shape
) -> Computation:
    """Wraps a computation so that it takes and returns the row-major buffers of these shapes."""
    if all(leaf.layout is None for shape in (*parameters, result) for leaf in shape.leaves()):
        return computation
    buffers = [parameter(number=n, shape=s.map_leaves(_physical)) for n, s in enumerate(parameters)]
    values = [_transpose(x, shape, inverse_permutation) for x, shape in zip(buffers, parameters)]
    root = _transpose(call(*values, to_apply=computation), result, tuple)
    return Computation(computation.name, buffers, root, header=computation.header)


def _physical(shape: Shape) -> Shape:
    return shape.with_dims(shape.dims[axis] for axis in shape.major_to_minor)


def _transpose(
    x: Instruction, shape: Shape, direction: Callable[[Sequence[int]], Sequence[int]]
) -> Instruction:
    if shape.is_tuple:
        return tuple_(*(_transpose(m, s, direction) for m, s in zip(members(x), shape.elements)))
    return x if shape.is_token else transposed(x, direction(shape.major_to_minor))
