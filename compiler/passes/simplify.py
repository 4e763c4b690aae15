"""Inlines calls, expands compound ops, applies each op's identities, folds and deduplicates."""

from __future__ import annotations

from collections.abc import Hashable, Sequence

from compiler.evaluator import Interpreter
from compiler.hlo.fingerprint import attribute_values, structural_key
from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.hlo.rewrite import Rule, copy_instruction, with_callees
from compiler.hlo.types import C128, F64
from compiler.ops.control import Call
from compiler.ops.elementwise import ScalarOp, abs_, multiply, sqrt
from compiler.ops.internal import stored
from compiler.ops.structure import broadcast, broadcast_to, constant, full_like, literal
from compiler.ops.traits import Indexed, Pointwise

MAX_FOLDED_ELEMENTS = 1024


def simplify(computation: Computation, *rules: Rule) -> Computation:
    """The computation once no rule applies any more, neither the ops' own nor those given."""
    return _Module(rules).simplified(computation)


class _Module:
    """Simplifies each computation once, and keeps one of any that come out alike."""

    def __init__(self, rules: Sequence[Rule]) -> None:
        self.rules = (_empty, _own_rules, _folded, _broadcast_last, *rules)
        self._results: dict[Computation, Computation] = {}
        self._by_structure: dict[Hashable, Computation] = {}

    def simplified(self, computation: Computation) -> Computation:
        if computation not in self._results:
            graph = _Graph(self, computation.parameters)
            root = graph.inline(computation, computation.parameters)
            live = set(post_order([root, *(x for x in graph.finished if x.has_effect)]))
            body = [instruction for instruction in graph.finished if instruction in live]
            result = Computation(
                computation.name, computation.parameters, root, body, computation.header
            )
            result = self._by_structure.setdefault(_structure(result), result)
            self._results[computation] = self._results[result] = result
        return self._results[computation]


class _Graph:
    """One computation being rebuilt. No rule applies to anything in `finished`."""

    def __init__(self, module: _Module, parameters: Sequence[Instruction]) -> None:
        self._module = module
        self._known: dict[Hashable, Instruction] = {}
        self.finished: dict[Instruction, None] = dict.fromkeys(parameters)

    def inline(self, computation: Computation, arguments: Sequence[Instruction]) -> Instruction:
        new = dict(zip(computation.parameters, arguments))
        for old in computation.instructions:
            if old not in new:
                new[old] = self._add(old, tuple([new[x] for x in old.operands]))
        return new[computation.root]

    def _add(self, old: Instruction, operands: tuple[Instruction, ...]) -> Instruction:
        if isinstance(old.op, Call):
            return self.inline(next(old.called), operands)
        instruction = copy_instruction(old, operands, with_callees(old, self._module.simplified))
        if instruction.has_effect and not instruction.op.is_idempotent:
            return self._settle(instruction)
        key = (instruction.op, operands, attribute_values(instruction))
        if (known := self._known.get(key)) is None:
            known = self._known[key] = self._settle(instruction)
        return known

    def _settle(self, instruction: Instruction) -> Instruction:
        for rule in self._module.rules:
            if (replacement := rule(instruction)) is not None:
                return self._absorb(replacement, instruction)
        self.finished[instruction] = None
        return instruction

    def _absorb(self, replacement: Instruction, replaced: Instruction) -> Instruction:
        """Adds whatever a rule has made."""
        new: dict[Instruction, Instruction] = {}
        for made in post_order([replacement], self.finished):
            made.name, made.source = made.name or replaced.name, made.source or replaced.source
            new[made] = self._add(made, tuple([new.get(x, x) for x in made.operands]))
        return new.get(replacement, replacement)


def _structure(computation: Computation) -> Hashable:
    """Equal for computations that differ only in their labels."""
    if computation.has_effect:
        return computation  # the labels of its sites appear in messages
    return structural_key(computation)


def _empty(instruction: Instruction) -> Instruction | None:
    """An array without elements needs no operands, so no other rule has to think of one."""
    if instruction.shape.size or instruction.has_effect:
        return None
    if instruction.op is broadcast and not instruction.operands[0].shape.rank:
        return None
    return full_like(instruction, 0)


def _own_rules(instruction: Instruction) -> Instruction | None:
    if not instruction.shape.size and instruction.op is broadcast:
        return None
    return instruction.op.expand(instruction) or instruction.op.simplify(instruction)


def _folded(instruction: Instruction) -> Instruction | None:
    operands = instruction.operands
    if not operands or any(x.op is not constant for x in operands):
        return None
    if instruction.op is broadcast or not isinstance(instruction.op, Pointwise | Indexed):
        return None
    if instruction.shape.size > MAX_FOLDED_ELEMENTS or _depends_on_the_cpu(instruction):
        return None
    return literal(Interpreter().step(instruction, [x["literal"].array for x in operands]))


def _depends_on_the_cpu(instruction: Instruction) -> bool:
    """Whether NumPy's last bit depends on which of its SIMD loops this machine runs."""
    op, type = instruction.op, instruction.operands[0].shape.type
    if isinstance(op, ScalarOp) and op.transcendental:  # narrower types are computed in these
        return type is C128 or (type is F64 and op is not sqrt)
    return type.is_complex and op in (multiply, abs_)


def _broadcast_last(instruction: Instruction) -> Instruction | None:
    """Computes on what is repeated, and then repeats the result."""
    operands = instruction.operands
    if not isinstance(instruction.op, Pointwise) or instruction.op is stored:
        return None
    if any(x.op is not broadcast for x in operands):
        return None
    widest = max(operands, key=lambda x: len(x["dimensions"]))
    along, dims = widest["dimensions"], widest.operands[0].shape.dims
    if any(x["dimensions"] not in (along, ()) for x in operands):
        return None
    small = [
        x.operands[0] if x["dimensions"] else broadcast_to(x.operands[0], dims) for x in operands
    ]
    return broadcast_to(instruction.clone(small), instruction.shape.dims, along)
