"""Finds a module's calls to Python, which the text refers to by number."""

from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, Instruction
from compiler.ops.custom_calls.record import PYTHON_CALLBACKS, custom_call

_MAX_CALLBACKS = 1 << 16


def python_calls(module: Computation) -> dict[int, Instruction]:
    calls = {}
    for computation in module.walk():
        for call in computation.instructions:
            if call.op is custom_call and call["custom_call_target"] in PYTHON_CALLBACKS:
                index = custom_call.expand(call)["index"]
                if not 0 <= index < _MAX_CALLBACKS:
                    raise InvalidArgumentError(
                        f"{call.label}: expected an index below {_MAX_CALLBACKS}, got {index}"
                    )
                calls[index] = call
    return calls
