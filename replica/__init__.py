"""Compile an array program once and run it on many worker processes."""

# Names load on first use, so that a worker or `replica --help` imports no compiler. To export a
# name, import it under TYPE_CHECKING and add it to `__all__`: those imports are the lazy table.

from typing import TYPE_CHECKING

from replica._exports import lazy_exports
from replica._shadowing import refuse_shadowed_packages

__version__ = "0.1.0"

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
    from compiler.options import CompileOptions
    from compiler.text.parser import parse_hlo
    from placer.assignment import DeviceAssignment
else:
    __getattr__, __dir__ = lazy_exports(globals())

__all__ = [
    "Builder",
    "ChannelHandle",
    "ChannelKind",
    "CompileOptions",
    "Computation",
    "DeadlineExceededError",
    "DeadlockError",
    "DeviceAssignment",
    "FailedPreconditionError",
    "Instruction",
    "InvalidArgumentError",
    "NotFoundError",
    "ProgramShape",
    "ReplicaError",
    "ReplicaLostError",
    "ResourceExhaustedError",
    "Shape",
    "UnimplementedError",
    "parse_hlo",
]
