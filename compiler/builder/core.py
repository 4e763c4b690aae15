"""A builder's state: its parameters, its instructions in order, and their source lines."""

from __future__ import annotations

import contextlib
import functools
import inspect
import sys
from collections.abc import Callable, Iterator
from typing import Any, TypeVar, cast

from compiler.builder.arguments import TypeLike, as_type, checker
from compiler.errors import FailedPreconditionError, InvalidArgumentError, ReplicaError
from compiler.hlo.instruction import Computation, Instruction, Source, check_limits
from compiler.hlo.shape import Shape
from compiler.hlo.values import HostValue, as_host_value
from compiler.ops import structure

Method = TypeVar("Method", bound=Callable[..., Any])


def operation(method: Method) -> Method:
    """Decorates a builder method: checks its arguments, and records and labels its result."""
    signature = inspect.signature(method)
    checks = {
        name: checker(method.__name__, name, declared.annotation)
        for name, declared in list(signature.parameters.items())[1:]
    }

    @functools.wraps(method)
    def recording(self: BuilderCore, /, *arguments: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1)
        source = self._source or Source(caller.f_code.co_filename, caller.f_lineno)
        call = signature.bind(self, *arguments, **keywords)
        try:
            for name, value in list(call.arguments.items())[1:]:
                is_variadic = signature.parameters[name].kind is inspect.Parameter.VAR_POSITIONAL
                check = checks[name]
                call.arguments[name] = tuple(map(check, value)) if is_variadic else check(value)
            with labelled(self, source):
                result = method(*call.args, **call.kwargs)
                if result is not None:
                    self._last = self._record(result)
        except ReplicaError as error:
            if str(error).endswith(f" ({source})"):  # it comes from a method that this one called
                raise
            raise type(error)(f"{error} ({source})") from None
        return result

    return cast(Method, recording)


class BuilderCore:
    """The state and the methods that every family of builder methods needs."""

    def __init__(self, name: str = "computation") -> None:
        self.name: str = checker("Builder", "name", "str")(name)
        self._instructions: dict[Instruction, None] = {}
        self._parameters: dict[int, Instruction] = {}
        self._last: Instruction | None = None
        self._token: Instruction | None = None
        self._source: Source | None = None

    def __repr__(self) -> str:
        return f"<Builder {self.name}: {len(self._instructions)} instruction(s)>"

    def labelled(self, file: str, line: int) -> contextlib.AbstractContextManager[None]:
        """Returns a context in which new operations are attributed to `line` of `file`."""
        return labelled(self, Source(file, line))

    def _record(self, result: Instruction) -> Instruction:
        """Adds an instruction and its new operands. If one is another builder's, adds nothing.

        Operators such as `x + 1` make instructions without a builder, which are added here too.
        """
        new: dict[Instruction, None] = {}
        pending = [result]
        while pending:
            instruction = pending.pop()
            if instruction in self._instructions or instruction in new:
                continue
            if instruction.name:
                raise InvalidArgumentError(
                    f"{instruction.label} was not made by the builder {self.name}; pass values "
                    "between computations as parameters"
                )
            missing = [
                x for x in instruction.operands if x not in self._instructions and x not in new
            ]
            if missing:
                pending += [instruction, *reversed(missing)]
            else:
                new[instruction] = None
        for instruction in new:
            instruction.name = f"{instruction.op.name}.{len(self._instructions)}"
            instruction.source = self._source
            self._instructions[instruction] = None
        return result

    @operation
    def parameter(self, number: int, shape: Shape, name: str = "") -> Instruction:
        """Declares parameter `number`, of this shape. Any order will do, but leave no gaps."""
        if number in self._parameters:
            raise InvalidArgumentError(
                f"parameter {number} of {self.name} is already declared, "
                f"as {self._parameters[number].label}"
            )
        declared = self._record(structure.parameter(number=number, shape=shape))
        declared.name = name or declared.name
        self._parameters[number] = declared
        return declared

    @operation
    def constant(self, value: object, type: TypeLike | None = None) -> Instruction:
        """Embeds an array, or nested tuples of arrays. `type` overrides its NumPy type."""

        def build(given: Any, checked: HostValue) -> Instruction:
            if isinstance(checked, tuple):
                return structure.tuple_(*map(build, given, checked))
            assert checked is not None
            return structure.literal(checked if type is None else as_type(given, checked, type))

        return build(value, as_host_value(value))

    def build(self, root: Instruction | None = None) -> Computation:
        """Returns the computation so far, whose result is `root`, or else the last value added.

        The builder stays usable.
        """
        root = checker("build", "root", "Instruction | None")(root) or self._last
        if root is None:
            raise FailedPreconditionError(f"{self.name} is empty: add an operation, then build")
        numbers = sorted(self._parameters)
        if gaps := [expected for expected, number in enumerate(numbers) if number != expected]:
            raise FailedPreconditionError(
                f"{self.name} declares the parameters {numbers}, but not {gaps[0]}; "
                "they must be numbered from 0 without gaps"
            )
        parameters = [self._parameters[number] for number in numbers]
        computation = Computation(self.name, parameters, self._record(root), self._instructions)
        check_limits(computation)
        return computation


@contextlib.contextmanager
def labelled(builder: BuilderCore, source: Source) -> Iterator[None]:
    """Attributes the instructions that are added in the block to `source`."""
    outer, builder._source = builder._source, source
    try:
        yield
    finally:
        builder._source = outer
