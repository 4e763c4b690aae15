"""Reads and updates a small box of a large slice or transpose in the array behind it.

In a loop, `t.at[i].set(t[i].at[j].set(v))` would otherwise copy a row out and in on every trip.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.hlo.instruction import Instruction
from compiler.hlo.rewrite import rebuild
from compiler.hlo.types import S64
from compiler.lir.tuning import Tuning
from compiler.ops.dynamic_slice import clamped_start, dynamic_slice, dynamic_update_slice
from compiler.ops.movement import slice_
from compiler.ops.structure import get_tuple_element, reshaped, scalar, transpose, transposed
from compiler.ops.traits import Indexed, Pointwise
from compiler.passes.sparsity.values import (
    UpdateChain,
    are_sparse,
    is_update,
    read_at,
    without_reshape,
)

_MAX_READ_DEPTH = 12


@dataclass(frozen=True)
class _View:
    """A slice or transpose, perhaps with axes of length 1 added or dropped."""

    base: Instruction
    dims: Sequence[int]
    corner: Sequence[Instruction]  # in the base
    axes: dict[int, int]  # by the base's axis, the view's, for those longer than 1

    @staticmethod
    def of(x: Instruction, dims: Sequence[int]) -> _View | None:
        """Describes `x` as reshaped to `dims`, if it is a view."""
        own, wanted = ([d for d, n in enumerate(each) if n != 1] for each in (x.shape.dims, dims))
        if [x.shape.dims[d] for d in own] != [dims[d] for d in wanted]:
            return None
        if x.op is transpose:
            own, corner = [x["dimensions"][d] for d in own], [scalar(S64, 0)] * x.shape.rank
        elif x.op is slice_ and all(r.stride == 1 for r in x["slice"]):
            corner = [scalar(S64, r.start) for r in x["slice"]]
        elif x.op is dynamic_slice:
            corner = _corner(x.operands[0].shape.dims, x.shape.dims, x.operands[1:])
        else:
            return None
        return _View(x.operands[0], dims, corner, dict(zip(own, wanted)))

    def read(self, sizes: Sequence[int], starts: Sequence[Instruction]) -> Instruction:
        box = dynamic_slice(
            self.base, *self._starts(sizes, starts), dynamic_slice_sizes=self._sizes(sizes)
        )
        ones = [d for d in range(box.shape.rank) if d not in self.axes]
        return reshaped(transposed(box, [*ones, *self.axes]), sizes)

    def write(
        self, base: Instruction, values: Instruction, starts: Sequence[Instruction]
    ) -> Instruction:
        sizes = values.shape.dims
        ones = [d for d in range(len(sizes)) if d not in self.axes.values()]
        box = transposed(values, [*ones, *(self.axes[d] for d in sorted(self.axes))])
        box = reshaped(box, self._sizes(sizes))
        return dynamic_update_slice(base, box, *self._starts(sizes, starts))

    def _sizes(self, sizes: Sequence[int]) -> tuple[int, ...]:
        return tuple(sizes[self.axes[d]] if d in self.axes else 1 for d in range(len(self.corner)))

    def _starts(self, sizes: Sequence[int], starts: Sequence[Instruction]) -> list[Instruction]:
        inner = _corner(self.dims, sizes, starts)
        return [x + inner[self.axes[d]] if d in self.axes else x for d, x in enumerate(self.corner)]


def _corner(
    dims: Sequence[int], sizes: Sequence[int], starts: Sequence[Instruction]
) -> list[Instruction]:
    return [clamped_start(x, n - size, S64) for x, n, size in zip(starts, dims, sizes)]


def read_through_view(x: Instruction, tuning: Tuning) -> Instruction | None:
    """Turns `t[i][j]` into `t[i, j]`, so that no row is set aside while a loop updates `t`."""
    if x.op is not dynamic_slice or not x.shape.size:
        return None
    source, *starts = x.operands
    is_small_part = x.shape.size * tuning.min_sparse_ratio <= source.shape.size
    if not is_small_part or source.shape.nbytes < tuning.min_sparse_bytes:
        return None
    view = _View.of(without_reshape(source), source.shape.dims)
    if view is None or not (view.base.op is get_tuple_element or is_update(view.base)):
        return None
    return view.read(x.shape.dims, starts)


def update_through_view(x: Instruction, tuning: Tuning) -> Instruction | None:
    """Turns the sparse updates of a view that is then written back into updates of its base."""
    if x.op not in (transpose, dynamic_update_slice) or x.shape.nbytes < tuning.min_sparse_bytes:
        return None
    chain = UpdateChain.of(x.operands[x.op is not transpose], tuning.max_sparse_updates)
    boxes = [y for y in chain.updates if y.op is dynamic_update_slice and y.operands[1].shape.size]
    if not boxes or boxes != chain.updates or not are_sparse(boxes, tuning):
        return None
    views = [view for y in boxes if (view := _View.of(chain.base, y.shape.dims))]
    if len(views) < len(boxes) or not _writes_back(x, chain.base):
        return None
    whole, moved = views[0].base, dict[Instruction, Instruction]()

    def move(y: Instruction, depth: int = 0) -> Instruction:
        """The same value, reading the updated base in place of the updated view."""
        if y not in moved and isinstance(y.op, Pointwise | Indexed) and depth < _MAX_READ_DEPTH:
            moved[y] = rebuild(y, [move(operand, depth + 1) for operand in y.operands])
        return moved.get(y, y)

    for view, update in zip(views, boxes):
        whole = view.write(whole, move(update.operands[1]), update.operands[2:])
        moved[update] = reshaped(chain.base.clone([whole, *chain.base.operands[1:]]), view.dims)
    return whole


def _writes_back(x: Instruction, view: Instruction) -> bool:
    """Whether `x` would be the view's base, were it given the view unchanged."""
    if x.op is transpose:
        if view.op is not transpose or view.shape != x.operands[0].shape:
            return False
        return [view["dimensions"][d] for d in x["dimensions"]] == sorted(x["dimensions"])
    read = read_at(x, x.operands[0])
    read = dynamic_slice.simplify(read) or read
    return (read.op, read.operands, read.attributes) == (view.op, view.operands, view.attributes)
