"""The three batch-norm opcodes, which are shorthand for sums and elementwise arithmetic."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from compiler.hlo.attributes import Attribute, AttrType
from compiler.hlo.instruction import Instruction, Op
from compiler.hlo.shape import Shape
from compiler.ops.checks import listed, only_axis
from compiler.ops.elementwise import converted, rsqrt
from compiler.ops.structure import broadcast_to, pack_results, summed


class _Features:
    """Sums and broadcasts between an array and vectors with one element for each feature."""

    def __init__(self, instruction: Instruction) -> None:
        self._dims = instruction.operands[0].shape.dims
        self._axis: int = instruction["feature_index"]
        self._epsilon: float = instruction["epsilon"]
        self._others = [d for d in range(len(self._dims)) if d != self._axis]
        self.count = math.prod(self._dims[d] for d in self._others)

    def broadcast(self, vector: Instruction) -> Instruction:
        return broadcast_to(vector, self._dims, (self._axis,))

    def total(self, x: Instruction) -> Instruction:
        return summed(x, self._others)

    def inverse_deviation(self, variance: Instruction) -> Instruction:
        return rsqrt(variance + self._epsilon)

    def normalise(
        self, centred: Instruction, scale: Instruction, offset: Instruction, variance: Instruction
    ) -> Instruction:
        gain = scale * self.inverse_deviation(variance)
        return centred * self.broadcast(gain) + self.broadcast(offset)


class BatchNorm(Op):
    """The base of the batch-norm ops. Half floats are computed in f32, and rounded once."""

    attributes = {"epsilon": Attribute(AttrType.FLOAT), "feature_index": Attribute(AttrType.INT)}

    def expand(self, instruction: Instruction) -> Instruction:
        wide = [converted(x, x.shape.type.arithmetic) for x in instruction.operands]
        values = self.formula(_Features(instruction), *wide)
        results = [converted(x, leaf.type) for x, leaf in zip(values, instruction.shape.leaves())]
        return pack_results(instruction.shape, results)

    def formula(self, features: _Features, *operands: Instruction) -> Sequence[Instruction]:
        raise NotImplementedError

    def infer(self, x: Shape, *vectors: Shape, epsilon: float, feature_index: int) -> Shape:
        """Gives the shape of `x` and of two vectors. The vectors may be f32 for a half `x`."""
        count = x.dims[only_axis(self, (feature_index,), x)]
        fitting = {Shape(type, (count,)) for type in (x.type, x.type.arithmetic)}
        if not x.type.is_float or not fitting.issuperset(vectors):
            raise self.error(
                f"takes floats, and vectors of their type for the {count} features of {x}, "
                f"got {listed(vectors)}"
            )
        return Shape.tuple_of(x, vectors[0], vectors[0])


class BatchNormTraining(BatchNorm):
    """From (x, scale, offset), gives (normalised x, each feature's mean, its variance)."""

    name = "batch-norm-training"
    arity = 3

    def formula(self, features: _Features, *operands: Instruction) -> Sequence[Instruction]:
        x, scale, offset = operands
        mean = features.total(x) / features.count
        centred = x - features.broadcast(mean)
        variance = features.total(centred * centred) / features.count
        return features.normalise(centred, scale, offset, variance), mean, variance


class BatchNormInference(BatchNorm):
    """From (x, scale, offset, mean, variance), gives x normalised by those statistics."""

    name = "batch-norm-inference"
    arity = 5

    def infer(self, x: Shape, *vectors: Shape, **attributes: Any) -> Shape:
        return super().infer(x, *vectors, **attributes).elements[0]

    def formula(self, features: _Features, *operands: Instruction) -> Sequence[Instruction]:
        x, scale, offset, mean, variance = operands
        return [features.normalise(x - features.broadcast(mean), scale, offset, variance)]


class BatchNormGrad(BatchNorm):
    """From (x, scale, mean, variance, cotangent), gives the gradients of x, scale and offset."""

    name = "batch-norm-grad"
    arity = 5

    def infer(self, x: Shape, *others: Shape, **attributes: Any) -> Shape:
        result = super().infer(x, *others[:-1], **attributes)
        if others[-1] != x:
            raise self.error(f"the output's gradient must be {x}, got {others[-1]}")
        return result

    def formula(self, features: _Features, *operands: Instruction) -> Sequence[Instruction]:
        x, scale, mean, variance, gradient = operands
        inverse = features.inverse_deviation(variance)
        unit = (x - features.broadcast(mean)) * features.broadcast(inverse)
        of_offset, of_scale = features.total(gradient), features.total(gradient * unit)
        explained = features.broadcast(of_offset) + unit * features.broadcast(of_scale)
        of_x = features.broadcast(scale * inverse) * (gradient - explained / features.count)
        return of_x, of_scale, of_offset


batch_norm_training = BatchNormTraining()
batch_norm_inference = BatchNormInference()
batch_norm_grad = BatchNormGrad()
