"""One op for all of LAPACK's routines. Custom calls and the linear algebra opcodes become it."""

from __future__ import annotations

import json
import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from compiler.hlo.attributes import Attribute, AttrType
from compiler.hlo.instruction import Evaluation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import PRED, S32, U64, Array, ElementType
from compiler.hlo.values import HostValue, unflatten
from compiler.lir.memory import Pointer
from compiler.lir.value import POINTER
from compiler.ops import structure
from compiler.ops.checks import one_or_tuple
from compiler.ops.host_call import host_call, on_host
from compiler.ops.linalg import generated
from compiler.ops.linalg.matrices import swapped
from compiler.ops.linalg.signatures import batch_dims, result_shape, typed_name
from compiler.ops.structure import pack_results, reshaped, unpack_results
from compiler.ops.traits import CustomKernel, KernelBuilder
from compiler.runtime.host_calls.lapack import NOT_FINITE

OptionPairs: TypeAlias = tuple[tuple[str, Any], ...]

# A row-major matrix is its own transpose to LAPACK. These routines can work on that directly,
# once they are told that left is right and lower is upper.
_MIRRORED = {"potrf", "trsm"}
_MIRROR = {"side": {"L": "R", "R": "L"}, "uplo": {"L": "U", "U": "L"}}

# The generated versions of each routine, with the most real numbers that its first matrix may
# hold. Past that it leaves the cache, and LAPACK's blocking wins.
_GENERATORS: dict[str, list[tuple[int, Callable[..., None]]]] = {
    "getrf": [(25, generated.unrolled_getrf), (1 << 19, generated.getrf)],
    "potrf": [(25, generated.unrolled_potrf), (1 << 19, generated.potrf)],
    "trsm": [(1 << 18, generated.trsm)],
    "geqrf": [(1 << 17, generated.geqrf)],
    "orgqr": [(1 << 17, generated.orgqr)],
    "gtsv": [(1 << 28, generated.gtsv)],
}
_FEW_COLUMNS = 16


class Lapack(CustomKernel):
    """Runs a routine of `signatures.SIGNATURES` on a batch of matrices."""

    name = "lapack"
    attributes = {"routine": Attribute(AttrType.WORD), "options": Attribute(AttrType.RAW, ())}
    internal = True

    def infer(self, *operands: Shape, routine: str, options: OptionPairs) -> Shape:
        return result_shape(routine, operands, dict(options))

    def evaluate(self, run: Evaluation, instruction: Instruction, *operands: Array) -> HostValue:
        routine, shapes = instruction["routine"], [x.shape for x in instruction.operands]
        if routine not in _REFERENCES:
            library = structure.computation_of(
                routine, lambda *xs: _call_library(instruction.clone(xs)), *shapes
            )
            return run.call(library, *operands)
        options = dict(instruction["options"])
        results = [np.empty(leaf.dims, leaf.dtype) for leaf in instruction.shape.leaves()]
        for at in np.ndindex(batch_dims(routine, shapes[0])):
            values = _REFERENCES[routine](*(x[at] for x in operands), **options)
            for result, value in zip(results, values):
                result[at] = value
        return unflatten(instruction.shape, results)

    def expand(self, instruction: Instruction) -> Instruction | None:
        return None if _generator(instruction) else _call_library(instruction)

    def fused_operands(self, instruction: Instruction) -> Collection[int]:
        return {"getrf": [0], "geqrf": [0], "trsm": [1]}.get(instruction["routine"], [])

    def updated_operands(self, instruction: Instruction) -> Mapping[int, int]:
        return {0: 0} if instruction["routine"] == "potrf" else {}

    def emit(self, instruction: Instruction, work: KernelBuilder) -> None:
        generator = _generator(instruction)
        assert generator is not None
        generator(instruction, work, **dict(instruction["options"]))


lapack = Lapack()


def call(routine: str, *operands: Instruction, **options: Any) -> Instruction:
    return lapack(*operands, routine=routine, options=tuple(sorted(options.items())))


def _generator(instruction: Instruction) -> Callable[..., None] | None:
    routine, shapes = instruction["routine"], [x.shape for x in instruction.operands]
    if not all(shape.size for shape in shapes):
        return None
    size = shapes[0].size
    if routine == "trsm":  # few right-hand sides read the triangle too few times to need a cache
        size = min(size, _FEW_COLUMNS * shapes[1].size)
    reals = size * (1 + shapes[0].type.is_complex) // math.prod(batch_dims(routine, shapes[0]))
    return next((write for limit, write in _GENERATORS.get(routine, ()) if reals <= limit), None)


def _call_library(instruction: Instruction) -> Instruction:
    """Builds the host call, on column-major matrices with the batch as one dimension."""
    routine, options = instruction["routine"], dict(instruction["options"])
    if routine == "ormqr" and not instruction.operands[1].shape.size:
        return instruction.operands[2]
    batch = batch_dims(routine, instruction.operands[0].shape)
    if any(x.shape.rank == len(batch) + 2 and not x.shape.size for x in instruction.operands):
        return structure.full(instruction.shape, 0)
    if routine in _MIRRORED:
        options |= {name: _MIRROR[name][options[name]] for name in options.keys() & _MIRROR}

    def flip_layout(x: Instruction) -> Instruction:
        return swapped(x) if x.shape.rank == 3 and routine not in _MIRRORED else x

    def to_column_major(x: Instruction) -> Instruction:
        return flip_layout(reshaped(x, (math.prod(batch), *x.shape.dims[len(batch) :])))

    leaves = list(instruction.shape.leaves())
    zeros = [structure.full(leaf, 0) for leaf in leaves]
    shapes = [to_column_major(x).shape for x in zeros]
    # Singular vectors that are not asked for are zeros, which need no memory.
    unwritten = (2, 3) if routine in ("gesdd", "gesvd") and options["mode"] == "N" else ()
    for number in unwritten:
        shapes[number] = shapes[number].with_dims((math.prod(batch), 1, 1))
    shape, operands = one_or_tuple(shapes), [to_column_major(x) for x in instruction.operands]
    results = unpack_results(_try_direct_call(on_host(routine, operands, shape, **options)))
    wanted = [
        zero if number in unwritten else reshaped(flip_layout(x), zero.shape.dims)
        for number, (x, zero) in enumerate(zip(results, zeros))
    ]
    return pack_results(shape, wanted)


# Nothing holds a shared BLAS to one thread here, and at this size it splits no sum among threads.
_LONGEST_SIDE = 24
_WORK_LENGTH = 8192  # more than either routine asks for at that size
_CYCLES_EACH = 500  # for an element


class DirectCall(CustomKernel):
    """Does what the host call with the same attributes does, without the cost of entering Python.

    Operand 1 is the routine's address. A host call finds that, and is hoisted out of loops.
    """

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


def _try_direct_call(call: Instruction) -> Instruction:
    """Replaces a host call of LAPACK by a direct one, if it is small and its routine allows."""
    routine, a = call["target"], call.operands[0]
    if routine not in _EMITTERS or max(a.shape.dims[1:]) > _LONGEST_SIDE:
        return call
    letters = np.frombuffer(typed_name(routine, a.shape.type).encode(), np.uint8)
    address = on_host("address", [structure.literal(letters)], Shape(U64))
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
    instruction: Instruction, work: KernelBuilder, *results: Pointer, mode: str, uplo: str
) -> None:
    (a, values, info), n = results, instruction.operands[0].shape.dims[1]
    reals = _work_array(work, a.type.real, 2 * n * n + 5 * n + 1) if a.type.is_complex else []
    arrays = _work_array(work, a.type, _WORK_LENGTH) + reals + _work_array(work, S32, 5 * n + 3)
    _call_fortran(work, mode, uplo, n, a, n, values, *arrays, info)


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
    arrays = _work_array(work, a.type, _WORK_LENGTH) + reals + _work_array(work, S32, 8 * k)[:1]
    info[0] = NOT_FINITE
    with f.when(is_finite.get()):
        _call_fortran(work, mode, m, n, a, m, s, u, m, vt, vt_rows, *arrays, info)


_EMITTERS: dict[str, Callable[..., None]] = {"syevd": _syevd, "gesdd": _gesdd}


def _reference_getrf(given: Array) -> tuple[Any, ...]:
    a, pivots, info = given.copy(), [], 0
    for j in range(min(a.shape)):
        pivot = j + int(np.argmax(abs(a[j:, j].real) + abs(a[j:, j].imag)))
        pivots.append(pivot + 1)
        a[[j, pivot]] = a[[pivot, j]]
        if a[j, j] == 0:
            info = info or j + 1
        else:
            a[j + 1 :, j] /= a[j, j]
        a[j + 1 :, j + 1 :] -= np.outer(a[j + 1 :, j], a[j, j + 1 :])
    return a, pivots, info


def _reference_potrf(given: Array, *, uplo: str) -> tuple[Any, ...]:
    """The other triangle keeps its contents."""
    result = given.copy()
    a = result if uplo == "L" else result.T
    for j in range(len(a)):
        a[j:, j] -= a[j:, :j] @ a[j, :j].conj()
        if not a[j, j].real > 0:
            return result, j + 1
        a[j, j] = np.sqrt(a[j, j].real)
        a[j + 1 :, j] /= a[j, j].real
    return result, 0


def _reference_trsm(
    a: Array, b: Array, *, side: str, uplo: str, trans_x: str, diag: str
) -> tuple[Any, ...]:
    result = b.copy()
    a, x = a.conj() if trans_x == "C" else a, result if side == "L" else result.T
    flipped = (trans_x != "N") != (side == "R")
    a = a.T if flipped else a
    if (uplo == "L") == flipped:
        a, x = a[::-1, ::-1], x[::-1]
    for i in range(len(a)):
        x[i] -= a[i, :i] @ x[:i]
        if diag == "N":
            x[i] /= a[i, i]
    return (result,)


# The textbook algorithms, for one matrix each, with LAPACK's conventions.
_REFERENCES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "getrf": _reference_getrf,
    "potrf": _reference_potrf,
    "trsm": _reference_trsm,
}
