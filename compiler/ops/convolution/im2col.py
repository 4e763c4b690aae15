"""Lowers a convolution to one dot with a view of the input's windows: im2col without the copy."""

from __future__ import annotations

from collections.abc import Sequence

from compiler.hlo.attributes import WindowDimension
from compiler.hlo.instruction import Instruction
from compiler.ops.convolution.labels import Order, orders
from compiler.ops.dot import dot
from compiler.ops.movement import reversed_along
from compiler.ops.pooling.expansions import windows_over
from compiler.ops.structure import inverse_permutation, replace_dim, reshaped, scalar, transposed


def as_dot(instruction: Instruction) -> Instruction:
    """Builds the dot of the input's windows with the kernel.

    Each operand keeps its layout. Its dimensions are named, and one is split to expose the groups.
    """
    (lhs, rhs), window = instruction.operands, instruction["window"]
    input, kernel, output = orders(instruction["dim_labels"])
    groups = instruction["feature_group_count"] * instruction["batch_group_count"]
    places, offsets = ([f"{stem}{n}" for n in range(len(window))] for stem in ("place", "offset"))

    along = dict(zip(input[2:], window))
    everywhere = [along.get(d, WindowDimension(1)) for d in range(lhs.shape.rank)]
    patches = windows_over(lhs, scalar(lhs.shape.type, 0), everywhere)
    grouped = input[instruction["batch_group_count"] == 1]
    names = _order_names(input, [("batch", "unit"), ("in", "unit"), *zip(places, offsets)])
    left, left_names = _split_groups(patches, names, 2 * grouped, groups)

    flipped = reversed_along(rhs, [d for d, w in zip(kernel[2:], window) if w.reversed])
    names = _order_names(kernel, [(name,) for name in ("in", "out", *offsets)])
    right, right_names = _split_groups(flipped, names, kernel[1], groups)

    summed = [name for name in left_names if name == "in" or name in offsets]
    product = dot(
        left,
        right,
        lhs_batch_dims=(left_names.index("group"),),
        rhs_batch_dims=(right_names.index("group"),),
        lhs_contracting_dims=tuple(map(left_names.index, summed)),
        rhs_contracting_dims=tuple(map(right_names.index, summed)),
        type=instruction.shape.type,
    )
    got = ["group", *(name for name in left_names if name == "batch" or name in places), "out"]
    wanted = _order_names(output, [("batch",), ("group", "out"), *zip(places)])
    return reshaped(transposed(product, map(got.index, wanted)), instruction.shape.dims)


def _order_names(order: Order, names: Sequence[tuple[str, ...]]) -> list[str]:
    """Puts names, given by role, in the order of an array's dimensions."""
    return [name for part in inverse_permutation(order) for name in names[part]]


def _split_groups(
    x: Instruction, names: list[str], axis: int, groups: int
) -> tuple[Instruction, list[str]]:
    """Splits "group" off the major end of one dimension, and drops those named "unit"."""
    dims = replace_dim(x.shape.dims, axis, groups, x.shape.dims[axis] // groups)
    sizes = dict(zip([*names[:axis], "group", *names[axis:]], dims))
    sizes.pop("unit", None)
    return reshaped(x, sizes.values()), list(sizes)
