"""Tells each call of LAPACK the program's CPU target, which chooses the library's kernels."""

from __future__ import annotations

import json

from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite
from compiler.lir.target import Target
from compiler.ops.host_call import host_call
from compiler.runtime.host_calls import lapack


def bind_lapack(computation: Computation, target: Target) -> Computation:
    def bound(call: Instruction) -> Instruction | None:
        if not _calls_lapack(call):
            return None
        config = json.loads(call["config"]) | {"cpu": target.name}
        return call.clone(call.operands, config=json.dumps(config))

    is_needed = any(_calls_lapack(x) for each in computation.walk() for x in each.instructions)
    return rewrite(computation, bound) if is_needed else computation


def _calls_lapack(x: Instruction) -> bool:
    return x.op is host_call and x["target"] in lapack.FUNCTIONS
