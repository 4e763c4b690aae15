"""The two passes over calls to LAPACK."""

from __future__ import annotations

import json
from collections.abc import Sequence

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite, rewrite_with_users
from compiler.lir.target import Target
from compiler.ops.host_call import host_call
from compiler.ops.linalg.lapack_call import direct_call
from compiler.ops.structure import get_tuple_element
from compiler.runtime.host_calls import lapack

_CALLS = host_call, direct_call
# For each routine, the results that it can skip when its `mode` is "N".
_VECTORS = {"syevd": {0}, "gesdd": {2, 3}, "gesvd": {2, 3}}


def bind_lapack(computation: Computation, target: Target) -> Computation:
    """Tells each call the program's CPU target, which chooses the library's kernels."""

    def bind(call: Instruction) -> Instruction | None:
        return _with_options(call, cpu=target.name) if _calls_lapack(call) else None

    is_needed = any(_calls_lapack(x) for each in computation.walk() for x in each.instructions)
    return rewrite(computation, bind) if is_needed else computation


def _calls_lapack(x: Instruction) -> bool:
    return x.op is host_call and x["target"] in lapack.FUNCTIONS


def eliminate_dead_vectors(computation: Computation) -> Computation:
    """Asks for no eigenvectors or singular vectors that nothing reads.

    JAX's `eigvalsh` asks for the vectors and drops them, though they are most of the work.
    """
    everything = computation.walk()
    if not any(x.op in _CALLS for each in everything for x in each.instructions):
        return computation
    if any(each.root.op in _CALLS for each in everything):  # read whole, by no instruction
        return computation
    return rewrite_with_users(computation, _skip_vectors)


def _skip_vectors(call: Instruction, users: Sequence[Instruction]) -> Instruction | None:
    if call.op not in _CALLS or call["target"] not in _VECTORS:
        return None
    if any(x.op is not get_tuple_element or x["index"] in _VECTORS[call["target"]] for x in users):
        return None
    return _with_options(call, mode="N")


def _with_options(call: Instruction, **options: str) -> Instruction:
    return call.clone(call.operands, config=json.dumps(json.loads(call["config"]) | options))
