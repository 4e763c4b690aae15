"""Compile an array program once and run it on many worker processes."""

# Names load on first use, so that a worker or `replica --help` imports no compiler. To export a
# name, import it under TYPE_CHECKING and add it to `__all__`: those imports are the lazy table.

from typing import TYPE_CHECKING

from replica._exports import lazy_exports
from replica._shadowing import refuse_shadowed_packages

__version__ = "0.2.0.dev0"

refuse_shadowed_packages()

if TYPE_CHECKING:
    from compiler.builder import Builder
    from compiler.errors import (
        DeadlineExceededError,
        DeadlockError,
        FailedPreconditionError,
        InvalidArgumentError,
        NotFoundError,
        ReplicaError,
        ReplicaLostError,
        ResourceExhaustedError,
        UnimplementedError,
    )
    from compiler.hlo.channel import ChannelHandle, ChannelKind
    from compiler.hlo.instruction import Computation, Instruction
    from compiler.hlo.shape import ProgramShape, Shape
    from compiler.numpy_errors import (
        DomainError,
        IntegerOverflowError,
        LinAlgError,
        OutOfRangeError,
    )
    from compiler.options import CompileOptions
    from compiler.text.parser import parse_hlo
    from placer.assignment import DeviceAssignment
    from placer.topology import Topology
    from replica import jax as jax  # not in `__all__`, as it needs an extra
    from replica import nn, random, xla_client
    from replica.api import Client
    from replica.client.buffers.global_data import GlobalData
    from replica.client.handles import Device, DeviceHandle, ExecutionOptions
    from replica.client.inspection.profile import ComputationStats, ExecutionProfile, StepProfile
    from replica.client.inspection.snapshot import ReplicaRecord, Snapshot, load_snapshot
    from replica.client.inspection.status import ClusterStatus, DeviceStatus
    from replica.client.running.executable import Executable, MemoryNeeds
    from replica.client.running.preparation import ComputationInstance
    from replica.data.dataset import Dataset
    from replica.faults import Crash, Fault, Partition, Pause, SlowLink, SlowReplica
    from replica.frontend.collectives import (
        all_gather,
        all_to_all,
        pmax,
        pmean,
        pmin,
        ppermute,
        psum,
        reduce_scatter,
        replica_count,
        replica_id,
    )
    from replica.frontend.feeds import infeed, outfeed
    from replica.frontend.tracer.array import Traced
    from replica.frontend.tracer.operands import asarray
    from replica.frontend.tracer.scope import PrecisionWarning
    from replica.frontend.transforms.control import cond, scan, while_loop
    from replica.frontend.transforms.gradients import grad, stop_gradient, value_and_grad
    from replica.frontend.transforms.jit import jit
    from replica.launchers.local.cluster import local_cluster
    from replica.launchers.local.fault_injection import inject_faults
    from replica.launchers.remote.client import connect
    from replica.launchers.remote.on_ray import ray_cluster
    from replica.simulator.cluster.client import SimulatedClient, simulated_cluster
    from replica.simulator.predict.calibration import calibrate
    from replica.simulator.predict.forecast import Forecast, Prediction
    from replica.simulator.predict.prediction import simulate
    from replica.training.outputs import Stretch
    from replica.training.per_replica import PerReplica
    from replica.trees import tree_leaves, tree_map
else:
    __getattr__, __dir__ = lazy_exports(globals(), optional=["jax"])

__all__ = [
    "Builder",
    "ChannelHandle",
    "ChannelKind",
    "Client",
    "ClusterStatus",
    "CompileOptions",
    "Computation",
    "ComputationInstance",
    "ComputationStats",
    "Crash",
    "Dataset",
    "DeadlineExceededError",
    "DeadlockError",
    "Device",
    "DeviceAssignment",
    "DeviceHandle",
    "DeviceStatus",
    "DomainError",
    "Executable",
    "ExecutionOptions",
    "ExecutionProfile",
    "FailedPreconditionError",
    "Fault",
    "Forecast",
    "GlobalData",
    "Instruction",
    "IntegerOverflowError",
    "InvalidArgumentError",
    "LinAlgError",
    "MemoryNeeds",
    "NotFoundError",
    "OutOfRangeError",
    "Partition",
    "Pause",
    "PerReplica",
    "PrecisionWarning",
    "Prediction",
    "ProgramShape",
    "ReplicaError",
    "ReplicaLostError",
    "ReplicaRecord",
    "ResourceExhaustedError",
    "Shape",
    "SimulatedClient",
    "SlowLink",
    "SlowReplica",
    "Snapshot",
    "StepProfile",
    "Stretch",
    "Topology",
    "Traced",
    "UnimplementedError",
    "all_gather",
    "all_to_all",
    "asarray",
    "calibrate",
    "cond",
    "connect",
    "grad",
    "infeed",
    "inject_faults",
    "jit",
    "load_snapshot",
    "local_cluster",
    "nn",
    "outfeed",
    "parse_hlo",
    "pmax",
    "pmean",
    "pmin",
    "ppermute",
    "psum",
    "random",
    "ray_cluster",
    "reduce_scatter",
    "replica_count",
    "replica_id",
    "scan",
    "simulate",
    "simulated_cluster",
    "stop_gradient",
    "tree_leaves",
    "tree_map",
    "value_and_grad",
    "while_loop",
    "xla_client",
]
