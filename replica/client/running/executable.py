"""Compiled programs, loaded on every worker for as long as something refers to them."""

from __future__ import annotations

import itertools
import logging
import threading
import weakref
from collections import deque
from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, NamedTuple, TypeAlias

from compiler.errors import (
    InvalidArgumentError,
    ReplicaError,
    ResourceExhaustedError,
)
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import ProgramShape, Shape
from compiler.lir.target import Target
from compiler.options import CompileOptions
from compiler.runtime.abi import Entry
from compiler.runtime.cache import Cache
from compiler.runtime.host_calls import find_callback, run_callback
from compiler.runtime.program import Program
from replica.client.buffers.global_data import ValueLayout, form_of
from replica.client.buffers.host_values import exact_host_value
from replica.client.devices.logical_device import DeviceEpoch
from replica.client.devices.queue_uses import queue_uses
from replica.client.session import Session
from replica.protocol import messages, packing
from replica.protocol.link import Link
from replica.protocol.messages import Failure

HostFunction: TypeAlias = Callable[..., Any]

_log = logging.getLogger("replica.client")

MAX_EXECUTABLES = 1 << 16  # alive at once


class Signature(NamedTuple):
    """What an executable takes and gives on one set of workers."""

    residence: DeviceEpoch
    parameters: list[ValueLayout]
    keys: list[str]
    result: ValueLayout
    events: int  # the heap offset of its ring, or -1 if it is not traced


@dataclass(frozen=True)
class MemoryNeeds:
    """The bytes that a run takes on each replica. `scratch` is for each of its threads."""

    arguments: int
    result: int
    temporaries: int
    scratch: int
    constants: int


def _memory_needs(program: Program) -> MemoryNeeds:
    return MemoryNeeds(
        arguments=sum(shape.nbytes for shape in program.parameters),
        result=program.result.nbytes,
        temporaries=program.temporary_bytes,
        scratch=program.scratch_bytes,
        constants=len(program.constants),
    )


class Executable:
    """A computation compiled for all replicas of one client. Dropping it unloads it.

    Attributes:
        computation: As it was given.
        options: Those that it was compiled with.
    """

    def __init__(
        self,
        session: Session,
        slot: int,
        computation: Computation,
        program: Program,
        options: CompileOptions,
        callbacks: Sequence[HostFunction],
    ) -> None:
        self.computation, self._program, self.options = computation, program, options
        self._session, self._slot, self._callbacks = session, slot, tuple(callbacks)
        self._signatures: dict[int, Signature] = {}  # by device handle
        self._queues = queue_uses(program)
        self._relaid: dict[Shape, Executable] = {}  # by result layout
        self._handle = (options.device_ordinal or 0) // program.replicas
        # Only the coordinator can route channels, and only it brings back a recording.
        linked = _channels(program, Entry.SEND) or _channels(program, Entry.RECEIVE)
        self._is_direct = not (linked or options.profile or options.snapshot)

    @property
    def program_shape(self) -> ProgramShape:
        """With the layouts in which it takes its arguments and gives its result."""
        return ProgramShape(self._program.parameters, self._program.result)

    @property
    def memory(self) -> MemoryNeeds:
        """What a run takes on each replica, which is all planned when compiling."""
        return _memory_needs(self._program)

    def __repr__(self) -> str:
        return f"<Executable {self.computation.name}: {self.program_shape}>"

    def __reduce__(self) -> Any:
        raise InvalidArgumentError(f"{self} cannot be copied or pickled; compile it again")

    def _signature(self, residence: DeviceEpoch) -> Signature:
        signature = self._signatures.get(residence.device.handle)
        if signature is None or signature.residence is not residence:
            shapes = (*self._program.parameters, self._program.result)
            *forms, result = (form_of(residence, (s,) * self._program.replicas) for s in shapes)
            events = self._session.timeline.follow(self, residence) if self.options.trace else -1
            signature = Signature(residence, forms, [form.key for form in forms], result, events)
            self._signatures[residence.device.handle] = signature
        return signature


def program_of(executable: Executable) -> Program:
    """The compiled code of an executable, with its tables."""
    return executable._program


def callbacks_of(executable: Executable) -> tuple[HostFunction, ...]:
    return executable._callbacks


def default_handle(executable: Executable) -> int:
    """The number of the device handle that it runs on when given none."""
    return executable._handle


class Loader:
    """Compiles for one cluster, and answers its programs' calls to the client's functions."""

    def __init__(
        self, session: Session, replicas: int, target: Target, threads: int, capacity: int
    ) -> None:
        self._session, self._replicas, self._target = session, replicas, target
        self._threads, self._capacity = threads, capacity
        self._cache = Cache.default()
        self._loaded = weakref.WeakValueDictionary[int, Executable]()
        self._new_slots, self._free_slots = itertools.count(), deque[int]()
        session.listeners[messages.Callback] = self._on_callback

    def compile(
        self,
        computation: Computation,
        argument_shapes: Sequence[Shape] | None,
        options: CompileOptions,
        callbacks: Sequence[HostFunction],
    ) -> Executable:
        program = self.generate(computation, argument_shapes, options, self._target)
        return self.load(computation, program, options, callbacks)

    def generate(
        self,
        computation: Computation,
        argument_shapes: Sequence[Shape] | None,
        options: CompileOptions,
        target: Target,
    ) -> Program:
        from compiler.pipeline import compile_program  # not paid for by a client's start

        return compile_program(
            computation,
            replicas=self._replicas,
            options=replace(options, profile=True) if self._session.link.is_simulated else options,
            argument_shapes=argument_shapes,
            target=target,
            cache=self._cache,
        )

    def load(
        self,
        computation: Computation,
        program: Program,
        options: CompileOptions,
        callbacks: Sequence[HostFunction],
    ) -> Executable:
        self._check_memory(program)
        for site in program.sites:
            if site.callback is not None:
                find_callback(site, callbacks)
        slot = self._take_slot()
        executable = Executable(self._session, slot, computation, program, options, callbacks)
        self._loaded[slot] = executable
        weakref.finalize(executable, _unload, self._session.link, slot, self._free_slots)
        _log.debug("compiled %s; loading %d bytes of code", executable, len(program.object_code))
        channels = _channels(program, Entry.SEND), _channels(program, Entry.RECEIVE)
        self._session.call(messages.Load, slot, program.to_bytes(), *channels, options.snapshot)
        return executable

    def with_result_layout(self, executable: Executable, layout: Shape) -> Executable:
        layout = packing.laid_out(executable._program.result, layout)
        if layout == executable._program.result:
            return executable
        if layout not in executable._relaid:
            executable._relaid[layout] = self.compile(
                executable.computation,
                executable._program.parameters,
                replace(executable.options, result_layout=layout),
                executable._callbacks,
            )
        return executable._relaid[layout]

    def _take_slot(self) -> int:
        try:
            return self._free_slots.pop()
        except IndexError:
            if (slot := next(self._new_slots)) < MAX_EXECUTABLES:
                return slot
        raise ResourceExhaustedError(
            f"a client can have {MAX_EXECUTABLES:,} executables at once; drop some"
        )

    def _check_memory(self, program: Program) -> None:
        needs = asdict(_memory_needs(program))
        needs["scratch"] *= self._threads
        if sum(needs.values()) > self._capacity:
            parts = ", ".join(f"{size:,} for its {part}" for part, size in needs.items() if size)
            raise ResourceExhaustedError(
                f"{program.name} needs {sum(needs.values()):,} bytes of memory on each replica "
                f"({parts}), but each has {self._capacity:,}"
            )

    def _on_callback(self, call: messages.Callback) -> None:
        # Looked up now: once its run is stopped, the slot may be given to another program.
        if executable := self._loaded.get(call.slot):
            link = self._session.link
            self._session.callbacks.submit(lambda: link.send(self._call_back(executable, call)))

    def _call_back(
        self, executable: Executable, call: messages.Callback
    ) -> messages.CallbackResult:
        self._session.called_back = (threading.get_ident(), call.device)
        try:
            site = executable._program.sites[call.site]
            operands = packing.arrays_of(call.operands, site.operands)
            results = run_callback(site, operands, executable._callbacks, exact_host_value)
        except BaseException as error:
            _log.debug("a callback raised", exc_info=True)
            failure = ReplicaError(f"the callback raised {type(error).__name__}: {error}")
            return messages.CallbackResult(call.device, call.number, failure=Failure.of(failure))
        finally:
            self._session.called_back = None
        return messages.CallbackResult(call.device, call.number, results)


def _unload(link: Link, slot: int, free_slots: deque[int]) -> None:
    link.send(messages.Unload(slot))
    free_slots.append(slot)


def _channels(program: Program, entry: Entry) -> tuple[int, ...]:
    return tuple({s.channel: 0 for s in program.sites if s.entry is entry and not s.with_host})
