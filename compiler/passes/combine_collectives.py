"""Merges collectives of one kind that do not depend on each other, so that replicas meet once."""

from __future__ import annotations

from collections.abc import Iterable

from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.hlo.rewrite import bottom_up, rebuild
from compiler.hlo.shape import Shape
from compiler.ops.host_call import assertion
from compiler.ops.structure import members, pack_results
from compiler.ops.traits import RuntimeOp

MAX_OPERANDS = 256


def combine_collectives(computation: Computation) -> Computation:
    return bottom_up(computation, _combined)


def _batches(computation: Computation) -> list[list[Instruction]]:
    """The effects in order, in runs that can be one call.

    None passes another, except that an assertion goes before a run that it does not depend on.
    """
    batches: list[list[Instruction]] = []
    waiting: set[Instruction] = set()  # for the last batch
    for x in computation.instructions:
        depends = not waiting.isdisjoint(x.operands)
        last = batches[-1] if batches else []
        if x.op is assertion and not depends and last and _is_like(last[0], last[0]):
            batches.insert(-1, [x])
            continue
        if x.has_effect:
            if depends or not last or len(last) == MAX_OPERANDS or not _is_like(x, last[0]):
                batches.append([])
                waiting.clear()
            batches[-1].append(x)
        if depends or x.has_effect:
            waiting.add(x)
    return batches


def _is_like(x: Instruction, first: Instruction) -> bool:
    return x.op is first.op and isinstance(x.op, RuntimeOp) and x.op.can_combine(x, first)


def _combined(computation: Computation) -> Computation:
    batches = _batches(computation)
    if all(len(batch) == 1 for batch in batches):
        return computation
    new: dict[Instruction, Instruction] = {}

    def carry_over(roots: Iterable[Instruction]) -> None:
        for old in post_order(roots, new):
            new[old] = rebuild(old, [new[x] for x in old.operands])

    for batch in batches:
        operands = [x for each in batch for x in each.operands]
        carry_over(operands if len(batch) > 1 else batch)
        if len(batch) > 1:
            shape = Shape.tuple_of(*(leaf for each in batch for leaf in each.shape.leaves()))
            declared = {"shape": shape} if "shape" in batch[0].attributes else {}
            results = iter(members(batch[0].clone([new[x] for x in operands], **declared)))
            for each in batch:
                mine = [next(results) for _ in each.operands]
                new[each] = pack_results(each.shape, mine)
    carry_over(computation.instructions)
    root, body = new[computation.root], list(new.values())
    return Computation(computation.name, computation.parameters, root, body, computation.header)
