"""`replica run`: runs an HLO file on a local cluster."""

import argparse
import itertools
import math
import os
import tempfile
import time
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from compiler.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    NotFoundError,
    UnimplementedError,
)
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import BF16, Array
from compiler.hlo.values import shape_of
from compiler.ops.communication.channels import recv, send
from compiler.ops.communication.feeds import infeed
from compiler.ops.random import rng, rng_get_and_update_state
from compiler.spmd.partition import Partitioned, python_calls
from compiler.spmd.sharding import Sharding
from replica.api import core_of
from replica.cli.programs.feeds import QueueServer, batch_layout, infeed_values, infeeds_per_run
from replica.cli.programs.loading import (
    argument_shardings,
    find_instructions,
    is_per_replica,
    load_arguments,
    load_dump,
    printing_callbacks,
    result_shardings,
)
from replica.client.buffers.global_data import GlobalData
from replica.data.dataset import Dataset
from replica.dispatch.compiled_function import Lowered
from replica.dispatch.on_cluster import ClusterFunction
from replica.launchers.local.cluster import local_cluster
from replica.training.per_replica import PerReplica
from replica.trees import tree_leaves


class _Outcome(NamedTuple):
    results: dict[str, Array]
    has_unread_rows: bool = False


def run_file(options: argparse.Namespace) -> None:
    program = load_dump(options).program
    _check_options(options, program)
    results, has_unread_rows = _run(options, program)
    if options.out:
        _save(options.out, results)
    for name, array in results.items():
        values = np.array2string(array.ravel(), threshold=8, precision=6, max_line_width=1000)
        print(f"{name}: {shape_of(array)} {values}")
    if has_unread_rows:
        raise FailedPreconditionError(
            f"the program ended before it had read all of {options.infeed}, so the results leave "
            "rows out; make its loop longer, or pass only the rows that it reads"
        )


def _check_options(options: argparse.Namespace, program: Partitioned) -> None:
    """Checks what it can before the run, so that a slip does not cost its results."""
    if options.out:
        _check_writable(options.out)
    if options.infeed and options.join:
        raise InvalidArgumentError("--join does not go with --infeed, whose results stay stacked")
    results = program.computation.root.shape.elements
    if options.join is not None:
        if len(options.join) != len(results):
            raise InvalidArgumentError(
                f"--join needs an entry for each of {len(results)} results, got {len(options.join)}"
            )
        for index, (axis, shape) in enumerate(zip(options.join, results)):
            if axis is not None and axis >= shape.rank:
                raise InvalidArgumentError(f"--join: out{index} is {shape}, with no axis {axis}")


def _check_writable(out: Path) -> None:
    if out.is_dir() or not out.parent.is_dir():
        raise NotFoundError(f"--out must name a file in a folder that exists, got {out}")
    try:
        tempfile.TemporaryFile(dir=out.parent).close()
    except OSError as error:
        raise InvalidArgumentError(f"--out {out} cannot be written: {error.strerror}") from None


def _refuse_unpaired_channels(program: Partitioned) -> None:
    """Refuses a `send` or `recv` whose partner is not in the file, since a file runs alone."""
    sends, receives = (find_instructions(program.computation, op) for op in (send, recv))
    paired = {i["channel_id"] for i in sends} & {i["channel_id"] for i in receives}
    for transfer in *sends, *receives:
        if transfer["is_host_transfer"] or transfer["channel_id"] not in paired:
            raise UnimplementedError(
                f"{transfer.label} needs a partner on channel {transfer['channel_id']}, and a file "
                "runs alone; run it from Python, where the client can be or start that partner"
            )


def _run(options: argparse.Namespace, program: Partitioned) -> _Outcome:
    _refuse_unpaired_channels(program)
    reads = find_instructions(program.computation, infeed)
    if reads and not options.infeed:
        raise InvalidArgumentError(
            f"{reads[0].label} reads the infeed, so --infeed must name a file"
        )
    if options.infeed and not reads:
        return _Outcome(_name_results(_run_as_step(options, program)))
    callbacks = printing_callbacks(program.computation)
    arguments = load_arguments(options, program, len(program.argument_shardings))
    takes = argument_shardings(program, arguments)
    gives = _choose_result_shardings(options, program, takes)
    lowered = Lowered(program.computation, program.replicas, takes, gives, None, (), callbacks)
    with local_cluster(program.replicas, threads=options.threads) as client:
        function = ClusterFunction(lowered, core_of(client))
        handles, seeds = function.place(arguments), itertools.count(options.seed)
        deadline = time.monotonic() + (options.timeout or math.inf)

        def start() -> Future[GlobalData]:
            if (left := deadline - time.monotonic()) <= 0:
                raise DeadlineExceededError(f"the runs took over --timeout {options.timeout:g}")
            return function.start(handles, next(seeds), round(left, 2))

        server = QueueServer(function.client, start)
        if reads:
            arrays, has_unread_rows = _run_with_infeed(options.infeed, reads, function, server)
        else:
            arrays, has_unread_rows = function.fetch(server.run()), False
    for index, axis in enumerate(options.join or ()):
        if axis is None:
            arrays[index] = _only_copy(index, arrays[index])
    return _Outcome(_name_results(arrays) | server.outfeed_arrays(), has_unread_rows)


def _choose_result_shardings(
    options: argparse.Namespace, program: Partitioned, arguments: Sequence[Sharding]
) -> list[Sharding]:
    """Those of `--join`, or else the file's. Copies that `--join` drops are first compared."""
    replicas, stacked = program.replicas, Sharding.stacked(0, program.replicas)
    if options.infeed:
        return [stacked] * len(program.result_shardings)
    if options.join is None:
        return result_shardings(program, arguments)
    return [stacked if axis is None else Sharding.along(axis, replicas) for axis in options.join]


def _only_copy(index: int, copies: Array) -> Array:
    if len({copy.tobytes() for copy in copies}) > 1:
        raise InvalidArgumentError(
            f"--join: out{index} differs between the replicas, so one copy would lose data; "
            "give an axis in place of 'none', or leave --join out"
        )
    return copies[0, ...]


def _run_with_infeed(
    path: Path, reads: Sequence[Instruction], function: ClusterFunction[None], server: QueueServer
) -> tuple[list[Array], bool]:
    """The results, as `[replica, ...]` or `[run, replica, ...]`, and whether rows are left."""
    shape, *others = dict.fromkeys(read.shape.elements[0] for read in reads)
    if others:
        raise InvalidArgumentError(
            f"--infeed sends one shape, but this reads {shape} and {others[0]}"
        )
    batches = infeed_values(path, shape, function.lowered.replicas)
    if each := infeeds_per_run(function.lowered.computation):
        runs = map(function.fetch, server.run_repeatedly(batches, each))
        return [np.stack(parts) for parts in zip(*runs)], False
    return function.fetch(server.run(batches)), server.has_leftovers()


def _run_as_step(options: argparse.Namespace, program: Partitioned) -> list[Array]:
    """Runs a program from (state, batch, perhaps a mask) to (state, outputs) with `run_steps`."""
    if options.timeout is not None:
        raise InvalidArgumentError("--timeout does not apply to a step, which ends with its data")
    draws = find_instructions(program.computation, rng, rng_get_and_update_state)
    if draws and options.seed:
        raise InvalidArgumentError(
            f"--seed cannot reach {draws[0].label}: in a step, the step's number seeds it. "
            "Leave --seed out, or keep a key in the state"
        )
    if calls := python_calls(program.computation):
        raise UnimplementedError(f"{next(iter(calls.values())).label}: a step cannot call Python")
    shapes = program.computation.program_shape.parameters
    layout = batch_layout(options.infeed, shapes, "a step's parameters")
    arrays = load_arguments(options, program, len(shapes) - layout.parameters)
    shardings = argument_shardings(program, arrays)
    is_stacked = is_per_replica(shardings)  # then all the state is, and it is returned so
    state = [
        array if sharding.is_replicated and not is_stacked else PerReplica(sharding.split(array))
        for sharding, array in zip(shardings, arrays)
    ]
    data = Dataset(options.infeed, batch_size=layout.rows * program.replicas)
    with local_cluster(program.replicas, threads=options.threads) as client:
        final, outputs = client.run_steps(program.computation, state, data)
    if not is_stacked:
        final = [x if s.is_replicated else s.join(x) for s, x in zip(shardings, final)]
    return [*final, *tree_leaves(outputs)]


def _name_results(arrays: Iterable[Array]) -> dict[str, Array]:
    return {f"out{index}": np.asarray(array) for index, array in enumerate(arrays)}


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """Writes an `.npz` file atomically, so that a failure leaves an earlier one whole."""
    plain: dict[str, Any] = {
        k: a.view("V2") if a.dtype == BF16.dtype else a for k, a in arrays.items()
    }
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        np.savez(written := Path(folder, "results.npz"), **plain)
        os.replace(written, path)
