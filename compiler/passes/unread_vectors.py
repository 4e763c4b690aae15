"""Asks LAPACK for no eigenvectors or singular vectors that nothing reads.

JAX's `eigvalsh` asks for the vectors and drops them, though they are most of the work.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from compiler.hlo.instruction import Computation, Instruction
from compiler.ops.host_call import host_call
from compiler.ops.structure import get_tuple_element
from compiler.passes.rewrite import rewrite_with_users

# For each routine, the results that it can skip when its `mode` is "N".
_VECTORS = {"syevd": {0}, "gesdd": {2, 3}, "gesvd": {2, 3}}


def skip_unread_vectors(computation: Computation) -> Computation:
    everything = computation.walk()
    if not any(x.op is host_call for each in everything for x in each.instructions):
        return computation
    if any(each.root.op is host_call for each in everything):  # read whole, by no instruction
        return computation
    return rewrite_with_users(computation, _without_vectors)


def _without_vectors(call: Instruction, users: Sequence[Instruction]) -> Instruction | None:
    if call.op is not host_call or call["target"] not in _VECTORS:
        return None
    if any(x.op is not get_tuple_element or x["index"] in _VECTORS[call["target"]] for x in users):
        return None
    return call.remade(call.operands, config=json.dumps(json.loads(call["config"]) | {"mode": "N"}))
