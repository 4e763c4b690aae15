"""`CompiledModule`: one of JAX's programs, compiled, with all that a backend answers about it.

Nothing here imports the parser or the compiler's passes until it needs them, so that a process
whose programs are all cached does without them.
"""

from __future__ import annotations

import functools
import hashlib
import itertools
import os
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any

import jaxlib.version
import llvmlite
import msgpack
import numpy as np

import compiler
from compiler.errors import InvalidArgumentError
from compiler.hlo.instruction import Computation, all_instructions, computation_cost
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import shape_of
from compiler.lir.target import host_target
from compiler.options import CompileOptions
from compiler.runtime.cache import source_digest
from compiler.runtime.program import Program
from compiler.runtime.serialization import from_plain, to_plain
from compiler.spmd.sharding import Sharding
from replica.dispatch.compiled_function import Lowered
from replica.jax import compilation
from replica.jax.compilation import xla
from replica.jax.compilation.bytecode import is_bytecode
from replica.jax.compilation.constants import intern_constant
from replica.jax.compilation.options import BuildOptions
from replica.jax.compilation.stablehlo import open_module

if TYPE_CHECKING:
    from compiler.pipeline import Draft

Callback = Callable[..., Any]

_FORMAT = "replica-module-3"  # a new one is needed whenever the fields of `CompiledModule` change
# A process that cannot tell which sources it runs shares no code with another.
_THIS_PROCESS = os.urandom(32)
# These only name or group the memory of others.
_ACCESSING_NOTHING = {"parameter", "constant", "tuple", "get-tuple-element", "call", "while"}


@dataclass(frozen=True, repr=False)
class CompiledModule:
    """A module as one device runs it.

    Its code takes an array for each parameter and then for each constant, and returns a flat tuple
    with an array for each result. A token is a `pred[0]`. On the workers all are row-major.

    Attributes:
        devices: JAX's device ids, by replica and then by partition.
        parameters: One device's shapes, with any layout that JAX asks for. So are the `results`.
        donated: The numbers of the parameters that the caller gives up.
        parameter_shardings: A serialized `OpSharding` for each, if the module is partitioned.
        constants: The large ones, which are not in the code. Modules share equal ones.
        program: One device's code. For several, it is left to their cluster unless asked for.
        source: The StableHLO artifact, or a serialized `HloModuleProto` if XLA has converted that.
            Neither has the large constants.
        ordered_callbacks: The indices of the callbacks that take and return a token.
        has_impure_callbacks: Whether any callback has a side effect.
    """

    name: str
    fingerprint: str
    devices: tuple[int, ...]
    replicas: int
    partitions: int
    parameters: tuple[Shape, ...]
    results: tuple[Shape, ...]
    donated: tuple[int, ...]
    parameter_shardings: tuple[bytes, ...] | None
    result_shardings: tuple[bytes, ...] | None
    parameter_memory_kinds: tuple[str, ...]
    result_memory_kinds: tuple[str, ...]
    constants: tuple[Array, ...]
    program: Program | None
    source: bytes
    ordered_callbacks: tuple[int, ...]
    has_impure_callbacks: bool

    def __repr__(self) -> str:
        return f"<CompiledModule {self.name} on the devices {self.devices}>"

    @functools.cached_property
    def computation(self) -> Computation:
        from replica.jax.compilation.importing import import_hlo, import_stablehlo

        imported = (import_stablehlo if is_bytecode(self.source) else import_hlo)(self.source)
        return imported.flattened(self.replicas, self.partitions)

    def lowered(self, callbacks: Sequence[Callback] = ()) -> Lowered[None]:
        """The module with one replica for each device. `adapt_callbacks` gives the callbacks."""
        count = len(self.devices)
        parameters = self._shardings(self.parameter_shardings, self.parameters)
        parameters += [Sharding.replicated(count)] * len(self.constants)
        results = self._shardings(self.result_shardings, self.results)
        computation = _LazyComputation(self) if self.program else self.computation
        return Lowered(computation, count, parameters, results, None, self.constants, callbacks)

    def _shardings(self, given: Sequence[bytes] | None, shapes: Sequence[Shape]) -> list[Sharding]:
        count = len(self.devices)
        if self.replicas > 1:  # each has arrays of its own
            return [Sharding.stacked(0, count)] * len(shapes)
        if given is None:
            return [Sharding.replicated(count)] * len(shapes)
        convert = functools.cache(xla.to_sharding)
        return [convert(each, shape.rank, count) for each, shape in zip(given, shapes, strict=True)]

    def adapt_callbacks(self, functions: Sequence[Callback]) -> list[Callback]:
        """JAX's host callbacks as the code calls them, which is with no tokens."""
        adapted = without_tokens(functions, self.ordered_callbacks)
        if self._has_buffer_callbacks:
            from replica.jax.buffer_callbacks import adapt_buffer_callbacks

            return adapt_buffer_callbacks(self.computation, adapted)
        return adapted

    @functools.cached_property
    def _has_buffer_callbacks(self) -> bool:
        return b"xla_buffer_python_cpu_callback" in self.source  # with no need to parse it

    def optimized_program(self) -> bytes:
        """The module in PJRT's format `hlo_with_config`."""
        if is_bytecode(hlo := self.source):
            with open_module(self.source) as module:
                hlo = xla.to_hlo(module)
        return xla.with_config(hlo, self.replicas, self.partitions)

    def cost_analysis(self) -> dict[str, float]:
        """One device's work before fusion, under XLA's names. A loop's body counts once."""
        cost = computation_cost(self.computation)
        accessed = sum(
            value.shape.nbytes
            for x in all_instructions(self.computation)
            if x.op.name not in _ACCESSING_NOTHING
            for value in (x, *x.operands)
        )
        return {
            "flops": float(cost.flop_count),
            "transcendentals": float(cost.transcendental_count),
            "bytes accessed": float(accessed),
        }

    def to_bytes(self) -> bytes:
        fields = to_plain(replace(self, constants=(), program=None), CompiledModule, [])
        constants = [(shape_of(x).to_plain(), x.view(np.uint8).data) for x in self.constants]
        code = self.program.to_bytes() if self.program and len(self.devices) == 1 else None
        packed: bytes = msgpack.packb([_FORMAT, build_digest(), fields, constants, code])
        return packed

    @staticmethod
    def from_bytes(data: bytes, options: bytes | None = None) -> CompiledModule:
        """The inverse of `to_bytes`, on the devices that the options name, if there are any.

        Code from another release or for another CPU is compiled again.
        """
        try:
            format, digest, fields, constants, code = msgpack.unpackb(data)
            if format != _FORMAT:
                raise ValueError(f"its format is {format!r:.40}")
            module = from_plain(fields, CompiledModule)
            arrays = [intern_constant(x, Shape.from_plain(shape)).array for shape, x in constants]
        except (ValueError, TypeError) as error:
            raise InvalidArgumentError(
                f"this is no executable that this release of replica wrote ({error}); compile again"
            ) from None
        module = replace(module, constants=tuple(arrays))
        if code is not None and digest == build_digest():
            module = replace(module, program=Program.from_bytes(code))
        elif code is not None:
            module = replace(module, program=draft_for_host(module, module.computation).finish())
        return module if options is None else module._moved(BuildOptions.parse(options).devices)

    def _moved(self, devices: tuple[int, ...]) -> CompiledModule:
        if len(devices) != len(self.devices):
            raise InvalidArgumentError(
                f"{self.name} was compiled for {len(self.devices)} device(s), not {len(devices)}"
            )
        return replace(self, devices=devices)


class _LazyComputation(Computation):
    """A module's computation, parsed only if more than its name is read. Its code needs no more."""

    def __init__(self, module: CompiledModule) -> None:
        self.name, self._module = module.name, module

    def __getattr__(self, attribute: str) -> Any:
        return getattr(self._module.computation, attribute)


def draft_for_host(module: CompiledModule, computation: Computation) -> Draft:
    """The module's code for this host. On one device it keeps the layouts that JAX asks for."""
    from compiler.pipeline import draft_program, program_shape

    count = module.replicas * module.partitions

    def laid_out(shapes: Sequence[Shape], wanted: Sequence[Shape]) -> list[Shape]:
        pairs = itertools.zip_longest(shapes, wanted if count == 1 else ())
        return [w if w and w.layout else s for s, w in pairs]

    arguments = laid_out(computation.program_shape.parameters, module.parameters)
    result = Shape.tuple_of(*laid_out(computation.root.shape.elements, module.results))
    options = CompileOptions(donate=module.donated, result_layout=result)
    shape = program_shape(computation, options, arguments)
    return draft_program(computation, shape, count, options, host_target())


def build_digest() -> bytes:
    """Differs whenever a module might compile to other code than in this process."""
    return _digest_for(host_target().name)


@functools.cache
def _digest_for(target: str) -> bytes:
    sources = [source_digest(package) or _THIS_PROCESS for package in (compiler, compilation)]
    versions = jaxlib.version.__version__, llvmlite.__version__, np.__version__
    return hashlib.sha256(repr((sources, versions, target)).encode()).digest()


def without_tokens(functions: Sequence[Callback], ordered: Collection[int]) -> list[Callback]:
    """JAX's callbacks, of which those with some indices no longer take and return a token."""
    return [
        functools.partial(_call_with_token, function) if index in ordered else function
        for index, function in enumerate(functions)
    ]


def _call_with_token(function: Callback, *operands: Array) -> Any:
    return function(None, *operands)[1:]
