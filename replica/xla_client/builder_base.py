"""The 2018 builder's state: its metadata, and its first error, which is deferred to `Build`."""

from __future__ import annotations

import functools
import itertools
import os
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

from compiler.builder import Builder
from compiler.builder.core import labelled
from compiler.errors import InvalidArgumentError, ReplicaError
from compiler.evaluator import is_constant
from compiler.hlo import shape as hlo
from compiler.hlo.instruction import Instruction, Source, computation_cost
from replica.client.inspection.profile import ComputationStats
from replica.xla_client import xla_data_pb2
from replica.xla_client.computation import SERVICE, LocalComputation, hlo_of
from replica.xla_client.shapes import Shape, from_hlo

Handle: TypeAlias = Instruction
BuilderT = TypeVar("BuilderT", bound="BuilderBase")


class OpMetadata(NamedTuple):
    """The type, name and source line with which operations are labelled."""

    op_type: str | None = None
    op_name: str | None = None
    source_file: str | None = None
    source_line: int | None = None


def OpMetadataToProto(pyobj: OpMetadata) -> xla_data_pb2.OpMetadata:
    """Converts to `xla_data_pb2.OpMetadata`, leaving out the fields that are None."""
    fields = {name: getattr(pyobj, name) for name in OpMetadata._fields}
    return xla_data_pb2.OpMetadata(**{k: v for k, v in fields.items() if v is not None})


def CurrentSourceInfoMetadata(
    op_type: str | None = None, op_name: str | None = None, skip_frames: int = 1
) -> OpMetadata:
    """Metadata with the base name of the caller's file, and its line."""
    frame = sys._getframe(skip_frames)
    return OpMetadata(op_type, op_name, os.path.basename(frame.f_code.co_filename), frame.f_lineno)


def shape_of(operand: Instruction) -> hlo.Shape:
    if not isinstance(operand, Instruction):
        raise InvalidArgumentError(f"expected the handle of an operation, got {operand!r}")
    return operand.shape


class _Failed:
    """The handle of an operation that could not be added."""


def defers_errors(cls: type[BuilderT]) -> type[BuilderT]:
    """Makes each public method label its operations with the caller's line, and keep its error."""
    for name, method in vars(cls).items():
        if not name.startswith("_"):
            setattr(cls, name, _defer_error(method))
    return cls


def _defer_error(method: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(method)
    def recording(self: BuilderBase, /, *arguments: Any, **keywords: Any) -> Any:
        caller = sys._getframe(1)
        source = self._metadata or Source(caller.f_code.co_filename, caller.f_lineno)
        if self._error is None:
            try:
                with labelled(self._builder, source):
                    return method(self, *arguments, **keywords)
            except ReplicaError as error:
                self._error = error
        return None if method.__name__ == "Outfeed" else _Failed()

    return recording


class BuilderBase:
    """The methods of `ComputationBuilder` that add no operation."""

    def __init__(self, name: str | bytes) -> None:
        SERVICE.create()
        self._builder = Builder(name.decode() if isinstance(name, bytes) else name)
        self._metadata: Source | None = None
        self._error: ReplicaError | None = None
        self._parameter_numbers = itertools.count()

    def __repr__(self) -> str:
        failure = f", failed: {self._error}" if self._error else ""
        return f"<xla_client.ComputationBuilder {self._builder.name}{failure}>"

    def _raise_first_error(self) -> None:
        if self._error is not None:
            raise self._error

    def Build(self) -> LocalComputation:
        """An uncompiled computation, whose result is the last operation but for outfeeds."""
        self._raise_first_error()
        return LocalComputation(self._builder.build())

    def SetOpMetadata(self, op_metadata: OpMetadata) -> None:
        """Labels the operations added from now on."""
        given = OpMetadataToProto(op_metadata)
        self._metadata = Source(given.source_file, given.source_line, given.op_name, given.op_type)

    def ClearOpMetadata(self) -> None:
        """Goes back to labelling operations with their caller's file and line."""
        self._metadata = None

    def GetShape(self, operand: Handle) -> Shape:
        """The shape of an operation's value, without a layout."""
        self._raise_first_error()
        return from_hlo(shape_of(operand))

    def GetReturnValueShape(self) -> Shape:
        """The shape of the result so far."""
        return from_hlo(hlo_of(self.Build()).root.shape)

    def IsConstant(self, operand: Handle, num_parameters: int = 0) -> bool:
        """Whether a value is fixed once the first `num_parameters` parameters are."""
        self._raise_first_error()
        return is_constant(operand, num_parameters)

    def GetComputationStats(self) -> ComputationStats:
        """The `flop_count` and `transcendental_count` of the computation so far."""
        cost = computation_cost(hlo_of(self.Build()))
        return ComputationStats(cost.flop_count, cost.transcendental_count)
