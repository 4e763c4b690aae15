"""Runs a module on XLA:CPU through jaxlib, for comparison."""

import os
from collections.abc import Sequence
from typing import Any

import numpy as np

from compiler.errors import FailedPreconditionError, UnimplementedError
from compiler.hlo.instruction import Computation, Instruction
from compiler.hlo.rewrite import rewrite
from compiler.hlo.types import Array
from compiler.ops.communication.replica_ids import partition_id, replica_id
from compiler.ops.control import call, fusion
from compiler.ops.custom_calls.record import TOP_K, custom_call
from compiler.ops.no_ops import bitcast, copy
from compiler.spmd.partition import Partitioned


class XlaRun:
    """The program, compiled by XLA, with its arguments on XLA's devices.

    XLA gets the file's own text where it can. It cannot compile an optimised dump again, so that,
    like a partitioned one, reaches it as one replica's program, printed by us.
    """

    def __init__(self, program: Partitioned, text: str, shards: Sequence[Array]) -> None:
        import jax

        if not _runs_as_written(program):
            text = _undo_optimisation(program.computation).as_hlo_text()
        devices = jax.devices()[: program.replicas]
        self._executable = _compile(text, devices)
        mesh = jax.sharding.Mesh(np.array(devices), ("replica",))
        copies = jax.NamedSharding(mesh, jax.P())  # type: ignore[no-untyped-call]
        self._arguments = [
            jax.make_array_from_single_device_arrays(
                parts[0].shape, copies, list(map(jax.device_put, parts, devices))
            )
            for parts in shards
        ]

    def __call__(self) -> Any:
        results = self._executable.execute_sharded(self._arguments)
        arrays = results.disassemble_into_single_device_arrays()
        return [[shard.block_until_ready() for shard in shards] for shards in arrays]

    def stacks(self) -> list[Array]:
        """Each result, with a leading replica axis."""
        return [np.stack([np.asarray(shard) for shard in shards]) for shards in self()]


def start_xla(devices: int) -> None:
    """Sets JAX up for this process, which must not have used it yet."""
    os.environ.setdefault("JAX_PLATFORMS", "cpu")
    try:
        import jax
    except ImportError:
        raise FailedPreconditionError(
            "comparing with XLA:CPU needs JAX: pip install 'replica-runtime[jax]'"
        ) from None
    jax.config.update("jax_enable_x64", True)  # type: ignore[no-untyped-call]
    jax.config.update("jax_num_cpu_devices", devices)  # type: ignore[no-untyped-call]
    jax.numpy.linalg.inv(np.eye(2))  # starts the compiler, and has JAX load LAPACK


def _compile(text: str, devices: Sequence[Any]) -> Any:
    import jax
    from jaxlib import _jax
    from jaxlib._hlo import hlo_module_from_text

    options = _jax.CompileOptions()
    options.num_replicas = len(devices)
    try:
        proto = hlo_module_from_text(text).as_serialized_hlo_module_proto()
        module = _jax.mlir.hlo_to_stablehlo(proto)
        return devices[0].client.compile_and_load(module, _jax.DeviceList(tuple(devices)), options)
    except jax.errors.JaxRuntimeError as error:
        raise UnimplementedError(f"XLA:CPU cannot compile this program: {error}"[:1000]) from None


def _runs_as_written(program: Partitioned) -> bool:
    module, result = program.module, program.module.root.shape
    shapes = [*module.program_shape.parameters, *(result.elements if result.is_tuple else [result])]
    is_flat = all(shape.is_array for shape in shapes)
    return is_flat and program.replicas == 1 and "is_scheduled" not in module.header


def _undo_optimisation(computation: Computation) -> Computation:
    plain = rewrite(computation, _make_portable)
    for each in plain.walk():
        for instruction in each.instructions:
            instruction.annotations = {}
    return Computation(plain.name, plain.parameters, plain.root, plain.instructions)


def _make_portable(instruction: Instruction) -> Instruction | None:
    """Replaces the ops that only XLA's back end may use, and turns partitions into replicas."""
    op, operands = instruction.op, instruction.operands
    if op is fusion:
        return call(*operands, to_apply=instruction["calls"])
    if op is partition_id:
        return replica_id()
    if op in (bitcast, copy) or (op is custom_call and instruction["custom_call_target"] == TOP_K):
        return op.expand(instruction)
    if "channel_id" in op.attributes and op.attributes["channel_id"].default is None:
        of_partitions = op.attributes.keys() & {"channel_id", "use_global_device_ids"}
        return instruction.clone(operands, **{k: op.attributes[k].default for k in of_partitions})
    return None
