"""Compiled programs, loaded on every worker for as long as something refers to them."""

from __future__ import annotations

import itertools
import logging
import reprlib
import threading
import weakref
from collections import deque
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple, NoReturn, TypeAlias

from compiler import errors
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import ProgramShape, Shape
from compiler.lir.target import Target
from compiler.options import CompileOptions
from compiler.runtime.cache import Cache
from compiler.runtime.host_calls import find_callback, run_callback
from compiler.runtime.program import Program
from compiler.validation import check_index
from replica.client.buffers.global_data import Aliases
from replica.client.buffers.host_values import exact_host_value
from replica.client.devices.allocator import AllocationPlan
from replica.client.devices.cluster import Cluster
from replica.client.devices.logical_device import DeviceEpoch, LogicalDevice, ValueLayout
from replica.client.devices.queues import queue_uses
from replica.client.inspection.timeline import Timeline
from replica.protocol import messages, packing
from replica.protocol.link import Link
from replica.protocol.messages import Callback, CallbackResult, Failure
from transport.threads import running_user_code

HostFunction: TypeAlias = Callable[..., Any]

_log = logging.getLogger("replica.client")

MAX_EXECUTABLES = 1 << 16  # alive at once


class LaunchSignature(NamedTuple):
    """The layouts in which a program takes its arguments and gives its result, in one epoch."""

    epoch: DeviceEpoch
    parameters: list[ValueLayout]
    keys: list[str]  # of the parameters
    result: ValueLayout
    allocation: AllocationPlan  # of the result
    events: int  # the heap offset of its event ring, or -1 if it is not traced


@dataclass(frozen=True)
class MemoryNeeds:
    """The bytes of memory that a run takes on each replica.

    Attributes:
        arguments: For all its arguments.
        result: For its result.
        temporaries: For intermediate values, at their peak.
        scratch: For the working space of each of the replica's threads.
        constants: For the arrays that are part of the program.
    """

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
        computation: The computation as it was given, before any optimization.
        options: The options that it was compiled with.
    """

    def __init__(self, loaded: LoadedExecutable) -> None:
        self._loaded, self.computation, self.options = loaded, loaded.computation, loaded.options

    @property
    def program_shape(self) -> ProgramShape:
        """The shapes of its parameters and result, with the layouts in which it uses them."""
        return self._loaded.shape

    @property
    def memory(self) -> MemoryNeeds:
        """The memory that a run takes on each replica, all of which is planned when compiling."""
        return _memory_needs(self._loaded.code)

    def __repr__(self) -> str:
        return repr(self._loaded)

    def __reduce__(self) -> NoReturn:
        raise errors.InvalidArgumentError(f"{self} cannot be copied or pickled; compile it again")


def loaded_executable(executable: Executable) -> LoadedExecutable:
    """The inner object of an executable."""
    return executable._loaded


def computation_of(program: object) -> Computation:
    if isinstance(program, Executable):
        return program.computation
    if not isinstance(program, Computation):
        raise errors.InvalidArgumentError(
            "expected an Executable, or a Computation from Builder.build or parse_hlo, "
            f"got {reprlib.repr(program)}"
        )
    return program


class LoadedExecutable:
    """Compiled code that workers hold in `slot`, for as long as this object lives.

    Attributes:
        members: The replica of a device handle that runs each of the program's replicas.
        splits_result: Whether each leaf of its result has a block of its own, however small.
    """

    def __init__(
        self,
        loader: Loader,
        slot: int,
        computation: Computation,
        code: Program,
        options: CompileOptions,
        callbacks: Sequence[HostFunction],
        members: tuple[int, ...],
        splits_result: bool,
    ) -> None:
        self.loader, self.slot, self.computation, self.code = loader, slot, computation, code
        self.options, self.callbacks = options, tuple(callbacks)
        self.members, self.aliases = members, _aliases_by_parameter(code)
        self.splits_result = splits_result or bool(code.aliases)
        self.shape = ProgramShape(code.parameters, code.result)
        self.queue_uses = queue_uses(code)
        self.default_handle = (options.device_ordinal or 0) // loader.replicas
        # Only the coordinator can route channels, and only it brings back a recording.
        has_channels = not all(use.with_host for use in self.queue_uses)
        self.can_run_direct = not (has_channels or options.profile or options.snapshot)
        self._signatures: dict[LogicalDevice, LaunchSignature] = {}
        self._variants: dict[CompileOptions, LoadedExecutable] = {}
        self._by_donation: dict[frozenset[int], LoadedExecutable] = {}
        self._donated = frozenset(options.donate)

    def __repr__(self) -> str:
        return f"<Executable {self.computation.name}: {self.shape}>"

    def signature(self, epoch: DeviceEpoch) -> LaunchSignature:
        signature = self._signatures.get(epoch.device)
        if signature is None or signature.epoch is not epoch:
            shapes = (*self.code.parameters, self.code.result)
            *parameters, result = (epoch.layout_on(self.members, shape) for shape in shapes)
            timeline, keys = self.loader.timeline, [layout.key for layout in parameters]
            events = timeline.add_rings(self, self.code, epoch) if self.options.trace else -1
            allocation = AllocationPlan(result.sizes, shares=not self.splits_result)
            signature = LaunchSignature(epoch, parameters, keys, result, allocation, events)
            self._signatures[epoch.device] = signature
        return signature

    def with_result_layout(self, layout: Shape) -> LoadedExecutable:
        """The same computation, compiled once more for each other layout of its result."""
        layout = packing.apply_layout(self.code.result, layout)
        if layout == self.code.result:
            return self
        return self._variant(replace(self.options, result_layout=layout))

    def with_donation(self, numbers: Collection[int]) -> LoadedExecutable:
        """The same computation, compiled once more if these arguments might then be reused."""
        if self._donated.issuperset(numbers):
            return self
        if (variant := self._by_donation.get(key := frozenset(numbers))) is None:
            for number in key:
                check_index("an argument to donate", number, len(self.code.parameters))
            sizes = {leaf.nbytes for leaf in self.code.result.leaves()}
            offered = (
                leaf for n in key - self._donated for leaf in self.code.parameters[n].leaves()
            )
            if not any(leaf.nbytes in sizes for leaf in offered):
                return self
            variant = self._by_donation[key] = self._variant(replace(self.options, donate=(*key,)))
        return variant

    def _variant(self, options: CompileOptions) -> LoadedExecutable:
        if options not in self._variants:
            self._variants[options] = self.loader.compile(
                self.computation,
                self.code.parameters,
                options,
                self.callbacks,
                members=self.members,
                splits_result=self.splits_result,
            )._loaded
        return self._variants[options]


def _aliases_by_parameter(code: Program) -> Aliases:
    aliases: dict[int, list[tuple[int, int, int]]] = {}
    packings = enumerate(map(packing.packing_of, code.parameters if code.aliases else ()))
    leaves = [(number, *leaf) for number, each in packings for leaf in enumerate(each.sizes)]
    for result, argument in code.aliases:
        number, leaf, nbytes = leaves[argument]
        aliases.setdefault(number, []).append((leaf, result, nbytes))
    return aliases


def _placed_on(code: Program, members: Sequence[int]) -> Program:
    """The program with its collectives' groups renumbered. Their order, and so every sum, stays."""
    sites = (
        replace(site, groups=tuple(tuple(members[r] for r in group) for group in site.groups))
        for site in code.sites
    )
    return replace(code, sites=tuple(sites))


class Loader:
    """Compiles and loads programs for one cluster, and serves their calls to Python functions."""

    def __init__(self, cluster: Cluster, timeline: Timeline) -> None:
        self._cluster, self._session, self.timeline = cluster, cluster.session, timeline
        self.replicas, self._cache = cluster.replicas, Cache.default()
        self._loaded = weakref.WeakValueDictionary[int, LoadedExecutable]()
        self._new_slots, self._free_slots = itertools.count(), deque[int]()
        self._thread = threading.local()
        self._session.listeners[Callback] = self._on_callback

    def compile(
        self,
        computation: Computation,
        argument_shapes: Sequence[Shape] | None = None,
        options: CompileOptions | None = None,
        callbacks: Sequence[HostFunction] = (),
        *,
        members: Sequence[int] | None = None,
        splits_result: bool = False,
        code: Program | None = None,
    ) -> Executable:
        """Compiles a program, unless its `code` is given, and loads it. See `LoadedExecutable`."""
        self._session.check_open()
        options = options or CompileOptions()
        if options.device_ordinal is not None:
            usable = len(self._cluster.handles) * self._cluster.replicas
            check_index("the device ordinal", options.device_ordinal, usable)
        members = self._cluster.check_members(members)
        target = self._cluster.target
        code = code or self.generate(computation, argument_shapes, options, target, len(members))
        return self.load(computation, code, options, callbacks, members, splits_result)

    def generate(
        self,
        computation: Computation,
        argument_shapes: Sequence[Shape] | None,
        options: CompileOptions,
        target: Target,
        replicas: int,
    ) -> Program:
        from compiler.pipeline import compile_program  # on first use, to keep start-up short

        return compile_program(
            computation,
            replicas=replicas,
            options=replace(options, profile=True) if self._session.link.is_simulated else options,
            argument_shapes=argument_shapes,
            target=target,
            cache=self._cache,
        )

    def load(
        self,
        computation: Computation,
        code: Program,
        options: CompileOptions,
        callbacks: Sequence[HostFunction],
        members: tuple[int, ...] = (),
        splits_result: bool = False,
    ) -> Executable:
        needed = self._check_memory(code)
        members = members or self._cluster.everybody
        for site in code.sites:
            if site.callback is not None:
                find_callback(site, callbacks)
        slot = self._take_slot()
        loaded = LoadedExecutable(
            self, slot, computation, code, options, callbacks, members, splits_result
        )
        self._loaded[slot] = loaded
        weakref.finalize(loaded, _unload, self._session.link, slot, self._free_slots)
        _log.debug("compiled %s; loading %d bytes of code", loaded, len(code.object_code))
        sends = tuple(use.name for use in loaded.queue_uses if not (use.with_host or use.reads))
        receives = tuple(use.name for use in loaded.queue_uses if use.reads and not use.with_host)
        chosen = () if members == self._cluster.everybody else members
        program = (_placed_on(code, members) if chosen else code).to_bytes()
        details = sends, receives, options.snapshot, chosen, code.target, needed
        self._session.call(messages.Load, slot, program, *details)
        return Executable(loaded)

    @property
    def calling_device(self) -> int | None:
        """The ordinal of the device whose callback this thread is running, if it is in one."""
        return getattr(self._thread, "calling_device", None)

    def refuse_reentry(self, device: LogicalDevice) -> None:
        if (ordinal := self.calling_device) is not None and ordinal in device.ordinals:
            raise errors.FailedPreconditionError(
                f"a callback cannot start a run on device handle {device.handle}, "
                "whose program is waiting for that callback"
            )

    def _take_slot(self) -> int:
        try:
            return self._free_slots.pop()
        except IndexError:
            if (slot := next(self._new_slots)) < MAX_EXECUTABLES:
                return slot
        raise errors.ResourceExhaustedError(
            f"a client can have {MAX_EXECUTABLES:,} executables at once; drop some"
        )

    def _check_memory(self, program: Program) -> int:
        """Returns the bytes that a run needs on each replica, if each has them."""
        needs = dict(vars(_memory_needs(program)))
        sizes = [leaf.nbytes for leaf in program.result.leaves()]
        needs["result"] -= sum(sizes[result] for result, _ in program.aliases)
        needs["scratch"] *= self._cluster.threads
        memory = self._cluster.memory
        if sum(needs.values()) > (
            capacity := int(memory.capacity / memory.share(program.replicas))
        ):
            parts = ", ".join(f"{size:,} for its {part}" for part, size in needs.items() if size)
            raise errors.ResourceExhaustedError(
                f"{program.name} needs {sum(needs.values()):,} bytes of memory on each replica "
                f"({parts}), but each has {capacity:,}"
            )
        return int(sum(needs.values()))

    def _on_callback(self, call: Callback) -> None:
        # Looked up now: once its run is stopped, the slot may be given to another program.
        if program := self._loaded.get(call.slot):
            link = self._session.link
            self._session.callbacks.submit(lambda: link.send(self._call_back(program, call)))

    @running_user_code()
    def _call_back(self, program: LoadedExecutable, call: Callback) -> CallbackResult:
        self._thread.calling_device = call.device
        try:
            site = program.code.sites[call.site]
            operands = packing.arrays_of(call.operands, site.operands)
            results = run_callback(site, operands, program.callbacks, exact_host_value)
        except BaseException as error:
            _log.debug("a callback raised", exc_info=True)
            failure = errors.ReplicaError(f"the callback raised {type(error).__name__}: {error}")
            return CallbackResult(call.device, call.number, failure=Failure.of(failure))
        finally:
            self._thread.calling_device = None
        return CallbackResult(call.device, call.number, results)


def _unload(link: Link, slot: int, free_slots: deque[int]) -> None:
    link.send(messages.Unload(slot))
    free_slots.append(slot)
