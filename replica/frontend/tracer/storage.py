"""What a traced array holds: an instruction that assignments replace, or a view of another's.

Users hold traced arrays, which must show only NumPy's attributes. So the state is private, and the
front end reaches it through the functions here.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, NamedTuple, TypeAlias

import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import Array, ElementType
from replica.frontend.tracer.scope import current_scope, trace_error
from replica.frontend.tracer.strides import Strides, host_strides, row_major
from replica.frontend.tracer.wrapped_arrays import WrappedArray

# An array that may be traced. To a type checker, a traced array is an `np.ndarray`.
Tensor: TypeAlias = Array
if TYPE_CHECKING:
    _CheckedAs = np.ndarray[Any, Any]
else:
    _CheckedAs = object

Read: TypeAlias = Callable[[Tensor], Tensor]  # a view's contents, from its base
Write: TypeAlias = Callable[[Tensor, Tensor], Tensor]  # the base, once the view holds a new value
Conditions: TypeAlias = tuple[Callable[[], Tensor | bool], ...]  # each traces one, when needed

_PYTHON_NUMBERS = (bool, int, float, complex)
_MAX_CONDITIONS = 16  # between two arrays, as each branch in a chain could double their number


@dataclass
class ViewLink:
    """How a slice, transpose or reshape shares its elements with the array that it came from."""

    base: Tensor
    read: Read
    write: Write | None  # None if the view is read-only
    key: object = NotImplemented  # the index that made it, if one did

    def __post_init__(self) -> None:
        self.owner = owner_of(self.base)
        self.seen = instruction_of(self.owner)  # what the owner held when the view was last read


class Alias(NamedTuple):
    """Another array that may share this one's memory, depending on what the program does."""

    other: Callable[[], Tensor | None]  # a weak reference to its owner, traced or NumPy's
    conditions: Conditions | None  # if all hold, they are one array; None if unknown
    origin: str  # what made the two, for errors


class TracedBase(_CheckedAs):
    """The state of a traced array.

    `strides` are those that NumPy's array would have, by default row-major. They only decide
    whether a reshape is a view. At rank 0 the default stands for a NumPy scalar, which is
    immutable, and `()` for an array. `is_weak` marks a Python number.
    """

    __slots__ = (
        *("_scope", "_instruction", "_is_weak", "_view", "_strides", "_wrapped", "__weakref__"),
        *("_aliases", "_captures", "_is_layout_known", "_why_undefined"),  # kept on the owner
    )

    def __init__(
        self,
        instruction: Instruction,
        *,
        is_weak: bool = False,
        view: ViewLink | None = None,
        strides: Strides | None = None,
        wrapped: WrappedArray | None = None,
    ) -> None:
        self._scope = current_scope()
        self._scope.record([instruction])
        self._instruction, self._is_weak, self._view = instruction, is_weak, view
        self._strides, self._wrapped, self._is_layout_known = strides, wrapped, True
        self._captures, self._why_undefined = 0, ""
        self._aliases: dict[int, list[Alias]] = {}  # by the id of the other array

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis."""
        return self._instruction.shape.dims

    @shape.setter
    def shape(self, shape: Any) -> None:
        raise trace_error(f"a traced array keeps its shape; write x = x.reshape({shape})")

    @property
    def dtype(self) -> np.dtype[Any]:
        """The type of the elements."""
        return self._instruction.shape.dtype

    def __repr__(self) -> str:
        source = self._instruction.source
        return f"Traced({self._instruction.shape}{f' from {source}' if source else ''})"


def _state(x: Tensor) -> TracedBase:
    return x  # type: ignore[return-value]


def instruction_of(array: Tensor) -> Instruction:
    """The instruction that computes a traced array's present contents."""
    x = _state(array)
    if not x._scope.is_open or x._scope.outermost is not (scope := current_scope()).outermost:
        raise trace_error(
            f"{x!r} is used outside the function that was traced to make it; "
            "return it from that function instead of keeping it in an outer variable",
            FailedPreconditionError,
        )
    if x._why_undefined:
        raise trace_error(x._why_undefined)
    x._captures += x._scope is not scope
    if x._wrapped and (contents := x._wrapped.new_contents(scope.call)):
        x._scope.record([contents])
        x._instruction = contents
    if (view := x._view) and view.seen is not instruction_of(view.owner):
        overwrite(x, view.read(view.base))
    return x._instruction


def overwrite(array: Tensor, value: Tensor) -> None:
    """Replaces this array's own contents. `views.assign` also updates those that share them."""
    x, contents = _state(array), instruction_of(value)
    if x._view:
        x._view.seen = instruction_of(x._view.owner)
    elif x._wrapped:
        x._wrapped.new_contents(current_scope().call)  # earlier writes to it are no conflict
        x._wrapped.note_assignment()
    x._instruction = contents


def invalidate(array: Tensor, why: str) -> None:
    """Refuses every later use of the array's memory, for this reason."""
    x = _state(owner_of(array))
    x._why_undefined = why
    if x._wrapped:
        x._wrapped.note_assignment()


def is_defined(x: Tensor) -> bool:
    """Whether the array may be read: its function is being traced, and its contents are known."""
    return _state(x)._scope.is_open and not _state(owner_of(x))._why_undefined


def is_local(x: Tensor) -> bool:
    """Whether the function now being traced made the array, rather than one around it."""
    return _state(x)._scope is current_scope()


def element_type_of(x: Tensor) -> ElementType:
    return _state(x)._instruction.shape.type


def view_link_of(x: object) -> ViewLink | None:
    return x._view if isinstance(x, TracedBase) else None


def owner_of(x: Tensor) -> Tensor:
    """The array that owns the memory, as `ndarray.base` does."""
    view = _state(x)._view
    return view.owner if view else x


def aliases_of(x: Tensor) -> list[tuple[Tensor, Alias]]:
    """The live arrays that may share this one's memory, besides its owner and the owner's views."""
    table = _state(owner_of(x))._aliases
    for key in [key for key, (alias, *_) in table.items() if alias.other() is None]:
        del table[key]
    aliases = (alias for group in table.values() for alias in group)
    return [(other, alias) for alias in aliases if (other := alias.other()) is not None]


def add_alias(x: Tensor, new: Alias) -> None:
    """Adds one way in which two arrays may be the same. Too many become one that is unknown."""
    table, other = _state(owner_of(x))._aliases, new.other()
    ways = [*(alias for alias in table.get(id(other), ()) if alias.other() is other), new]
    sizes = [_MAX_CONDITIONS + 1 if x.conditions is None else len(x.conditions) or 1 for x in ways]
    table[id(other)] = ways if sum(sizes) <= _MAX_CONDITIONS else [new._replace(conditions=None)]


def possible_owners(x: Tensor) -> list[Tensor]:
    """The array's owner, and then the traced owners that may be the same memory."""
    others = {id(other): other for other, _ in aliases_of(x) if isinstance(other, TracedBase)}
    return [owner_of(x), *others.values()]


def captures_of(x: Tensor) -> int:
    """How often the array's memory has been read by functions traced within its own."""
    return sum(_state(owner)._captures for owner in possible_owners(x))


def strides_of(x: Tensor) -> Strides:
    """The strides of a traced or NumPy array. They are a guess unless `is_layout_known`."""
    if not isinstance(x, TracedBase):
        return host_strides(x)
    return row_major(x.shape) if x._strides is None else x._strides


def has_own_strides(x: Tensor) -> bool:
    return _state(x)._strides is not None


def is_layout_known(x: Tensor) -> bool:
    return not isinstance(x, TracedBase) or _state(owner_of(x))._is_layout_known


def is_row_major(x: Tensor) -> bool:
    """Whether NumPy's array would be C-contiguous, for certain."""
    if not isinstance(x, TracedBase):
        return x.flags.c_contiguous
    return is_layout_known(x) and (x._strides is None or x._strides == row_major(x.shape))


def forget_layout(x: Tensor) -> None:
    """Notes that NumPy might lay out this new array in another order."""
    _state(x)._is_layout_known = False


def is_scalar(x: Tensor) -> bool:
    """Whether it stands for a number rather than an array, so that `+=` makes a new one."""
    return _state(x)._strides is None and not x.shape


def is_mutable_array(x: object) -> bool:
    """Whether it is a NumPy array, or a traced value that stands for one."""
    return not is_scalar(x) if isinstance(x, TracedBase) else isinstance(x, np.ndarray)


def is_weak(x: object) -> bool:
    """Whether it is or stands for a Python number, which takes the precision of what it meets."""
    # Not `isinstance`, as `np.float64` derives from `float`.
    return x._is_weak if isinstance(x, TracedBase) else type(x) in _PYTHON_NUMBERS
