"""The work of `replica run`."""

import argparse
import os
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError, NotFoundError
from compiler.hlo.types import BF16, Array
from compiler.hlo.values import shape_of
from replica.cli.dumps import load_arguments, load_dump, note, printing_callbacks
from replica.handles import ExecutionOptions
from replica.local import local_cluster
from replica.partitioned.execution import join_results, split_arguments
from replica.partitioned.program import Partitioned


def run_file(options: argparse.Namespace) -> None:
    program = load_dump(options).program
    _check_options(options, program)
    results = _run_once(options, program)
    if options.out:
        _save(options.out, results)
    for name, array in results.items():
        values = np.array2string(array.ravel(), threshold=8, precision=6, max_line_width=1000)
        print(f"{name}: {shape_of(array)} {values}")


def _check_options(options: argparse.Namespace, program: Partitioned) -> None:
    """Before the run, so that a slip does not cost its results."""
    if options.out and (options.out.is_dir() or not options.out.parent.is_dir()):
        raise NotFoundError(f"--out must name a file in a folder that exists, got {options.out}")
    results = program.computation.root.shape.elements
    if options.join is not None:
        if len(options.join) != len(results):
            raise InvalidArgumentError(
                f"--join needs an entry for each of {len(results)} results, got {len(options.join)}"
            )
        for index, (axis, shape) in enumerate(zip(options.join, results)):
            if axis is not None and axis >= shape.rank:
                raise InvalidArgumentError(f"--join: out{index} is {shape}, with no axis {axis}")


def _run_once(options: argparse.Namespace, program: Partitioned) -> dict[str, Array]:
    callbacks = printing_callbacks(program.computation)
    arguments = split_arguments(program, load_arguments(options, program, len(program.parameters)))
    with local_cluster(program.replicas, threads=options.threads) as client:
        executable = client.compile(program.computation, callbacks=callbacks)
        data = [client.transfer_to_replicas(blocks) for blocks in arguments.blocks]
        seeded = ExecutionOptions(seed=options.seed)
        result = client.execute(executable, data, options=seeded, timeout=options.timeout)
        stacks = client.transfer_from_replicas(result)
    if program.results is None and options.join is None:
        note("an optimised dump does not say how to join its results; if this is wrong, use --join")
    joined = join_results(program, arguments, stacks, options.join)
    return {f"out{index}": array for index, array in enumerate(joined)}


def _save(path: Path, arrays: Mapping[str, Array]) -> None:
    """A failure leaves an earlier file of that name whole."""
    plain: dict[str, Any] = {
        k: a.view("V2") if a.dtype == BF16.dtype else a for k, a in arrays.items()
    }
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        np.savez(written := Path(folder, "results.npz"), **plain)
        os.replace(written, path)
