"""Spells the ops that XLA lacks as calls that XLA can run, and recognises those calls again.

    y = f32[] call(x), to_apply=stop-gradient, frontend_attributes={replica_op="stop-gradient"}

The callee is the op's expansion. A call whose callee has since been changed stays a plain call.
"""

import re

from compiler.errors import ReplicaError
from compiler.hlo.fingerprint import fingerprint
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite
from compiler.ops.catalogue import OPS
from compiler.ops.control import call
from compiler.ops.structure import expansion_of
from compiler.ops.traits import Composite
from compiler.text.attributes import SPELLINGS

_ANNOTATION, _OPCODE = "frontend_attributes", "replica_op"
_FIELD = re.compile(r'\b(\w{1,32})="([^"]{0,32})"')


def composites_to_calls(computation: Computation) -> Computation:
    instructions = (x for each in computation.walk() for x in each.instructions)
    has_any = any(isinstance(x.op, Composite) for x in instructions)
    return rewrite(computation, _to_call) if has_any else computation


def _to_call(x: Instruction) -> Instruction | None:
    if not isinstance(x.op, Composite):
        return None
    fields = [f'{_OPCODE}="{x.op.name}"']
    for key, attribute in x.op.attributes.items():
        if attribute.type in SPELLINGS:
            fields.append(f'{key}="{SPELLINGS[attribute.type].write(x[key])}"')
    called = call(*x.operands, to_apply=expansion_of(x))
    called.annotations = {_ANNOTATION: f"{{{','.join(fields)}}}"}
    return called


def call_to_composite(called: Instruction) -> Instruction | None:
    """Returns the op that a call was printed for, if it was and still computes the same."""
    fields = dict(_FIELD.findall(called.annotations.get(_ANNOTATION, "")))
    op = OPS.get(fields.pop(_OPCODE, ""))
    if not isinstance(op, Composite):
        return None
    readable = {key: a.type for key, a in op.attributes.items() if a.type in SPELLINGS}
    try:
        values = {k: SPELLINGS[type].read(fields.get(k, "")) for k, type in readable.items()}
        x = op(*called.operands, **values, **op.find_callees(called["to_apply"]))
    except ReplicaError:
        return None
    x.name, x.source = called.name, called.source
    return x if fingerprint(expansion_of(x)) == fingerprint(called["to_apply"]) else None
