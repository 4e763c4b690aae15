"""The work of `replica run`."""

import argparse
import itertools
import os
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from concurrent.futures import Future
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError, NotFoundError, UnimplementedError
from compiler.hlo.instruction import Instruction
from compiler.hlo.types import BF16, Array
from compiler.hlo.values import shape_of
from compiler.ops.feeds import infeed
from replica.cli.batches import batch_form, infeed_values
from replica.cli.dumps import load_arguments, load_dump, note, printing_callbacks
from replica.cli.streaming import Host, Start, infeeds_per_run, instructions_of
from replica.client.core import Client
from replica.client.global_data import GlobalData
from replica.client.handles import ExecutionOptions
from replica.frontend.trees import tree_leaves
from replica.local.cluster import local_cluster
from replica.partitioned.callbacks import python_calls
from replica.partitioned.execution import Arguments, join_results, split_arguments
from replica.partitioned.program import Partitioned
from replica.training.dataset import Dataset
from replica.training.state import PerReplica

Results = dict[str, Array]


def run_file(options: argparse.Namespace) -> None:
    program = load_dump(options).program
    _check_options(options, program)
    results = _run(options, program)
    if options.out:
        _save(options.out, results)
    for name, array in results.items():
        values = np.array2string(array.ravel(), threshold=8, precision=6, max_line_width=1000)
        print(f"{name}: {shape_of(array)} {values}")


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


def _run(options: argparse.Namespace, program: Partitioned) -> Results:
    reads = instructions_of(infeed, program.computation)
    if reads and not options.infeed:
        raise InvalidArgumentError(
            f"{reads[0].label} reads the infeed, so --infeed must name a file"
        )
    if options.infeed and not reads:
        return _run_as_step(options, program)
    callbacks = printing_callbacks(program.computation)
    arguments = split_arguments(program, load_arguments(options, program, len(program.parameters)))
    with local_cluster(program.replicas, threads=options.threads) as client:
        executable = client.compile(program.computation, callbacks=callbacks)
        data = [client.transfer_to_replicas(blocks) for blocks in arguments.blocks]
        seeds, host = itertools.count(options.seed), Host(client)

        def start() -> Future[GlobalData]:
            seeded = ExecutionOptions(seed=next(seeds))
            return client.execute_async(executable, data, options=seeded, timeout=options.timeout)

        if reads:
            arrays = _run_fed(options, program, reads, client, host, start)
        else:
            stacks = client.transfer_from_replicas(host.run(start))
            arrays = _joined(options, program, arguments, stacks)
    return _numbered(arrays) | host.outfeed_arrays()


def _joined(
    options: argparse.Namespace, program: Partitioned, arguments: Arguments, stacks: Sequence[Array]
) -> list[Array]:
    if program.results is None and options.join is None:
        note("an optimised dump does not say how to join its results; if this is wrong, use --join")
    return join_results(program, arguments, stacks, options.join)


def _run_fed(
    options: argparse.Namespace,
    program: Partitioned,
    reads: Sequence[Instruction],
    client: Client,
    host: Host,
    start: Start,
) -> list[Array]:
    """Results come as `[replica, ...]`, or as `[run, replica, ...]` if the program repeats."""
    shape, *others = dict.fromkeys(read.shape.elements[0] for read in reads)
    if others:
        raise InvalidArgumentError(
            f"--infeed sends one shape, but this reads {shape} and {others[0]}"
        )
    batches = infeed_values(options.infeed, shape, program.replicas)
    if each := infeeds_per_run(program.computation):
        runs = map(client.transfer_from_replicas, host.run_repeatedly(start, batches, each))
        return [np.stack(parts) for parts in zip(*runs)]
    stacks = client.transfer_from_replicas(host.run(start, batches))
    if host.has_leftovers(shape):
        note(f"the program ended before it had read all of {options.infeed}")
    return list(stacks)


def _run_as_step(options: argparse.Namespace, program: Partitioned) -> Results:
    """It takes the state, a batch and perhaps a mask, and returns the state and any outputs."""
    if options.timeout is not None:
        raise InvalidArgumentError("--timeout does not apply to a step, which ends with its data")
    if calls := python_calls(program.computation):
        raise UnimplementedError(f"{next(iter(calls.values())).label}: a step cannot call Python")
    shapes = program.computation.program_shape.parameters
    form = batch_form(options.infeed, shapes, "a step's parameters")
    count = len(shapes) - form.arrays - form.has_mask
    blocks, is_per_replica = split_arguments(program, load_arguments(options, program, count))
    is_own = [is_per_replica or not tiling.is_whole for tiling in program.parameters]
    state = [PerReplica(np.stack(b)) if own else b[0] for b, own in zip(blocks, is_own)]
    data = Dataset(options.infeed, batch_size=form.rows * program.replicas)
    with local_cluster(program.replicas, threads=options.threads) as client:
        final, outputs = client.run_steps(program.computation, state, data)
    final = [x if t.is_whole else t.join(list(x)) for x, t in zip(final, program.parameters)]
    return _numbered([*final, *tree_leaves(outputs)])


def _numbered(arrays: Iterable[Array]) -> Results:
    return {f"out{index}": np.asarray(array) for index, array in enumerate(arrays)}


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """A failure leaves an earlier file of that name whole."""
    plain: dict[str, Any] = {
        k: a.view("V2") if a.dtype == BF16.dtype else a for k, a in arrays.items()
    }
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        np.savez(written := Path(folder, "results.npz"), **plain)
        os.replace(written, path)
