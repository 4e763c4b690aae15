"""`replica simulate`: predicts an HLO file's step time on a cluster that need not exist."""

import argparse

from compiler.errors import InvalidArgumentError, NotFoundError
from compiler.validation import check_index
from replica.cli.programs.loading import (
    argument_shardings,
    is_per_replica,
    load_arguments,
    load_dump,
    note,
)
from replica.simulator.predict.forecast import new_figure
from replica.simulator.predict.prediction import forecast
from replica.simulator.predict.workloads import Workload, module_workload
from replica.topology_files import load_topology


def simulate_file(options: argparse.Namespace) -> None:
    topology = load_topology(options.topology)
    if options.plot:  # before the work, so that a slip does not cost its results
        new_figure(options.plot)
        if not options.plot.parent.is_dir():
            raise NotFoundError(f"--plot must name a file in a folder that exists: {options.plot}")
    result = forecast(_load_workload(options), topology, options.counts, options.seed)
    for text in result.notes:
        note(text)
    print(result.to_json() if options.json else result.table())
    if options.plot:
        result.plot(options.plot)
        note(f"the plot is in {options.plot}")


def _load_workload(options: argparse.Namespace) -> Workload:
    program = load_dump(options).program
    shapes = program.computation.program_shape.parameters
    fed = sum(shapes[check_index("each of --fed", n, len(shapes))].nbytes for n in set(options.fed))
    arrays = load_arguments(options, program, len(shapes))
    shardings = argument_shardings(program, arrays)
    if is_per_replica(shardings):
        raise InvalidArgumentError(
            f"{options.args} has an argument for each replica, but only one replica is measured; "
            "leave out the leading replica axis"
        )
    shards = [sharding.shard(array, 0) for sharding, array in zip(shardings, arrays)]
    return module_workload(program.module, shards, fed)
