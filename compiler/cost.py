"""Counts the work in a computation, as XLA's cost analysis does."""

from compiler.hlo.instruction import Computation
from compiler.hlo.op import Cost


def computation_cost(computation: Computation) -> Cost:
    """The work of every instruction, used or not. A loop's body and condition count once."""
    costs: dict[Computation, Cost] = {}
    for each in computation.walk():
        costs[each] = sum((i.op.cost(i, costs.__getitem__) for i in each.instructions), Cost())
    return costs[computation]
