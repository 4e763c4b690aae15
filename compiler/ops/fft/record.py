"""The record of fft."""

from __future__ import annotations

import math
from collections.abc import Callable

import numpy as np

from compiler.hlo.attributes import Attribute, AttrType
from compiler.hlo.instruction import Computation, Cost, Evaluation, Gradients, Instruction, Mask, Op
from compiler.hlo.shape import Shape
from compiler.hlo.types import C64, C128, F32, F64, Array, complex_type
from compiler.hlo.values import HostValue
from compiler.ops.elementwise import conjugated, real
from compiler.ops.fft.plans import expand_fft
from compiler.ops.movement import padded
from compiler.ops.structure import broadcast_to, literal

_REFERENCES: dict[str, Callable[..., Array]] = {
    "FFT": np.fft.fftn,
    "IFFT": np.fft.ifftn,
    "RFFT": np.fft.rfftn,
    "IRFFT": np.fft.irfftn,
}


class Fft(Op):
    """The Fourier transform, or its inverse, over the trailing dimensions.

    RFFT takes reals and keeps the first n // 2 + 1 frequencies of the last; IRFFT undoes it.
    """

    name = "fft"
    attributes = {"fft_type": Attribute(AttrType.WORD), "fft_length": Attribute(AttrType.INTS)}
    arity = 1

    def infer(self, operand: Shape, *, fft_type: str, fft_length: tuple[int, ...]) -> Shape:
        if fft_type not in _REFERENCES:
            raise self.error(f"fft_type must be one of {', '.join(_REFERENCES)}, got {fft_type}")
        types = (F32, F64) if fft_type == "RFFT" else (C64, C128)
        if operand.type not in types:
            raise self.error(f"{fft_type} takes {types[0]} or {types[1]}, got {operand}")
        if not 1 <= len(fft_length) <= operand.rank:
            raise self.error(f"fft_length={fft_length} needs 1 to rank lengths for {operand}")
        signal = (*operand.dims[: -len(fft_length)], *fft_length)
        half = (*signal[:-1], signal[-1] and signal[-1] // 2 + 1)
        expected = half if fft_type == "IRFFT" else signal
        if operand.dims != expected:
            raise self.error(
                f"{fft_type} with fft_length={fft_length} takes the dimensions {expected}, "
                f"got {operand}"
            )
        if fft_type == "RFFT":
            return Shape(complex_type(operand.type), half)
        return Shape(operand.type.real, signal) if fft_type == "IRFFT" else operand

    def evaluate(self, run: Evaluation, instruction: Instruction, operand: Array) -> HostValue:
        shape, lengths = instruction.shape, instruction["fft_length"]
        if not shape.size:
            return np.zeros(shape.dims, shape.dtype)
        wide = operand.astype(np.result_type(operand, np.float64))
        transform = _REFERENCES[instruction["fft_type"]]
        return transform(wide, lengths, range(-len(lengths), 0)).astype(shape.dtype)

    def cost(self, instruction: Instruction, cost_of: Callable[[Computation], Cost]) -> Cost:
        levels = 1
        for length in instruction["fft_length"]:
            levels *= max(length.bit_length() - 1, 0)
        return Cost(flop_count=8 * levels * instruction.operands[0].shape.size)

    def expand(self, instruction: Instruction) -> Instruction:
        [x] = instruction.operands
        return expand_fft(x, instruction["fft_type"], instruction["fft_length"], instruction.shape)

    def gradient(self, instruction: Instruction, cotangent: Instruction, wanted: Mask) -> Gradients:
        kind, lengths = instruction["fft_type"], instruction["fft_length"]
        if kind in ("FFT", "IFFT"):  # their matrices are symmetric
            return [instruction.clone([cotangent])]
        [x] = instruction.operands
        if kind == "RFFT":
            missing = x.shape.dims[-1] - cotangent.shape.dims[-1]
            whole = padded(cotangent, 0, [(0, 0)] * (x.shape.rank - 1) + [(0, missing)])
            return [real(instruction.clone([whole], fft_type="FFT"))]
        # A frequency counts twice unless it is its own mirror image.
        times = np.where(2 * np.arange(x.shape.dims[-1]) % max(lengths[-1], 1), 2, 1)
        weights = literal((times / max(math.prod(lengths), 1)).astype(x.shape.dtype))
        spectrum = conjugated(instruction.clone([cotangent], fft_type="RFFT"))
        return [spectrum * broadcast_to(weights, x.shape.dims, [x.shape.rank - 1])]


fft = Fft()
