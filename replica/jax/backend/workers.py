"""Programs that span devices, which run on a cluster's workers."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import threading
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import CancelledError, Future
from dataclasses import replace
from typing import Any, cast

from compiler.options import CompileOptions
from compiler.runtime.program import Program
from replica.client.core import ClientCore
from replica.client.devices.allocator import Block
from replica.dispatch.on_cluster import ClusterFunction
from replica.jax.backend.api import ErrorCode, Span
from replica.jax.backend.executables import Executable, executable_at
from replica.jax.backend.native import runs
from replica.jax.backend.records import HeapBlock, Run, bytes_between, read_object, read_words
from replica.jax.backend.routines import PjrtError, native
from replica.jax.backend.shards import Shards
from replica.jax.compilation.module import CompiledModule


class ClusterExecutable(Executable):
    """A program for several devices. Device k is the client's replica k."""

    function: ClusterFunction[None]  # once it is loaded

    def __init__(
        self,
        module: CompiledModule,
        options: bytes,
        devices: Sequence[int],
        workers: Callable[[], Workers],
    ) -> None:
        """`workers` waits until they have started."""
        super().__init__(module, options, devices)
        # JAX gives the same callbacks with each run, and the workers are told of them only once.
        self._running: list[Sequence[Callable[..., object]]] = []
        self._workers = workers
        # jaxlib would make a ValueError of a pure function's error, even if a worker was lost.
        self.record.fails_at_call &= module.has_impure_callbacks
        self.results_start = 8 * len(module.parameters)  # in a run's slots, and in its blocks
        self.result_count = len(module.results)

    def _load(self, program: Program) -> None:
        called = (site.callback for site in program.sites if site.callback is not None)
        module, numbers = self.module, range(1 + max(called, default=-1))
        lowered = module.lowered([functools.partial(_call_back, self._running, n) for n in numbers])
        client, options = self._workers().client, self._workers().options(module)
        self.function = ClusterFunction(lowered, client, options, None, module.devices, program)

    def blocks(self, run: Run) -> list[Block]:
        """The block of each of a run's parameters, and then of each result."""
        records = read_words(Span(run.blocks, len(self.module.parameters) + self.result_count))
        return [read_object(record, HeapBlock.owner) for record in records]

    @contextlib.contextmanager
    def calling_back(self, run: Run) -> Iterator[None]:
        self._running.append(callbacks := self.callbacks(run))
        try:
            yield
        finally:
            self._running.remove(callbacks)


_executable_at = cast(Callable[[int], ClusterExecutable], executable_at)


def _call_back(running: list[Sequence[Callable[..., object]]], index: int, *args: Any) -> object:
    return running[0][index](*args)


class Workers:
    """The cluster behind the devices."""

    def __init__(self, client: ClientCore) -> None:
        self.client, self.shards = client, Shards(client)
        self._submitted: dict[int, Future[Any]] = {}  # by the address of the run
        self._cancelling = threading.Lock()

    def options(self, module: CompiledModule) -> CompileOptions:
        """A simulated cluster's programs are traced, since a script has no way to ask for that."""
        return CompileOptions(donate=module.donated, trace=self.client.session.link.is_simulated)

    def compile(self, module: CompiledModule) -> CompiledModule:
        """The module with code for this cluster, whose own may be unlike this host's."""
        options, target = self.options(module), self.client.cluster.target
        count = len(module.devices)
        program = self.client.loader.generate(module.computation, None, options, target, count)
        return replace(module, program=program)

    def place_arguments(self, run: Run) -> None:
        self.shards.place_arguments(run, _executable_at(run.executable).function)

    def allocate_results(self, run: Run) -> None:
        """Gives a block to each result that has none."""
        executable, give = _executable_at(run.executable), native(runs.give_result_block)
        taken = read_words(Span(run.blocks + executable.results_start, executable.result_count))
        missing = [number for number, block in enumerate(taken) if not block]
        for number, block in zip(missing, executable.function.allocate_results(missing)):
            give(ctypes.addressof(run), number, id(block), block.offset)

    def run(self, run: Run) -> None:
        executable = _executable_at(run.executable)
        if run.callbacks:
            with executable.calling_back(run):
                self._launch(run, executable)
        else:
            self._launch(run, executable)

    def _launch(self, run: Run, executable: ClusterExecutable) -> None:
        """Every line here is paid for by each call of a sharded function."""
        epoch, slots = self.shards.live_epoch(run.epoch), run.slots
        run.epoch, results = epoch.number, slots + executable.results_start
        if future := executable.function.run_into(
            epoch,
            bytes_between(slots, results),
            bytes_between(results, results + 8 * executable.result_count),
            lambda: executable.blocks(run),
        ):
            self._await(ctypes.addressof(run), future)

    def _await(self, run: int, future: Future[Any]) -> None:
        try:
            self._submitted[run] = future
            future.result()
            self.shards.note_writes()
        except CancelledError:
            raise PjrtError(ErrorCode.CANCELLED, runs.CANCELLED) from None
        finally:
            with self._cancelling:
                self._submitted.pop(run, None)

    def cancel_aborted(self) -> None:
        """Passes the runs' abort flags on to the workers."""
        with self._cancelling:  # so that no run is freed meanwhile
            submitted = self._submitted.copy().items()
            aborted = [future for run, future in submitted if Run.from_address(run).abort]
        for future in aborted:
            future.cancel()
