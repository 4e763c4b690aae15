"""What a traced array holds: an instruction that assignments replace, or a view of another's.

Users hold these objects, so their state is private. The front end reaches it by these functions.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from compiler.errors import FailedPreconditionError
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import ElementType
from replica.frontend.scope import current_scope, refusal

_PYTHON_NUMBERS = (int, float, complex)


@dataclass
class View:
    """How a slice, transpose or reshape shares its elements with the array that it came from."""

    base: Variable
    read: Callable[[Any], Variable]  # from the base
    write: Callable[[Any, Any], Variable]  # the base, once the view holds a new value
    is_contiguous: bool
    key: object = NotImplemented  # the index that made it, if one did

    def __post_init__(self) -> None:
        self.owner: Variable = self.base._view.owner if self.base._view else self.base
        self.seen = instruction_of(self.owner)  # what the owner held when the view was last read


class Variable:
    """The state of a traced array."""

    __slots__ = ("_instruction", "_is_weak", "_scope", "_view")

    def __init__(
        self, instruction: Instruction, *, is_weak: bool = False, view: View | None = None
    ) -> None:
        self._scope = current_scope()
        self._scope.record([instruction])
        self._instruction, self._is_weak, self._view = instruction, is_weak, view

    def __repr__(self) -> str:
        source = self._instruction.source
        return f"Traced({self._instruction.shape}{f' from {source}' if source else ''})"


def instruction_of(x: Variable) -> Instruction:
    """What computes the array's present contents."""
    if not x._scope.is_open or x._scope.outermost is not current_scope().outermost:
        raise refusal(
            f"{x!r} is used outside the function that was traced to make it; "
            "return it from that function instead of keeping it in an outer variable",
            FailedPreconditionError,
        )
    if (view := x._view) and view.seen is not instruction_of(view.owner):
        x._instruction = instruction_of(view.read(view.base))
        view.seen = instruction_of(view.owner)
    return x._instruction


def assign(x: Variable, value: Variable) -> None:
    """Replaces the contents, and through a view those of its base."""
    if view := x._view:
        assign(view.base, view.write(view.base, value))
        view.seen = instruction_of(view.owner)
    elif x._scope is not current_scope():
        raise refusal(
            "a loop body, branch or differentiated function cannot change an array from "
            "outside it; pass the array in and return the new one, or change a .copy()"
        )
    x._instruction = instruction_of(value)


def element_type_of(x: Variable) -> ElementType:
    return x._instruction.shape.type


def sharing_of(x: object) -> View | None:
    return x._view if isinstance(x, Variable) else None


def is_weak(x: object) -> bool:
    """Whether it is or stands for a Python number, which takes the precision of what it meets."""
    # Not `isinstance`, as `np.float64` derives from `float`.
    return x._is_weak if isinstance(x, Variable) else type(x) in _PYTHON_NUMBERS
