"""Calls LAPACK straight from compiled code, for matrices too small to repay entering Python.

One host call finds the routine's address. It is loop-invariant, so it is hoisted.
"""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from compiler.hlo.instruction import Evaluation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED, S32, U64, Array, ElementType
from compiler.hlo.values import HostValue
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER
from compiler.ops.host_call import host_call, on_host
from compiler.ops.linalg.signatures import COMPLEX_NAMES, TYPE_LETTERS
from compiler.ops.structure import literal
from compiler.ops.traits import CustomKernel, KernelBuilder
from compiler.runtime.host_calls.lapack import NOT_FINITE

# Nothing holds a shared BLAS to one thread here, and at this size it splits no sum among threads.
_LONGEST_SIDE = 24
_WORK_LENGTH = 8192  # more than either routine asks for at that size
_CYCLES_EACH = 500  # for an element


class DirectCall(CustomKernel):
    """Does what the host call with the same attributes does. Operand 1 is the routine's address."""

    name = "direct-call"
    attributes = host_call.attributes
    arity = 2
    internal = True

    def infer(self, *operands: Shape, shape: Shape, **_: Any) -> Shape:
        return shape

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Array) -> HostValue:
        return host_call.evaluate(run, instruction, operands[0])

    def updated_operands(self, instruction: Instruction) -> Mapping[int, int]:
        return {0: 0}

    def emit(self, instruction: Instruction, work: KernelBuilder) -> None:
        count, n, m = instruction.operands[0].shape.dims
        with work.parallel(count, m * n * _CYCLES_EACH) as number:
            results = [
                work.result(leaf).pointer + number * (shape.size // count)
                for leaf, shape in enumerate(instruction.shape.leaves())
            ]
            write = _EMITTERS[instruction["target"]]
            write(instruction, work, *results, **json.loads(instruction["config"]))


direct_call = DirectCall()


def try_direct_call(call: Instruction) -> Instruction:
    """Replaces a host call of LAPACK by a direct one, if it is small and its routine allows."""
    routine, a = call["target"], call.operands[0]
    if routine not in _EMITTERS or max(a.shape.dims[1:]) > _LONGEST_SIDE:
        return call
    name = COMPLEX_NAMES.get(routine, routine) if a.shape.type.is_complex else routine
    letters = np.frombuffer((TYPE_LETTERS[a.shape.type] + name).encode(), np.uint8)
    address = on_host("address", [literal(letters)], Shape(U64))
    return direct_call(a, address, **call.attributes)


def _call_fortran(work: KernelBuilder, *arguments: Pointer | int | str) -> None:
    addresses = []
    for argument in arguments:
        if not isinstance(argument, Pointer):
            number = ord(argument) if isinstance(argument, str) else argument
            argument = Pointer.on_stack(work.f, S32, 1)
            argument[0] = number
        addresses.append(argument.address)
    work.f.call(work.operand(1)[()].bitcast(POINTER), *addresses)


def _work_array(work: KernelBuilder, type: ElementType, length: int) -> list[Pointer | int]:
    return [work.scratch(type, length).pointer, length]


def _syevd(
    instruction: Instruction,
    work: KernelBuilder,
    a: Pointer,
    values: Pointer,
    info: Pointer,
    *,
    mode: str,
    uplo: str,
) -> None:
    n = instruction.operands[0].shape.dims[1]
    reals = _work_array(work, a.type.real, 2 * n * n + 5 * n + 1) if a.type.is_complex else []
    work_arrays = (
        _work_array(work, a.type, _WORK_LENGTH) + reals + _work_array(work, S32, 5 * n + 3)
    )
    _call_fortran(work, mode, uplo, n, a, n, values, *work_arrays, info)


def _gesdd(instruction: Instruction, work: KernelBuilder, *results: Pointer, mode: str) -> None:
    f, (a, s, u, vt, info), (count, n, m) = work.f, results, instruction.operands[0].shape.dims
    for unset, shape in zip((s, u, vt), instruction.shape.elements[1:]):
        unset.clear(shape.size // count)
    is_finite = f.variable(f.constant(PRED, True))  # else the iteration might never end
    with f.loop(m * n) as i:
        x = a[i]
        for part in x.parts or [x]:
            is_finite.set(is_finite.get() & (abs(part) < math.inf))
    k, vt_rows = min(m, n), instruction.shape.elements[3].dims[2]
    real_length = k * max(5 * k + 7, 2 * max(m, n) + 2 * k + 1)
    reals = _work_array(work, a.type.real, real_length)[:1] if a.type.is_complex else []
    work_arrays = (
        _work_array(work, a.type, _WORK_LENGTH) + reals + _work_array(work, S32, 8 * k)[:1]
    )
    info[0] = NOT_FINITE
    with f.when(is_finite.get()):
        _call_fortran(work, mode, m, n, a, m, s, u, m, vt, vt_rows, *work_arrays, info)


_EMITTERS: dict[str, Callable[..., None]] = {"syevd": _syevd, "gesdd": _gesdd}
