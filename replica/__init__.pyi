# The public names. Type checkers read this file, and `lazy_loader` reads it at run time.
# isort: skip_file

from . import jax as jax, nn as nn, numpy as numpy, random as random, xla_client as xla_client
from ._reexports import (
    Builder as Builder,
    ChannelHandle as ChannelHandle,
    ChannelKind as ChannelKind,
    CompileOptions as CompileOptions,
    Computation as Computation,
    DeadlineExceededError as DeadlineExceededError,
    DeadlockError as DeadlockError,
    DeviceAssignment as DeviceAssignment,
    DomainError as DomainError,
    FailedPreconditionError as FailedPreconditionError,
    Instruction as Instruction,
    IntegerOverflowError as IntegerOverflowError,
    InvalidArgumentError as InvalidArgumentError,
    LinAlgError as LinAlgError,
    NotFoundError as NotFoundError,
    OutOfRangeError as OutOfRangeError,
    ProgramShape as ProgramShape,
    ReplicaError as ReplicaError,
    ReplicaLostError as ReplicaLostError,
    ResourceExhaustedError as ResourceExhaustedError,
    Shape as Shape,
    Topology as Topology,
    UnimplementedError as UnimplementedError,
    parse_hlo as parse_hlo,
)
from .api import Client as Client
from .client.buffers.global_data import GlobalData as GlobalData
from .client.devices.cluster import (
    Device as Device,
    DeviceHandle as DeviceHandle,
)
from .client.inspection.profile import (
    ComputationStats as ComputationStats,
    ExecutionProfile as ExecutionProfile,
    StepProfile as StepProfile,
)
from .client.inspection.snapshot import (
    ReplicaRecord as ReplicaRecord,
    Snapshot as Snapshot,
    load_snapshot as load_snapshot,
)
from .client.devices.cluster import ClusterStatus as ClusterStatus, DeviceStatus as DeviceStatus
from .client.running.executable import Executable as Executable, MemoryNeeds as MemoryNeeds
from .client.running.preparation import (
    ComputationInstance as ComputationInstance,
    ExecutionOptions as ExecutionOptions,
)
from .data.dataset import Dataset as Dataset
from .data.ragged import Ragged as Ragged
from .faults import (
    Crash as Crash,
    Fault as Fault,
    Partition as Partition,
    Pause as Pause,
    SlowLink as SlowLink,
    SlowReplica as SlowReplica,
)
from .frontend.communication import (
    all_gather as all_gather,
    all_to_all as all_to_all,
    broadcast as broadcast,
    pmax as pmax,
    pmean as pmean,
    pmin as pmin,
    ppermute as ppermute,
    psum as psum,
    reduce_scatter as reduce_scatter,
    replica_count as replica_count,
    replica_id as replica_id,
    scatter as scatter,
)
from .frontend.communication import infeed as infeed, outfeed as outfeed
from .dispatch.on_cluster import ShardedArray as ShardedArray
from .frontend.printing import debug_print as debug_print
from .frontend.tracer.array import Traced as Traced
from .frontend.tracer.loops.rolling import UnrollWarning as UnrollWarning
from .frontend.tracer.operands import asarray as asarray
from .frontend.tracer.scope import PrecisionWarning as PrecisionWarning
from .frontend.transforms.control import (
    cond as cond,
    fori_loop as fori_loop,
    scan as scan,
    while_loop as while_loop,
)
from .frontend.transforms.derivatives import (
    hessian as hessian,
    jacobian as jacobian,
    jvp as jvp,
    vjp as vjp,
)
from .frontend.transforms.gradients import (
    grad as grad,
    stop_gradient as stop_gradient,
    value_and_grad as value_and_grad,
)
from .frontend.transforms.jit import jit as jit
from .frontend.transforms.vmap import vmap as vmap
from .launchers.local.cluster import local_cluster as local_cluster
from .launchers.local.fault_injection import inject_faults as inject_faults
from .launchers.remote.client import connect as connect
from .launchers.remote.on_ray import ray_cluster as ray_cluster
from .simulator.cluster.client import (
    SimulatedClient as SimulatedClient,
    simulated_cluster as simulated_cluster,
)
from .simulator.planning.planner import plan as plan
from .simulator.planning.rows import Plan as Plan, PlanRow as PlanRow
from .simulator.predict.calibration import calibrate as calibrate
from .simulator.predict.forecast import Forecast as Forecast, Prediction as Prediction
from .simulator.predict.prediction import simulate as simulate
from .training.outputs import Stretch as Stretch
from .training.state import PerReplica as PerReplica
from .training.user_code import Stop as Stop
from .trees import tree_leaves as tree_leaves, tree_map as tree_map

__version__: str
