"""The ops that tell a replica which one it is."""

from __future__ import annotations

import numpy as np

from compiler.hlo.instruction import Evaluation, Instruction
from compiler.hlo.shape import Shape
from compiler.hlo.types import U32
from compiler.hlo.values import HostValue
from compiler.ops.traits import CustomKernel, KernelBuilder
from compiler.runtime import abi


class ReplicaId(CustomKernel):
    """Gives the number of the replica that runs it, as u32."""

    name = "replica-id"
    arity = 0
    constant_foldable = False

    def infer(self) -> Shape:
        return Shape(U32)

    def evaluate(self, run: Evaluation, instruction: Instruction) -> HostValue:
        return np.array(run.replica, np.uint32)

    def emit(self, instruction: Instruction, work: KernelBuilder) -> None:
        work.result()[()] = work.runtime[abi.word("replica")].cast(U32)


class PartitionId(ReplicaId):
    """Gives the number of the partition that runs it, as u32. Partitions run as replicas."""

    name = "partition-id"


replica_id = ReplicaId()
partition_id = PartitionId()
