"""Turns StableHLO or XLA's HLO into a computation, with parameters for its large constants."""

from __future__ import annotations

import re
from collections.abc import Sequence
from typing import NamedTuple

from compiler.hlo.fingerprint import fingerprint
from compiler.hlo.instruction import Computation, Instruction, all_instructions
from compiler.hlo.rewrite import rebuild, replace_instructions
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED
from compiler.ops.control import call, conditional, while_
from compiler.ops.custom_calls.record import EXTERNAL_CONSTANT, custom_call
from compiler.ops.structure import (
    after_all,
    full,
    members,
    parameter,
    tuple_,
    unpack_results,
)
from compiler.spmd.partition import python_calls
from replica.jax.compilation import xla
from replica.jax.compilation.callback_order import sort_callbacks
from replica.jax.compilation.constants import NotLiftableError
from replica.jax.compilation.translation import translate

_TOKEN = Shape(PRED, (0,))  # what stands for one outside the computation
_DONOR = re.compile(r"\((\d+), \{")  # in `{ {0}: (2, {}, may-alias) }` and `{ (2, {}) }`

_Constants = dict[int, Instruction]  # by their numbers in the artifact


class ImportedModule(NamedTuple):
    """A module, with a parameter for each large constant after its own.

    Attributes:
        constants: The shape of each, by its number in the artifact.
        ordered_callbacks: The indices of those that take and return a token first.
        has_impure_callbacks: Whether any callback has a side effect.
    """

    computation: Computation
    constants: dict[int, Shape]
    ordered_callbacks: tuple[int, ...]
    has_impure_callbacks: bool

    @property
    def parameters(self) -> tuple[Shape, ...]:
        shapes = self.computation.program_shape.parameters
        return shapes[: len(shapes) - len(self.constants)]

    @property
    def results(self) -> tuple[Shape, ...]:
        shape = self.computation.root.shape
        return shape.elements if shape.is_tuple else (shape,)

    @property
    def donated(self) -> set[int]:
        header = self.computation.header
        aliases = header.get("input_output_alias", "") + header.get("buffer_donor", "")
        return set(map(int, _DONOR.findall(aliases)))

    @property
    def fingerprint(self) -> str:
        """Differs for modules that differ in more than their instructions' names and lines."""
        module = self.computation
        return repr((module.name, module.header, [*self.constants], fingerprint(module)))

    def flattened(self, replicas: int, partitions: int) -> Computation:
        """One device's computation, from arrays to a flat tuple of arrays."""
        module = self.computation
        tokens = {p: after_all() for p in module.parameters if p.shape.is_token}
        parameters = [p.clone([], shape=_TOKEN) if p in tokens else p for p in module.parameters]
        module = replace_instructions(module, tokens, parameters) if tokens else module
        results = [full(_TOKEN, 0) if x.shape.is_token else x for x in unpack_results(module.root)]
        is_flat = module.root.op is tuple_ and tuple(results) == module.root.operands
        root = module.root if is_flat else tuple_(*results)
        header = {"replica_count": str(replicas), "num_partitions": str(partitions)}
        return Computation(module.name, parameters, root, module.instructions, header)


def import_hlo(hlo: bytes) -> ImportedModule:
    from compiler.text.parser import parse_printed  # slow to load, and most scripts need none

    module = parse_printed(xla.print_hlo(hlo))
    return _imported(sort_callbacks(module) if module.has_effect else module)


def import_stablehlo(code: bytes, partitions: int = 1) -> ImportedModule:
    """Raises `UnreadableError` if XLA must convert it."""
    return _imported(translate(code, partitions))


def _imported(module: Computation) -> ImportedModule:
    calls, lifting = python_calls(module).items() if module.has_effect else (), _Lifting(module)
    ordered = (index for index, x in calls if x.operands and x.operands[0].shape.is_token)
    is_impure = any(x["custom_call_has_side_effect"] for _, x in calls)
    computation = lifting.with_parameters(module)
    return ImportedModule(computation, lifting.needs(module), (*ordered,), is_impure)


def _constant_number(x: Instruction) -> int | None:
    if x.op is custom_call and x["custom_call_target"] == EXTERNAL_CONSTANT:
        return int(x["backend_config"].strip('"').removeprefix("index="))
    return None


class _Lifting:
    """Makes parameters of the external constants, and passes them down to where they are used."""

    def __init__(self, module: Computation) -> None:
        self._needs: dict[Computation, dict[int, Shape]] = {}
        self._extended: dict[Computation, Computation] = {}
        if any(_constant_number(x) is not None for x in all_instructions(module)):
            for each in module.walk():
                own = {
                    n: x.shape for x in each.instructions if (n := _constant_number(x)) is not None
                }
                self._needs[each] = own | self.needs(
                    *(c for x in each.instructions for c in x.called)
                )

    def needs(self, *computations: Computation) -> dict[int, Shape]:
        """The constants that some computations use, or any that they call, in order."""
        found = (pair for each in computations for pair in self._needs.get(each, {}).items())
        return dict(sorted(dict(found).items()))

    def with_parameters(self, callee: Computation) -> Computation:
        """A computation with one more parameter for each constant that it needs."""
        if not (needs := self.needs(callee)):
            return callee
        if callee not in self._extended:
            numbered = enumerate(needs.items(), len(callee.parameters))
            constants = {n: parameter(number=place, shape=shape) for place, (n, shape) in numbered}
            root, body = self._copy(callee, callee.parameters, constants)
            parameters = [*callee.parameters, *constants.values()]
            self._extended[callee] = Computation(callee.name, parameters, root, body, callee.header)
        return self._extended[callee]

    def _with_state(
        self, callee: Computation, needs: dict[int, Shape], *, passes_on: bool = False
    ) -> Computation:
        """A computation of one value as a computation of a tuple of that and some constants."""
        [old] = callee.parameters
        state = old.clone([], shape=Shape.tuple_of(old.shape, *needs.values()))
        value, *constants = members(state)
        root, body = self._copy(callee, [value], dict(zip(needs, constants)))
        return Computation(
            callee.name, [state], tuple_(root, *constants) if passes_on else root, body
        )

    def _copy(
        self, computation: Computation, arguments: Sequence[Instruction], constants: _Constants
    ) -> tuple[Instruction, list[Instruction]]:
        new = dict(zip(computation.parameters, arguments))
        for old in computation.instructions:
            if (number := _constant_number(old)) is not None:
                new[old] = constants[number]
            elif old not in new:
                new[old] = self._pass_down(old, [new[x] for x in old.operands], constants)
        return new[computation.root], list(new.values())

    def _pass_down(
        self, old: Instruction, operands: list[Instruction], constants: _Constants
    ) -> Instruction:
        """An instruction on new operands, and on the constants that its callees need."""
        if not (needs := self.needs(*old.called)):
            return rebuild(old, operands)
        passed = [constants[number] for number in needs]
        if old.op is call:
            return old.clone([*operands, *passed], to_apply=self.with_parameters(old["to_apply"]))
        if old.op is while_:
            condition = self._with_state(old["condition"], needs)
            body = self._with_state(old["body"], needs, passes_on=True)
            loop = old.clone([tuple_(*operands, *passed)], condition=condition, body=body)
            return members(loop)[0]
        if old.op is conditional:
            branches = tuple(self._with_state(branch, needs) for branch in old.called)
            states = [tuple_(operand, *passed) for operand in operands[1:]]
            if old["branch_computations"]:
                return old.clone([operands[0], *states], branch_computations=branches)
            pair = dict(zip(("true_computation", "false_computation"), branches))
            return old.clone([operands[0], *states], **pair)
        raise NotLiftableError(set(needs))  # a reducer or comparator, whose signature is fixed
