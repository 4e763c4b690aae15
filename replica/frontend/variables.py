"""What a traced array holds: an instruction that assignments replace, or a view of another's."""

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
        self.owner: Variable = self.base.sharing.owner if self.base.sharing else self.base
        self.seen = self.owner.instruction  # what the owner held when the view was last read


class Variable:
    """The state of a traced array.

    One that `is_weak` stands for a Python number, and takes on the precision of the arrays that it
    meets.
    """

    __slots__ = ("_instruction", "_scope", "is_weak", "sharing")

    def __init__(self, instruction: Instruction, *, is_weak: bool = False) -> None:
        self._scope = current_scope()
        self._scope.record([instruction])
        self._instruction = instruction
        self.is_weak = is_weak
        self.sharing: View | None = None

    @property
    def instruction(self) -> Instruction:
        """What computes the array's present contents."""
        if not self._scope.is_open or self._scope.outermost is not current_scope().outermost:
            raise refusal(
                f"{self!r} is used outside the function that was traced to make it; "
                "return it from that function instead of keeping it in an outer variable",
                FailedPreconditionError,
            )
        if self.sharing and self.sharing.seen is not self.sharing.owner.instruction:
            self._instruction = self.sharing.read(self.sharing.base).instruction
            self.sharing.seen = self.sharing.owner.instruction
        return self._instruction

    def assign(self, value: Variable) -> None:
        """Replaces the contents, and through a view those of its base."""
        if self.sharing:
            base = self.sharing.base
            base.assign(self.sharing.write(base, value))
            self.sharing.seen = self.sharing.owner.instruction
        elif self._scope is not current_scope():
            raise refusal(
                "a loop body, branch or differentiated function cannot change an array from "
                "outside it; pass the array in and return the new one, or change a .copy()"
            )
        self._instruction = value.instruction

    @property
    def element_type(self) -> ElementType:
        return self._instruction.shape.type

    def __repr__(self) -> str:
        source = self._instruction.source
        return f"Traced({self._instruction.shape}{f' from {source}' if source else ''})"


def is_weak(x: Any) -> bool:
    """Whether it is a Python number or stands for one. `np.float64` derives from `float`."""
    return x.is_weak if isinstance(x, Variable) else type(x) in _PYTHON_NUMBERS
