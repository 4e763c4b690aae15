"""Applies a rule to every instruction of a computation and of those that it calls."""

from __future__ import annotations

from collections.abc import Callable, Container, Mapping, Sequence
from typing import Any

from compiler.hlo.instruction import Computation, Instruction

Rule = Callable[[Instruction], Instruction | None]


def rewrite(computation: Computation, rule: Rule) -> Computation:
    """Replaces each instruction by what the rule gives for it, if anything, and drops dead code.

    The rule sees an instruction after its operands and callees have been rewritten.
    """
    done: dict[Computation, Computation] = {}
    for each in computation.walk():
        done[each] = rewrite_one(each, rule, done.__getitem__)
    return done[computation]


def rewrite_one(
    computation: Computation,
    rule: Rule,
    callee: Callable[[Computation], Computation] = lambda unchanged: unchanged,
) -> Computation:
    """Like `rewrite`, but leaves the callees to `callee`."""
    new: dict[Instruction, Instruction] = {}
    seen: set[Instruction] = set()
    for old in computation.instructions:
        current = rebuilt(old, [new[x] for x in old.operands], callee)
        seen.add(current)
        new[old] = rule(current) or current
        seen.update(inherit_labels(new[old], old, seen))
    effects = [new[i] for i in computation.instructions if i.has_effect]
    parameters = [new[p] for p in computation.parameters]
    root = new[computation.root]
    return Computation(computation.name, parameters, root, effects, computation.header)


def rebuilt(
    instruction: Instruction,
    operands: Sequence[Instruction],
    callee: Callable[[Computation], Computation] | None = None,
) -> Instruction:
    """The instruction with operands and callees of the same shapes as before; itself if alike."""
    attributes: Mapping[str, Any] = instruction.attributes
    if callee:
        for key in instruction.op.computation_attributes:
            old = attributes[key]
            new = tuple(map(callee, old)) if isinstance(old, tuple) else old and callee(old)
            attributes = attributes if new == old else {**attributes, key: new}
    if attributes is instruction.attributes and tuple(operands) == instruction.operands:
        return instruction
    return copied(instruction, operands, attributes)


def copied(
    instruction: Instruction, operands: Sequence[Instruction], attributes: Mapping[str, Any]
) -> Instruction:
    labels = instruction.name, instruction.source, instruction.annotations
    return Instruction(instruction.op, tuple(operands), attributes, instruction.shape, *labels)


def inherit_labels(
    new: Instruction, old: Instruction, existing: Container[Instruction]
) -> set[Instruction]:
    """Labels what a rule has just made like the instruction that it replaces, and returns it."""
    made: set[Instruction] = set()
    pending = [new]
    while pending:
        instruction = pending.pop()
        if instruction not in existing and instruction not in made:
            made.add(instruction)
            instruction.name = instruction.name or old.name
            instruction.source = instruction.source or old.source
            pending += instruction.operands
    return made
