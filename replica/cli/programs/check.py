"""`replica check`: compares the results and times of an HLO file with XLA:CPU's."""

import argparse
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple, TypeVar

import numpy as np

from compiler.errors import UnimplementedError
from compiler.hlo.types import Array, element_type
from compiler.hlo.values import shape_of
from compiler.ops.communication.channels import ChannelOp
from compiler.ops.communication.feeds import Transfer
from compiler.spmd.partition import Partitioned, python_calls
from compiler.spmd.sharding import Sharding
from replica.api import core_of
from replica.cli.programs.loading import argument_shardings, load_arguments, load_dump
from replica.cli.programs.xla import XlaRun, start_xla
from replica.client.handles import ExecutionOptions
from replica.dispatch.compiled_function import Lowered
from replica.dispatch.on_cluster import ClusterFunction
from replica.launchers.local.cluster import local_cluster

_TOLERANCE_BY_BITS = {16: 3e-2, 32: 1e-3, 64: 1e-9}
_TIMING_SECONDS = 0.5

T = TypeVar("T")


class _TimedRun(NamedTuple):
    stacks: list[Array]  # each result, with a leading replica axis
    compile_seconds: float
    run_seconds: float


def check_file(options: argparse.Namespace) -> bool:
    """Prints the comparison, and returns whether all results agree."""
    text, program = load_dump(options)
    _refuse_host_traffic(program)
    arrays = load_arguments(options, program, len(program.argument_shardings))
    shards = list(map(Sharding.split, argument_shardings(program, arrays), arrays))
    start_xla(program.replicas)
    ours = _run_on_replica(program, shards, options)
    run, compile_seconds = _time(lambda: XlaRun(program, text, shards))
    theirs = _TimedRun(run.stacks(), compile_seconds, _median_seconds(run))
    pairs = enumerate(zip(ours.stacks, theirs.stacks, strict=True))
    agreements = [_report(f"out{n}", *pair, options.tolerance) for n, pair in pairs]
    print(f"\n{'':10}{'compile ms':>12}{'run ms':>12}")
    for name, outcome in ("XLA:CPU", theirs), ("replica", ours):
        print(f"{name:10}{outcome.compile_seconds * 1e3:12.0f}{outcome.run_seconds * 1e3:12.3f}")
    verdict = "agree" if all(agreements) else "DIFFER"
    speed = theirs.run_seconds / ours.run_seconds
    print(f"\nThe results {verdict}; replica runs at {speed:.2f}x the speed of XLA:CPU.")
    return all(agreements)


def _refuse_host_traffic(program: Partitioned) -> None:
    instructions = (i for each in program.computation.walk() for i in each.instructions)
    transfers = [i for i in instructions if isinstance(i.op, Transfer | ChannelOp)]
    if found := [*transfers, *python_calls(program.computation).values()]:
        raise UnimplementedError(
            f"XLA:CPU cannot run {found[0].label} from a file, so there is nothing to compare "
            "with; use `replica run`"
        )


def _run_on_replica(
    program: Partitioned, shards: list[Array], options: argparse.Namespace
) -> _TimedRun:
    lowered = Lowered.uniform(program.computation, Sharding.stacked(0, program.replicas), None)
    with local_cluster(program.replicas, threads=options.threads) as client:
        function, compile_seconds = _time(lambda: ClusterFunction(lowered, core_of(client)))
        handles = function.place(shards)
        stacks = function.fetch(function.execute(handles, ExecutionOptions(seed=options.seed)))
        return _TimedRun(
            stacks, compile_seconds, _median_seconds(lambda: function.execute(handles))
        )


def _time(action: Callable[[], T]) -> tuple[T, float]:
    start = time.perf_counter()
    return action(), time.perf_counter() - start


def _median_seconds(action: Callable[[], object]) -> float:
    deadline = time.perf_counter() + _TIMING_SECONDS
    times = [_time(action)[1]]
    while time.perf_counter() < deadline:
        times.append(_time(action)[1])
    return statistics.median(times)


def _report(name: str, ours: Array, theirs: Array, tolerance: float | None) -> bool:
    """Prints a line that compares one result, and returns whether it agrees."""
    type = element_type(ours.dtype)
    if type.real.is_float:
        allowed = _TOLERANCE_BY_BITS[type.real.bits] if tolerance is None else tolerance
        errors = _relative_errors(ours, theirs)
        differs, detail = errors > allowed, f"largest error {errors.max(initial=0):.1e}"
    else:
        differs, detail = ours != theirs, "equal"
    if differs.any():
        at = tuple(np.argwhere(differs)[0].tolist())
        detail = (
            f"DIFFERS in {differs.sum():,} of {differs.size:,}; first at {list(at[1:])} on "
            f"replica {at[0]}: {ours[at]}, but XLA:CPU gives {theirs[at]}"
        )
    elif type.real.is_float and ours.size and not np.isfinite(ours).any():
        detail = "equal, but nothing in it is finite; try other --args"
    print(f"{name}: {shape_of(ours[0, ...])}  {detail}")
    return not differs.any()


def _relative_errors(ours: Array, theirs: Array) -> Array:
    """Each error as a share of the largest magnitude. An unmatched NaN or infinity gives inf."""
    with np.errstate(all="ignore"):
        a, b = ours.astype(np.complex128), theirs.astype(np.complex128)
        scale = np.abs(b[np.isfinite(b)]).max(initial=0) or 1.0
        errors = np.nan_to_num(np.abs(a - b) / scale, nan=np.inf, posinf=np.inf)
    return np.where((a == b) | np.isnan(a) & np.isnan(b), 0.0, errors)
