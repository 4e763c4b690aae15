"""Applies a rule to every instruction of a computation and of those that it calls."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

from compiler.hlo.instruction import Computation, Instruction, post_order

Rule = Callable[[Instruction], Instruction | None]
Callees = Callable[[Computation], Computation]


def rewrite(computation: Computation, rule: Rule) -> Computation:
    """Replaces each instruction by what the rule gives for it, if anything.

    The rule sees an instruction after its operands and callees have been rewritten.
    """
    return rewrite_with_users(computation, lambda instruction, _: rule(instruction))


def rewrite_with_users(
    computation: Computation,
    rule: Callable[[Instruction, Sequence[Instruction]], Instruction | None],
) -> Computation:
    """Like `rewrite`, for a rule that also sees who used the instruction before any rewriting."""

    def rewritten(each: Computation) -> Computation:
        new: dict[Instruction, Instruction] = {}
        body: dict[Instruction, None] = {}
        for old in each.instructions:
            current = rebuild(old, [new[x] for x in old.operands])
            new[old] = rule(current, each.users[old]) or current
            for made in post_order([new[old]], body):
                made.name, made.source = made.name or old.name, made.source or old.source
                body[made] = None
        parameters = [new[p] for p in each.parameters]
        return Computation(each.name, parameters, new[each.root], body, each.header)

    return bottom_up(computation, rewritten)


def bottom_up(computation: Computation, transform: Callees) -> Computation:
    """Transforms each computation once, after those that it calls."""
    done: dict[Computation, Computation] = {}
    for each in computation.walk():
        done[each] = transform(replace_instructions(each, {}, callee=done.__getitem__))
    return done[computation]


def replace_instructions(
    computation: Computation,
    replacements: Mapping[Instruction, Instruction],
    parameters: Sequence[Instruction] | None = None,
    callee: Callees = lambda unchanged: unchanged,
) -> Computation:
    """The computation with some instructions or callees exchanged for others of their shape."""
    new = dict(replacements)
    substitute(computation.instructions, new, callee)
    if all(old is instruction for old, instruction in new.items()) and parameters is None:
        return computation
    body = [new[old] for old in computation.instructions]
    parameters = computation.parameters if parameters is None else parameters
    return Computation(
        computation.name, parameters, new[computation.root], body, computation.header
    )


def substitute(
    instructions: Iterable[Instruction],
    new: dict[Instruction, Instruction],
    callee: Callees = lambda unchanged: unchanged,
    *,
    repeats_effects: bool = False,
) -> None:
    """Adds to `new` what each instruction becomes once its operands and callees are exchanged.

    An unchanged one stands for itself. But an instruction runs once, so a copy that is to run
    besides the original, as in a function pasted twice, `repeats_effects` in new ones.
    """
    for old in instructions:
        if old not in new:
            remake = copy_instruction if repeats_effects and old.has_effect else rebuild
            new[old] = remake(old, [new.get(x, x) for x in old.operands], with_callees(old, callee))


def inline(
    computation: Computation, arguments: Sequence[Instruction]
) -> tuple[Instruction, list[Instruction]]:
    """Copies a computation's body onto `arguments`. Returns the root, and the body in order."""
    new = dict(zip(computation.parameters, arguments, strict=True))
    body = [x for x in computation.instructions if x not in new]
    substitute(body, new, repeats_effects=True)
    return new[computation.root], [new[x] for x in body]


def with_callees(instruction: Instruction, callee: Callees) -> Mapping[str, Any]:
    """The instruction's attributes, with each computation among them exchanged."""
    attributes = instruction.attributes
    for key in instruction.op.computation_attributes:
        old = attributes[key]
        new = tuple(map(callee, old)) if isinstance(old, tuple) else old and callee(old)
        attributes = attributes if new == old else {**attributes, key: new}
    return attributes


def rebuild(
    instruction: Instruction,
    operands: Sequence[Instruction],
    attributes: Mapping[str, Any] | None = None,
) -> Instruction:
    """Like `copy_instruction`, but the instruction itself if nothing changes."""
    attributes = instruction.attributes if attributes is None else attributes
    if attributes is instruction.attributes and tuple(operands) == instruction.operands:
        return instruction
    return copy_instruction(instruction, operands, attributes)


def copy_instruction(
    instruction: Instruction, operands: Sequence[Instruction], attributes: Mapping[str, Any]
) -> Instruction:
    """The instruction with other operands and attributes that leave its shape as it is."""
    labels = instruction.name, instruction.source, instruction.annotations
    return Instruction(instruction.op, tuple(operands), attributes, instruction.shape, *labels)
