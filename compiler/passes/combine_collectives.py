"""The collective combiner: independent collectives of one kind become one call."""

from __future__ import annotations

from collections.abc import Iterable

from compiler.hlo.instruction import Computation, Instruction, post_order
from compiler.hlo.rewrite import bottom_up, rebuild
from compiler.hlo.shape import Shape
from compiler.lir.tuning import Tuning
from compiler.ops.host_call import assertion
from compiler.ops.structure import members, pack_results
from compiler.ops.traits import RuntimeOp


def combine_collectives(computation: Computation, tuning: Tuning) -> Computation:
    return bottom_up(computation, lambda each: _combine(each, tuning.max_combined_collectives))


def _batches(computation: Computation, max_size: int) -> list[list[Instruction]]:
    """The instructions with effects, in order, in batches that can each be one call.

    None is reordered, except that an assertion moves before a batch that it does not depend on.
    """
    batches: list[list[Instruction]] = []
    waiting: set[Instruction] = set()  # what depends on the last batch
    for x in computation.instructions:
        depends = not waiting.isdisjoint(x.operands)
        last = batches[-1] if batches else []
        if x.op is assertion and not depends and last and _can_combine(last[0], last[0]):
            batches.insert(-1, [x])
            continue
        if x.has_effect:
            if depends or not last or len(last) == max_size or not _can_combine(x, last[0]):
                batches.append([])
                waiting.clear()
            batches[-1].append(x)
        if depends or x.has_effect:
            waiting.add(x)
    return batches


def _can_combine(x: Instruction, first: Instruction) -> bool:
    return x.op is first.op and isinstance(x.op, RuntimeOp) and x.op.can_combine(x, first)


def _combine(computation: Computation, max_size: int) -> Computation:
    batches = _batches(computation, max_size)
    if all(len(batch) == 1 for batch in batches):
        return computation
    new: dict[Instruction, Instruction] = {}

    def copy_over(roots: Iterable[Instruction]) -> None:
        for old in post_order(roots, new):
            new[old] = rebuild(old, [new[x] for x in old.operands])

    for batch in batches:
        operands = [x for each in batch for x in each.operands]
        copy_over(operands if len(batch) > 1 else batch)
        if len(batch) > 1:
            shape = Shape.tuple_of(*(leaf for each in batch for leaf in each.shape.leaves()))
            declared = {"shape": shape} if "shape" in batch[0].attributes else {}
            results = iter(members(batch[0].clone([new[x] for x in operands], **declared)))
            for each in batch:
                mine = [next(results) for _ in each.operands]
                new[each] = pack_results(each.shape, mine)
    copy_over(computation.instructions)
    root, body = new[computation.root], list(new.values())
    return Computation(computation.name, computation.parameters, root, body, computation.header)
