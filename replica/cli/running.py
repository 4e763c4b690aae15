"""The work of `replica run`."""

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
from compiler.spmd.callbacks import python_calls
from compiler.spmd.partition import Partitioned
from replica.api import Client
from replica.cli.batches import batch_form, infeed_values
from replica.cli.dumps import load_arguments, load_dump, note, printing_callbacks
from replica.cli.streaming import Host, Start, infeeds_per_run, instructions_of
from replica.client.buffers.global_data import GlobalData
from replica.client.handles import ExecutionOptions
from replica.data.dataset import Dataset
from replica.dispatch.partitioned import Arguments, join_along, join_results, split_arguments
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
    """Before the run, so that a slip does not cost its results."""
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
    """Nobody else is there to take what it sends, or to send what it waits for."""
    sends, receives = (instructions_of(op, program.computation) for op in (send, recv))
    paired = {i["channel_id"] for i in sends} & {i["channel_id"] for i in receives}
    for transfer in *sends, *receives:
        if transfer["is_host_transfer"] or transfer["channel_id"] not in paired:
            raise UnimplementedError(
                f"{transfer.label} needs a partner on channel {transfer['channel_id']}, and a file "
                "runs alone; run it from Python, where the client can be or start that partner"
            )


def _run(options: argparse.Namespace, program: Partitioned) -> _Outcome:
    _refuse_unpaired_channels(program)
    reads = instructions_of(infeed, program.computation)
    if reads and not options.infeed:
        raise InvalidArgumentError(
            f"{reads[0].label} reads the infeed, so --infeed must name a file"
        )
    if options.infeed and not reads:
        return _Outcome(_numbered(_run_as_step(options, program)))
    callbacks = printing_callbacks(program.computation)
    arguments = split_arguments(program, load_arguments(options, program, len(program.parameters)))
    with local_cluster(program.replicas, threads=options.threads) as client:
        executable = client.compile(program.computation, callbacks=callbacks)
        data = [client.transfer_to_replicas(blocks) for blocks in arguments.blocks]
        seeds, host = itertools.count(options.seed), Host(client)
        deadline = time.monotonic() + (options.timeout or math.inf)

        def start() -> Future[GlobalData]:
            seeded, left = ExecutionOptions(seed=next(seeds)), deadline - time.monotonic()
            if left <= 0:
                raise DeadlineExceededError(f"the runs took over --timeout {options.timeout:g}")
            return client.execute_async(executable, data, options=seeded, timeout=round(left, 2))

        if reads:
            arrays, has_unread_rows = _run_fed(options, program, reads, client, host, start)
        else:
            stacks = client.transfer_from_replicas(host.run(start))
            arrays, has_unread_rows = _joined(options, program, arguments, stacks), False
    return _Outcome(_numbered(arrays) | host.outfeed_arrays(), has_unread_rows)


def _joined(
    options: argparse.Namespace, program: Partitioned, arguments: Arguments, stacks: Sequence[Array]
) -> list[Array]:
    if options.join is not None:
        return join_along(options.join, stacks)
    if unknown := [f"out{n}" for n, tiling in enumerate(program.results) if tiling is None]:
        note(
            f"this optimised dump does not say how to join {', '.join(unknown)}, given here with a "
            "leading replica axis; --join can say"
        )
    return join_results(program, arguments, stacks)


def _run_fed(
    options: argparse.Namespace,
    program: Partitioned,
    reads: Sequence[Instruction],
    client: Client,
    host: Host,
    start: Start,
) -> tuple[list[Array], bool]:
    """The results, as `[replica, ...]` or `[run, replica, ...]`, and whether rows are left."""
    shape, *others = dict.fromkeys(read.shape.elements[0] for read in reads)
    if others:
        raise InvalidArgumentError(
            f"--infeed sends one shape, but this reads {shape} and {others[0]}"
        )
    batches = infeed_values(options.infeed, shape, program.replicas)
    if each := infeeds_per_run(program.computation):
        runs = map(client.transfer_from_replicas, host.run_repeatedly(start, batches, each))
        return [np.stack(parts) for parts in zip(*runs)], False
    stacks = client.transfer_from_replicas(host.run(start, batches))
    return list(stacks), host.has_leftovers()


def _run_as_step(options: argparse.Namespace, program: Partitioned) -> list[Array]:
    """It takes the state, a batch and perhaps a mask, and returns the state and any outputs."""
    if options.timeout is not None:
        raise InvalidArgumentError("--timeout does not apply to a step, which ends with its data")
    draws = [
        i
        for op in (rng, rng_get_and_update_state)
        for i in instructions_of(op, program.computation)
    ]
    if draws and options.seed:
        raise InvalidArgumentError(
            f"--seed cannot reach {draws[0].label}: in a step, the step's number seeds it. "
            "Leave --seed out, or keep a key in the state"
        )
    if calls := python_calls(program.computation):
        raise UnimplementedError(f"{next(iter(calls.values())).label}: a step cannot call Python")
    shapes = program.computation.program_shape.parameters
    form = batch_form(options.infeed, shapes, "a step's parameters")
    arrays = load_arguments(options, program, len(shapes) - form.parameters)
    arguments = split_arguments(program, arrays)
    # None stands for a part that is kept, and returned, with a leading replica axis.
    tilings = [None if arguments.is_per_replica else tiling for tiling in arguments.tilings]
    state = [
        blocks[0] if tiling and tiling.is_whole else PerReplica(np.stack(blocks))
        for blocks, tiling in zip(arguments.blocks, tilings)
    ]
    data = Dataset(options.infeed, batch_size=form.rows * program.replicas)
    with local_cluster(program.replicas, threads=options.threads) as client:
        final, outputs = client.run_steps(program.computation, state, data)
    final = [t.join(list(x)) if t and not t.is_whole else x for x, t in zip(final, tilings)]
    return [*final, *tree_leaves(outputs)]


def _numbered(arrays: Iterable[Array]) -> dict[str, Array]:
    return {f"out{index}": np.asarray(array) for index, array in enumerate(arrays)}


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """A failure leaves an earlier file of that name whole."""
    plain: dict[str, Any] = {
        k: a.view("V2") if a.dtype == BF16.dtype else a for k, a in arrays.items()
    }
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        np.savez(written := Path(folder, "results.npz"), **plain)
        os.replace(written, path)
