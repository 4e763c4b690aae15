"""The public names that other packages define, as `lazy_loader` reaches only submodules."""
# isort: skip_file

from compiler.builder import Builder as Builder
from compiler.errors import (
    DeadlineExceededError as DeadlineExceededError,
    DeadlockError as DeadlockError,
    FailedPreconditionError as FailedPreconditionError,
    InvalidArgumentError as InvalidArgumentError,
    NotFoundError as NotFoundError,
    ReplicaError as ReplicaError,
    ReplicaLostError as ReplicaLostError,
    ResourceExhaustedError as ResourceExhaustedError,
    UnimplementedError as UnimplementedError,
)
from compiler.hlo.channel import ChannelHandle as ChannelHandle, ChannelKind as ChannelKind
from compiler.hlo.instruction import Computation as Computation, Instruction as Instruction
from compiler.hlo.shape import ProgramShape as ProgramShape, Shape as Shape
from compiler.numpy_errors import (
    DomainError as DomainError,
    IntegerOverflowError as IntegerOverflowError,
    LinAlgError as LinAlgError,
    OutOfRangeError as OutOfRangeError,
)
from compiler.options import CompileOptions as CompileOptions
from compiler.text.parser import parse_hlo as parse_hlo
from placer.assignment import DeviceAssignment as DeviceAssignment
from placer.topology import Topology as Topology
