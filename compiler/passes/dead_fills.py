"""Dead fill elimination: an array that a loop overwrites whole, as a scan does, starts unset."""

from __future__ import annotations

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite
from compiler.lir.tuning import Tuning
from compiler.ops.control import while_
from compiler.ops.dynamic_slice import dynamic_update_slice
from compiler.ops.elementwise import add, subtract
from compiler.ops.internal import unset
from compiler.ops.structure import tuple_, uniform_value
from compiler.passes.while_loops import induction_values, member_number


def eliminate_dead_fills(computation: Computation, tuning: Tuning) -> Computation:
    return rewrite(computation, lambda x: _remove_fills(x, tuning))


def _remove_fills(loop: Instruction, tuning: Tuning) -> Instruction | None:
    if loop.op is not while_:
        return None
    initial = loop.operands[0].operands
    large = (n for n, x in enumerate(initial) if x.shape.nbytes >= tuning.min_dead_fill_bytes)
    if not (covered := {number for number in large if _is_overwritten(loop, number)}):
        return None
    state = (unset(shape=x.shape) if n in covered else x for n, x in enumerate(initial))
    return loop.clone([tuple_(*state)])


def _is_overwritten(loop: Instruction, number: int) -> bool:
    """Whether each trip only replaces one slice of a member, and together they replace them all."""
    body = loop["body"]
    update = body.root.operands[number]
    if update.op is not dynamic_update_slice or body.users[update] != [body.root]:
        return False
    old, part, *starts = update.operands
    if member_number(old, body) != number:
        return False
    if _readers(body, number) != [old] or _readers(loop["condition"], number):
        return False
    if body.users[old] != [update] or body.root.operands.count(update) > 1:
        return False
    match [axis for axis, size in enumerate(part.shape.dims) if size != old.shape.dims[axis]]:
        case [axis] if part.shape.dims[axis] == 1:
            every = range(old.shape.dims[axis])
            return _index_values(loop, starts[axis]) in (every, every[::-1])
    return False


def _readers(computation: Computation, number: int) -> list[Instruction]:
    """The instructions that take this member from the state, or take the state whole."""
    users = computation.users[computation.parameters[0]]
    return [x for x in users if member_number(x, computation) in (number, None)]


def _index_values(loop: Instruction, x: Instruction) -> range | None:
    """An index's value on each trip, if it is the counter plus or minus a constant, or reversed."""
    if x.op is not add and x.op is not subtract:
        return induction_values(loop, member_number(x, loop["body"]))
    sign, (left, right) = 1 if x.op is add else -1, x.operands
    if (shift := uniform_value(right)) is not None:
        values, scale, shift = _index_values(loop, left), 1, sign * int(shift)
    elif (shift := uniform_value(left)) is not None:
        values, scale, shift = _index_values(loop, right), sign, int(shift)
    else:
        return None
    if not values:
        return None
    moved = range(scale * values.start + shift, scale * values.stop + shift, scale * values.step)
    return moved if max(moved[0], moved[-1]) <= x.shape.type.highest else None
