"""One op for all of LAPACK's routines. Custom calls and the linear algebra opcodes become it."""

from __future__ import annotations

import math
from collections.abc import Callable, Collection, Mapping
from typing import Any, TypeAlias

import numpy as np

from compiler.hlo.attributes import Attribute, AttrType
from compiler.hlo.instruction import Evaluation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue, unflatten
from compiler.ops.checks import one_or_tuple
from compiler.ops.host_call import on_host
from compiler.ops.linalg import elimination, householder
from compiler.ops.linalg.direct_call import try_direct_call
from compiler.ops.linalg.matrices import swapped
from compiler.ops.linalg.signatures import batch_dims, result_shape
from compiler.ops.structure import computation_of, full, pack_results, reshaped, unpack_results
from compiler.ops.traits import CustomKernel, KernelBuilder

OptionPairs: TypeAlias = tuple[tuple[str, Any], ...]

# A row-major matrix is its own transpose to LAPACK. These routines can work on that directly,
# once they are told that left is right and lower is upper.
_MIRRORED = {"potrf", "trsm"}
_MIRROR = {"side": {"L": "R", "R": "L"}, "uplo": {"L": "U", "U": "L"}}

# The generated versions of each routine, with the most real numbers that its first matrix may
# hold. Past that it leaves the cache, and LAPACK's blocking wins.
_GENERATORS: dict[str, list[tuple[int, Callable[..., None]]]] = {
    "getrf": [(25, elimination.unrolled_getrf), (1 << 19, elimination.getrf)],
    "potrf": [(25, elimination.unrolled_potrf), (1 << 19, elimination.potrf)],
    "trsm": [(1 << 18, elimination.trsm)],
    "geqrf": [(1 << 17, householder.geqrf)],
    "orgqr": [(1 << 17, householder.orgqr)],
    "gtsv": [(1 << 28, elimination.gtsv)],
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
            library = computation_of(
                routine, lambda *xs: _call_library(instruction.clone(xs)), *shapes
            )
            return run.call(library, *operands)
        results = [np.empty(leaf.dims, leaf.dtype) for leaf in instruction.shape.leaves()]
        for at in np.ndindex(batch_dims(routine, shapes[0])):
            values = _REFERENCES[routine](
                *(x[at] for x in operands), **dict(instruction["options"])
            )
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
        return full(instruction.shape, 0)
    if routine in _MIRRORED:
        options |= {name: _MIRROR[name][options[name]] for name in options.keys() & _MIRROR}

    def flip_layout(x: Instruction) -> Instruction:
        return swapped(x) if x.shape.rank == 3 and routine not in _MIRRORED else x

    def to_column_major(x: Instruction) -> Instruction:
        return flip_layout(reshaped(x, (math.prod(batch), *x.shape.dims[len(batch) :])))

    leaves = list(instruction.shape.leaves())
    shape = one_or_tuple([to_column_major(full(leaf, 0)).shape for leaf in leaves])
    called = try_direct_call(
        on_host(routine, [*map(to_column_major, instruction.operands)], shape, **options)
    )
    results = [
        reshaped(flip_layout(x), leaf.dims) for x, leaf in zip(unpack_results(called), leaves)
    ]
    return pack_results(shape, results)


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
