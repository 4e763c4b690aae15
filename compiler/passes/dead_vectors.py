"""Asks LAPACK for no eigenvectors or singular vectors that nothing reads.

JAX's `eigvalsh` asks for the vectors and drops them, though they are most of the work.
"""

from __future__ import annotations

import json
from collections.abc import Sequence

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite_with_users
from compiler.ops.host_call import host_call
from compiler.ops.linalg.direct_call import direct_call
from compiler.ops.structure import get_tuple_element

_CALLS = host_call, direct_call
# For each routine, the results that it can skip when its `mode` is "N".
_VECTORS = {"syevd": {0}, "gesdd": {2, 3}, "gesvd": {2, 3}}


def skip_unread_vectors(computation: Computation) -> Computation:
    everything = computation.walk()
    if not any(x.op in _CALLS for each in everything for x in each.instructions):
        return computation
    if any(each.root.op in _CALLS for each in everything):  # read whole, by no instruction
        return computation
    return rewrite_with_users(computation, _without_vectors)


def _without_vectors(call: Instruction, users: Sequence[Instruction]) -> Instruction | None:
    if call.op not in _CALLS or call["target"] not in _VECTORS:
        return None
    if any(x.op is not get_tuple_element or x["index"] in _VECTORS[call["target"]] for x in users):
        return None
    return call.clone(call.operands, config=json.dumps(json.loads(call["config"]) | {"mode": "N"}))
