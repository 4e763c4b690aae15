"""The op through which a program calls one of the functions in `compiler.runtime.host_calls`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from compiler.hlo.attributes import Attribute, Form
from compiler.hlo.instruction import Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.values import HostValue, flatten, unflatten
from compiler.ops.traits import External
from compiler.runtime import host_calls
from compiler.runtime.abi import Entry
from compiler.runtime.program import Site

if TYPE_CHECKING:
    from compiler.evaluator.interpreter import Evaluation


class HostCall(External):
    """Hands its operands to a Python function, which fills the result."""

    name = "host-call"
    attributes = {
        "target": Attribute(Form.STRING),
        "config": Attribute(Form.STRING),
        "shape": Attribute(Form.RESULT_SHAPE),
    }
    takes_tuples = True
    internal = True

    def infer(self, *operands: Shape, shape: Shape, **attributes: Any) -> Shape:
        return shape.without_layout()

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Any) -> HostValue:
        given = [np.asarray(leaf, order="C") for leaf in flatten(operands)]
        results = [np.empty(leaf.dims, leaf.dtype) for leaf in instruction.shape.leaves()]
        host_calls.serve(self.site(instruction), given, results)
        return unflatten(instruction.shape, results)

    def site(self, instruction: Instruction) -> Site:
        return Site(
            Entry.HOST_CALL,
            instruction.label,
            operands=tuple(leaf for x in instruction.operands for leaf in x.shape.leaves()),
            results=tuple(instruction.shape.leaves()),
            target=instruction.attributes.get("target", ""),
            config=instruction.attributes.get("config", ""),
            callback=instruction.attributes.get("index"),
        )


class PythonCallback(HostCall):
    """A host call to one of the user's functions, which `index` picks from those given."""

    name = "python-callback"
    attributes = {"index": Attribute(Form.INT), "shape": Attribute(Form.RESULT_SHAPE)}

    def has_effect(self, instruction: Instruction) -> bool:
        return True


host_call = HostCall()
python_callback = PythonCallback()


def on_host(
    target: str, operands: Sequence[Instruction], shape: Shape, **options: object
) -> Instruction:
    return host_call(*operands, target=target, config=json.dumps(options), shape=shape)
