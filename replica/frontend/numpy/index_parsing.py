"""Parses a NumPy index into its effect on each axis."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeAlias

import numpy as np

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Instruction, post_order
from compiler.numpy_errors import OutOfRangeError
from compiler.ops.elementwise import add, convert, multiply, subtract
from compiler.ops.structure import parameter, uniform_value
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require, require_within
from replica.frontend.tracer.operands import as_traced, contains_traced
from replica.frontend.tracer.storage import Tensor, instruction_of, is_scalar


@dataclass
class Selection:
    """A parsed index, as two steps: a slice by constant `ranges`, then a gather at `starts`.

    Both steps keep every axis. Integers and `None` only change the shape of the result.
    """

    ranges: list[range]  # for each axis
    starts: dict[int, Tensor]  # by axis: index arrays, traced integers and traced slice starts
    lengths: dict[int, int]  # by axis, for the slices among `starts`
    shape: tuple[int, ...] = ()  # of the result
    advanced_shape: tuple[int, ...] = ()  # to which the index arrays broadcast
    position: int = 0  # how many sliced axes come before those dimensions in the result
    dropped: tuple[int, ...] = ()  # the axes that have a constant integer
    is_basic: bool = True  # whether NumPy would give a view


def parse_index(key: Any, shape: tuple[int, ...], *, checked: bool = True) -> Selection:
    """Parses a key. If `checked`, a traced index or slice that is out of bounds fails the run."""
    items = _expand_items(key, shape)
    selection = Selection([], {}, {}, is_basic=not any(map(_is_array, as_tuple(key))))
    sizes: list[int] = []  # of the result's dimensions, without the advanced ones
    places: list[tuple[int, int, int]] = []  # of each index: in the key, result and slices
    for place, item in enumerate(items):
        axis = len(selection.ranges)
        if item is None:
            sizes.append(1)
        elif isinstance(item, slice):
            sizes.append(_add_slice(selection, item, shape[axis], checked))
        elif item is not ...:
            sliced = axis - len(places)
            places.append((place, len(sizes), sliced))
            _add_index(selection, item, shape[axis], checked)
    shapes = [np.shape(x) for axis, x in selection.starts.items() if axis not in selection.lengths]
    try:
        selection.advanced_shape = np.broadcast_shapes(*shapes)
    except ValueError:
        listed = " and ".join(map(str, shapes))
        raise InvalidArgumentError(f"index arrays of shapes {listed} do not broadcast") from None
    # NumPy puts the advanced dimensions in place of adjacent indices, and otherwise first.
    adjacent = places and places[-1][0] - places[0][0] == len(places) - 1
    _, at, selection.position = places[0] if adjacent else (0, 0, 0)
    selection.shape = (*sizes[:at], *selection.advanced_shape, *sizes[at:])
    return selection


class MaskedIndex(NamedTuple):
    """An index with one traced mask, as `x[others]` and then the mask on some of its axes."""

    mask: Tensor
    others: tuple[Any, ...] | None = None  # with `:` for each axis of the mask; None if it is alone
    axis: int = 0  # the mask's first, in `x[others]`
    position: int = 0  # of the mask's dimension in the result


def parse_masked_index(key: Any, rank: int) -> MaskedIndex | None:
    """Parses a key that has one traced mask, and no other array. Any other gives None."""
    if _is_traced_mask(key):
        return MaskedIndex(key)
    if not isinstance(key, tuple) or sum(map(_is_traced_mask, key)) != 1:
        return None
    place = [*map(_is_traced_mask, key)].index(True)
    before, mask, after = key[:place], key[place], key[place + 1 :]
    if not mask.ndim or any(_is_advanced(_parse_item(item)) for item in before + after):
        return None
    skipped = rank - mask.ndim - sum(x is not None and x is not ... for x in before + after)
    axis = sum(skipped if x is ... else x is None or isinstance(x, slice) for x in before)
    indices = [n for n, x in enumerate(key) if not (x is None or x is ... or isinstance(x, slice))]
    adjacent = indices[-1] - indices[0] == len(indices) - 1
    others = (*before, *[slice(None)] * mask.ndim, *after)
    return MaskedIndex(mask, others, axis, axis if adjacent else 0)


def _is_traced_mask(item: Any) -> bool:
    return isinstance(item, Traced) and item.dtype == bool


def _is_array(item: Any) -> bool:
    """Whether the item makes NumPy copy, as even an array of rank 0 does."""
    if isinstance(item, Traced):
        return not is_scalar(item)
    return not (item is None or item is ... or isinstance(item, slice | int | np.integer))


def _is_advanced(item: Any) -> bool:
    return isinstance(item, np.ndarray | Traced) and item.ndim > 0


def as_tuple(key: Any) -> tuple[Any, ...]:
    return key if isinstance(key, tuple) else (key,)


def _expand_items(key: Any, shape: tuple[int, ...]) -> list[Any]:
    """Expands `...` and masks to one item for each axis. None and an empty `...` remain."""
    items = [_parse_item(item) for item in as_tuple(key)]
    if sum(item is ... for item in items) > 1:
        raise InvalidArgumentError("an index can have only one `...`")
    used = sum(x.ndim if _is_mask(x) else x is not None and x is not ... for x in items)
    if used > len(shape):
        raise InvalidArgumentError(f"{used} indices are too many for the shape {shape}")
    result: list[Any] = []
    for item in items if any(item is ... for item in items) else [*items, ...]:
        axis = sum(x is not None and x is not ... for x in result)
        if item is ...:
            result += [..., *[slice(None)] * (len(shape) - used)]
        elif not _is_mask(item):
            result.append(item)
        elif item.shape == shape[axis : axis + item.ndim]:
            result += np.nonzero(item)
        else:
            raise InvalidArgumentError(
                f"a mask of shape {item.shape} does not fit {shape} at {axis}"
            )
    return result


def _is_mask(item: Any) -> bool:
    return isinstance(item, np.ndarray) and item.dtype == bool


def _parse_item(item: Any) -> Any:
    if item is None or item is ... or isinstance(item, slice):
        return item
    array = as_traced(item) if contains_traced(item) else np.asarray(item)
    if _is_traced_mask(array):
        raise InvalidArgumentError(
            "with a traced mask, the shape of the result depends on the values; write "
            "np.where(mask, x, 0), or np.sum(x, where=mask). It must be the index's only array"
        )
    if isinstance(item, list | tuple) and not array.size:
        return array.astype(int)
    if array.dtype.kind not in ("biu" if array.ndim else "iu"):
        raise InvalidArgumentError(
            f"an index must be an integer, a slice, None, `...` or an array of integers or bools, "
            f"got {item!r}"
        )
    return array


def _add_index(selection: Selection, index: Tensor, length: int, checked: bool) -> None:
    axis = len(selection.ranges)
    if checked or not length or not isinstance(index, Traced):
        check_index(index, axis, length)
    if not isinstance(index, Traced) and not index.ndim:
        selection.ranges.append(range(int(index) % length, int(index) % length + 1))
        selection.dropped += (axis,)
        return
    selection.starts[axis] = wrap_negative(index, length)
    selection.ranges.append(range(length))


def check_index(index: Tensor, axis: int, length: int) -> None:
    """Refuses an index outside an axis: a constant now, and a traced one when the program runs."""
    problem = f"index {{}} is outside axis {axis} of length {length}"
    if not isinstance(index, Traced):
        if (outside := index[(index < -length) | (index >= length)]).size:
            raise OutOfRangeError(problem.format(outside[0]))
    elif not length and index.size:
        raise OutOfRangeError(f"axis {axis} is empty, so no index is in bounds")
    else:
        advice = "x.at[index].get() reads the nearest element, and .set() skips it"
        require_within(index, -length, length, f"{problem}; {advice}")


def wrap_negative(index: Tensor, length: int) -> Tensor:
    """Converts negative indices, which count from the end, to those from the start."""
    if index.dtype.kind == "u" and index.itemsize >= 4:
        return np.minimum(index.astype(np.uint64), length).astype(np.int64)
    index = index.astype(np.int32 if index.itemsize <= 4 and length < 2**31 else np.int64)
    return np.where(index < 0, index + length, index)


def _add_slice(selection: Selection, item: slice, length: int, checked: bool) -> int:
    axis = len(selection.ranges)
    if not contains_traced([item.start, item.stop]):
        selection.ranges.append(range(length)[item])
        return len(selection.ranges[-1])
    size = _constant_difference(item.start, item.stop) if item.step in (None, 1) else None
    if size is None or not 0 <= size <= length:
        raise InvalidArgumentError(
            f"a slice with traced bounds needs a constant length of at most {length} and no step, "
            "as in x[i : i + 3]; for a varying length, mask with np.where(np.arange(n) < i, x, 0)"
        )
    start = wrap_negative(item.start, length)
    selection.starts[axis] = inside = np.clip(start, 0, length - size)
    if checked and size:
        stop = np.where(item.stop > length, -1, wrap_negative(item.stop, length))
        problem = (
            f"the slice {{}}:{{}} is not {size} long on axis {axis} of length {length}; "
            "pad the array, or write x.at[start:stop] to move the slice inside"
        )
        is_whole = (start == inside) & (stop == start + size)
        require(is_whole, OutOfRangeError, problem, item.start, item.stop)
    selection.lengths[axis] = size
    selection.ranges.append(range(length))
    return size


def _constant_difference(start: Tensor, stop: Tensor) -> int | None:
    """Returns `stop - start` if that is a constant, whatever the traced values are."""
    if not all(
        isinstance(x, Traced) and not x.ndim and x.dtype.kind in "iu" for x in (start, stop)
    ):
        return None
    forms = _LinearForms()
    difference = _add_multiple(forms.of(instruction_of(stop)), forms.of(instruction_of(start)), -1)
    constant = difference.pop(_ONE, 0)
    return None if any(difference.values()) else constant


_LinearForm: TypeAlias = dict[int, int]  # the factor of each unknown, by its number
_ONE = -1


class _LinearForms:
    """Rewrites integer expressions as linear in unknowns, one for each distinct computation."""

    def __init__(self) -> None:
        self._forms: dict[Instruction, _LinearForm] = {}
        self._unknowns: dict[Hashable, int] = {}

    def of(self, root: Instruction) -> _LinearForm:
        for x in post_order([root], self._forms):
            self._forms[x] = self._read(x, [self._forms[operand] for operand in x.operands])
        return self._forms[root]

    def _read(self, x: Instruction, operands: list[_LinearForm]) -> _LinearForm:
        if x.shape.type.is_integer and not x.shape.dims:
            if (number := uniform_value(x)) is not None:
                return {_ONE: number}
            if x.op is add or x.op is subtract:
                return _add_multiple(operands[0], operands[1], 1 if x.op is add else -1)
            if x.op is convert and x.operands[0].shape.type.is_integer:
                return operands[0]
            if x.op is multiply:
                for factor, other in (operands, operands[::-1]):
                    if factor.keys() == {_ONE}:
                        return _add_multiple({}, other, factor[_ONE])
        recipe = x.op, *x.attributes.items(), *(frozenset(o.items()) for o in operands)
        is_unique = x.has_effect or x.op is parameter
        return {self._unknowns.setdefault(x if is_unique else recipe, len(self._unknowns)): 1}


def _add_multiple(a: _LinearForm, b: _LinearForm, factor: int) -> _LinearForm:
    return {unknown: a.get(unknown, 0) + factor * b.get(unknown, 0) for unknown in a | b}
