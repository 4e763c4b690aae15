"""Loads a compiled program, and runs it in the calling process as a single replica."""

from __future__ import annotations

import ctypes
import functools
import json
import secrets
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from compiler import abi
from compiler.errors import FailedPreconditionError, InvalidArgumentError
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import HostValue, as_host_value, flatten, unflatten
from compiler.loops.llvm import load
from compiler.loops.target import native_target, target_named
from compiler.program import Program, Site

Callback = Callable[..., Any]

_HOST_CALL_FAILED = abi.ABORTED + 1

# NumPy's stable ABI puts an array's data pointer right after the object header. Reading it there
# is ten times faster than `array.ctypes.data`.
_DATA_FIELD = object.__basicsize__
_word_at = ctypes.c_void_p.from_address


def aligned_bytes(count: int) -> Array:
    """Uninitialised memory that starts on a cache line."""
    memory = np.empty(count + abi.ALIGNMENT, np.uint8)
    start = -memory.ctypes.data % abi.ALIGNMENT
    return memory[start : start + count]


class LoadedProgram:
    """A program linked into this process. Its addresses are valid for as long as this lives.

    `callbacks[index](*operands)` serves the host calls whose target is "callback".
    """

    def __init__(self, program: Program, callbacks: Sequence[Callback] = ()) -> None:
        if not native_target().runs(target_named(program.target)):
            raise FailedPreconditionError(
                f"{program.name} was compiled for {program.target}, "
                f"which this {native_target().name} machine cannot run"
            )
        self.program, self.callbacks = program, callbacks
        combiners = {symbol for site in program.sites for symbol in site.combiners}
        self._library = load(program.object_code, [abi.RUN_SYMBOL, *combiners])
        self._constants = aligned_bytes(len(program.constants))
        self._constants[:] = np.frombuffer(program.constants, np.uint8)
        self.address = self._library[abi.RUN_SYMBOL]
        self.constants_address: int = self._constants.ctypes.data
        self._idle: list[_Caller] = []

    def symbol(self, name: str) -> int:
        return self._library[name]

    def call(self, *leaves: Array, seed: int | None = None) -> list[Array]:
        """The result's leaves for the arguments' leaves, in fresh arrays. Any thread may call."""
        try:
            caller = self._idle.pop()
        except IndexError:
            caller = _Caller(self)
        try:
            return caller.call(leaves, seed)
        finally:
            self._idle.append(caller)


class _Caller:
    """The arena and the table for one call at a time."""

    def __init__(self, loaded: LoadedProgram) -> None:
        program = loaded.program
        for site in program.sites:
            if site.entry is not abi.Entry.HOST_CALL:
                raise FailedPreconditionError(
                    f"{site.label} needs a cluster's queues or replicas; run it through a client"
                )
        self._name, self._sites, self._callbacks = program.name, program.sites, loaded.callbacks
        self._parameters = [leaf for shape in program.parameters for leaf in shape.leaves()]
        self._expected = [(leaf.dtype, leaf.dims) for leaf in self._parameters]
        self._allocators = list(map(_allocator, program.result.leaves()))
        self._error: BaseException | None = None
        self._arena = aligned_bytes(program.arena_bytes())
        self._counters = np.zeros(2 * len(program.steps), np.uint64)
        self._abort = ctypes.c_int32()
        self._entry = abi.EntryPoint(self._host_call)
        self._runtime = abi.Runtime(
            host_call=ctypes.cast(self._entry, ctypes.c_void_p),
            threads=1,
            abort=ctypes.addressof(self._abort),
            seed=secrets.randbits(64),
            counters=self._counters.ctypes.data,
        )
        self._pointers = (ctypes.c_void_p * (len(self._parameters) + len(self._allocators)))()
        start = ctypes.addressof(self._pointers)
        addresses = start, start + 8 * len(self._parameters), self._arena.ctypes.data
        self._arguments = (ctypes.addressof(self._runtime), *addresses, loaded.constants_address)
        self._run = abi.RunFunction(loaded.address)

    def call(self, leaves: Sequence[Array], seed: int | None) -> list[Array]:
        if [(x.dtype, x.shape) for x in leaves] != self._expected:
            got = Shape.tuple_of(*(Shape(x.dtype, x.shape) for x in leaves))
            raise InvalidArgumentError(
                f"{self._name} takes the arrays {Shape.tuple_of(*self._parameters)}, got {got}"
            )
        if seed is not None:  # otherwise the stream just goes on
            self._runtime.seed, self._runtime.draws = seed, 0
        arguments = list(map(_dense, leaves, self._parameters))
        results = [allocate() for allocate in self._allocators]
        self._pointers[:] = [_word_at(id(x) + _DATA_FIELD).value for x in arguments + results]
        if self._run(*self._arguments) != abi.OK:
            error, self._error = self._error, None
            assert error is not None
            raise error
        return results

    def _host_call(self, context: int, number: int, buffers: Any) -> int:
        site = self._sites[number]
        arrays = [_at(buffers[n], shape) for n, shape in enumerate(site.operands + site.results)]
        try:
            self._serve(site, arrays[: len(site.operands)], arrays[len(site.operands) :])
        except BaseException as error:
            self._error = error
            return _HOST_CALL_FAILED
        return abi.OK

    def _serve(self, site: Site, operands: list[Array], results: list[Array]) -> None:
        if site.target != "callback":
            from compiler import host  # loads SciPy

            host.call(site.target, site.config, operands, results)
            return
        index = json.loads(site.config)["index"]
        if index >= len(self._callbacks):
            raise FailedPreconditionError(
                f"{site.label} calls a Python function that was not given"
            )
        values = self._callbacks[index](*(x.copy() for x in operands))
        for result, value in zip(results, values or (), strict=bool(results)):
            result[...] = value


def _dense(array: Array, shape: Shape) -> Array:
    if shape.layout is not None:
        array = array.transpose(shape.major_to_minor)
    flags = array.flags
    return array if flags.c_contiguous and flags.aligned else array.copy(order="C")


def _allocator(shape: Shape) -> Callable[[], Array]:
    if shape.layout is None and shape.nbytes < abi.MIN_ALIGNED_BYTES:
        return functools.partial(np.empty, shape.dims, shape.dtype)
    return functools.partial(_empty, shape)


def _empty(shape: Shape) -> Array:
    if shape.layout is not None:
        order = shape.major_to_minor
        return _empty(shape.with_dims(shape.dims[d] for d in order)).transpose(np.argsort(order))
    return aligned_bytes(shape.nbytes).view(shape.dtype).reshape(shape.dims)


def _at(address: int | None, shape: Shape) -> Array:
    memory = (ctypes.c_char * shape.nbytes).from_address(address or 0)
    return np.frombuffer(memoryview(memory), shape.dtype).reshape(shape.dims)


def run(computation: Computation, *arguments: object, seed: int | None = None) -> HostValue:
    """Compiles a computation and runs it once."""
    from compiler.pipeline import compile_program  # workers load programs, and never compile

    program = compile_program(computation)
    leaves = flatten(tuple(as_host_value(x) for x in arguments if x is not None))
    return unflatten(program.result, LoadedProgram(program).call(*leaves, seed=seed))
