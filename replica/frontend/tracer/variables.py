"""What a traced array holds: an instruction that assignments replace, or a view of another's.

Users hold these objects, so their state is private. The front end reaches it by these functions.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, TypeAlias

from compiler.errors import FailedPreconditionError
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import ElementType
from replica.frontend.tracer.scope import current_scope, trace_error
from replica.frontend.tracer.strides import Strides, row_major

_PYTHON_NUMBERS = (bool, int, float, complex)

Read: TypeAlias = Callable[[Any], "TracedBase"]  # a view's contents, from its base
Write: TypeAlias = Callable[[Any, Any], "TracedBase"]  # the base, once the view holds a new value


@dataclass
class ViewLink:
    """How a slice, transpose or reshape shares its elements with the array that it came from."""

    base: TracedBase
    read: Read
    write: Write | None  # None if it is read-only
    key: object = NotImplemented  # the index that made it, if one did

    def __post_init__(self) -> None:
        self.owner = owner_of(self.base)
        self.seen = instruction_of(self.owner)  # what the owner held when the view was last read


class TracedBase:
    """The state of a traced array.

    `strides` are those that NumPy's array would have, by default row-major. They only decide
    whether a reshape is a view. At rank 0 the default stands for a NumPy scalar, which is
    immutable, and `()` for an array.
    """

    __slots__ = (
        "_captures",
        "_instruction",
        "_is_weak",
        "_scope",
        "_strides",
        "_view",
        "_why_undefined",
    )

    def __init__(
        self,
        instruction: Instruction,
        *,
        is_weak: bool = False,
        view: ViewLink | None = None,
        strides: Strides | None = None,
    ) -> None:
        self._scope = current_scope()
        self._scope.record([instruction])
        self._instruction, self._is_weak, self._view = instruction, is_weak, view
        self._strides, self._captures, self._why_undefined = strides, 0, ""

    def __repr__(self) -> str:
        source = self._instruction.source
        return f"Traced({self._instruction.shape}{f' from {source}' if source else ''})"


def instruction_of(x: TracedBase) -> Instruction:
    """What computes the array's present contents."""
    if not x._scope.is_open or x._scope.outermost is not (scope := current_scope()).outermost:
        raise trace_error(
            f"{x!r} is used outside the function that was traced to make it; "
            "return it from that function instead of keeping it in an outer variable",
            FailedPreconditionError,
        )
    if x._why_undefined:
        raise trace_error(x._why_undefined)
    x._captures += x._scope is not scope
    if (view := x._view) and view.seen is not instruction_of(view.owner):
        x._instruction = instruction_of(view.read(view.base))
        view.seen = instruction_of(view.owner)
    return x._instruction


def assign(x: TracedBase, value: TracedBase) -> None:
    """Replaces the contents, and through a view those of its base."""
    current_scope().outermost.assigns = True
    if view := x._view:
        if view.write is None:
            raise trace_error(
                f"{x!r} is a read-only view, as it is in NumPy; change a .copy() of it"
            )
        assign(view.base, view.write(view.base, value))
        view.seen = instruction_of(view.owner)
        x._instruction = instruction_of(view.read(view.base) if _overlaps_itself(x) else value)
    elif is_local(x):
        x._instruction = instruction_of(value)
    else:
        raise trace_error(
            "a loop body, branch or differentiated function cannot change an array from "
            "outside it; pass the array in and return the new one, or change a .copy()"
        )


def _overlaps_itself(x: TracedBase) -> bool:
    """Whether two of a view's elements may be the same one of its base, as in sliding windows."""
    reach = 0
    for stride, length in sorted(zip(map(abs, strides_of(x)), x._instruction.shape.dims)):
        if length > 1 and stride <= reach:
            return True
        reach += stride * (length - 1)
    return False


def make_undefined(x: TracedBase, why: str) -> None:
    """Refuses every later use of the array's memory, for this reason."""
    owner_of(x)._why_undefined = why


def holds(x: TracedBase, contents: Instruction) -> bool:
    """Whether an array that owns its memory has not been changed since it had these contents."""
    return x._instruction is contents and not x._why_undefined


def element_type_of(x: TracedBase) -> ElementType:
    return x._instruction.shape.type


def sharing_of(x: object) -> ViewLink | None:
    return x._view if isinstance(x, TracedBase) else None


def owner_of(x: TracedBase) -> TracedBase:
    """The array that owns the memory, as `ndarray.base` does."""
    return x._view.owner if x._view else x


def is_local(x: TracedBase) -> bool:
    """Whether the function now being traced made it, rather than one around that."""
    return x._scope is current_scope()


def captures_of(x: TracedBase) -> int:
    """How often its memory has been read by functions traced within the one that made it."""
    return owner_of(x)._captures


def strides_of(x: TracedBase) -> Strides:
    return row_major(x._instruction.shape.dims) if x._strides is None else x._strides


def is_scalar(x: TracedBase) -> bool:
    """Whether it stands for a number rather than an array, so that `+=` makes a new one."""
    return x._strides is None and not x._instruction.shape.dims


def is_weak(x: object) -> bool:
    """Whether it is or stands for a Python number, which takes the precision of what it meets."""
    # Not `isinstance`, as `np.float64` derives from `float`.
    return x._is_weak if isinstance(x, TracedBase) else type(x) in _PYTHON_NUMBERS
