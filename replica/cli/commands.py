"""The subcommands of `replica`: each is a function of the parsed options, under their list.

Its docstring is its description in the help. It imports its work only when it is called, so that
`--help` does not load the compiler, and it returns an exit status or None for success.
"""

import contextlib
import dataclasses
import functools
import logging
import math
import operator
import os
import queue
import re
import signal
import sys
from argparse import REMAINDER, ArgumentParser, ArgumentTypeError, Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

from compiler.errors import InvalidArgumentError, NotFoundError
from replica.machine import ONE_BLAS_THREAD, host_name

_Run = Callable[[Namespace], int | None]
_Option = Callable[[ArgumentParser], object]  # adds itself to a parser

_option = functools.partial(operator.methodcaller, "add_argument")


class Command(NamedTuple):
    run: _Run
    summary: str
    options: Sequence[_Option]


def _command(summary: str, *options: _Option) -> Callable[[_Run], Command]:
    return lambda run: Command(run, summary, options)


def _natural(text: str, least: int = 0) -> int:
    if not text.isdecimal() or int(text) < least:
        raise ArgumentTypeError(f"expected a whole number from {least}, got {text!r}")
    return int(text)


def _positive(text: str) -> int:
    return _natural(text, least=1)


def _non_negative(text: str) -> float:
    with contextlib.suppress(ValueError):
        if 0 <= float(text) < math.inf:
            return float(text)
    raise ArgumentTypeError(f"expected a finite number from 0, got {text!r}")


def _seconds(text: str) -> float:
    if not (seconds := _non_negative(text)):
        raise ArgumentTypeError("no run ends in 0 seconds; for no limit, leave it out")
    return seconds


def _axes(text: str) -> list[int | None]:
    return [None if word.strip() == "none" else _natural(word.strip()) for word in text.split(",")]


def _numbers(text: str) -> list[int]:
    words = re.split(r"[,\s]+", text.strip(", "))
    if not all(re.fullmatch(r"0|[1-9]\d*", word) for word in words):  # 1,024 is not 1 and 24
        raise ArgumentTypeError(f"expected a list such as 2,8,1024, got {text!r}")
    return list(map(int, words))


_FILE = _option("file", type=Path, metavar="FILE.hlo", help="HLO text from JAX or XLA")
_PROGRAM_OPTIONS = (
    _FILE,
    _option(
        "--replicas", type=_positive, metavar="N", help="default: what the file was made for, or 1"
    ),
    _option(
        "--threads", type=_positive, default=1, metavar="N", help="for each replica (default: 1)"
    ),
    _option(
        "--args", type=Path, metavar="IN.npz", help="arg0, arg1, ... (default: random, from --seed)"
    ),
    _option("--seed", type=_natural, default=0, help="for random arguments and rng (default: 0)"),
)
_KEYS = _option("--keys", metavar="DIR", required=True, help="from `replica keys`")
_TOPOLOGY = _option(
    "--topology",
    metavar="FILE.toml",
    help="as for `replica simulate`; hosts of one rack get neighbouring replicas",
)


@_command(
    "train on handwritten digits",
    _option("--replicas", type=int, default=2, metavar="N", help="worker processes (default: 2)"),
)
def demo(options: Namespace) -> None:
    """Trains a small network on handwritten digits, with each batch shared among the replicas of
    a local cluster, and prints its accuracy on digits that it has not seen."""
    from replica.cli.demo import run_demo

    run_demo(options.replicas)


@_command(
    "run an HLO file",
    *_PROGRAM_OPTIONS,
    _option("--out", type=Path, metavar="OUT.npz", help="write out0, out1, ... here"),
    _option(
        "--join",
        type=_axes,
        metavar="AXES",
        help="the axis along which to join each result, or 'none' for one copy, as in 0,none",
    ),
    _option("--infeed", type=Path, metavar="FILE", help="shard the rows of a .npy or .npz file"),
    _option("--timeout", type=_seconds, metavar="SECONDS", help="stop after so long"),
)
def run(options: Namespace) -> None:
    """Runs an HLO file on a local cluster. The arguments of a pmap or shard_map dump are split
    over the replicas and its results are joined. Any argument may instead have a leading axis with
    one entry for each replica."""
    from replica.cli.programs.run import run_file

    run_file(options)


@_command(
    "compare an HLO file's result and time with XLA:CPU",
    *_PROGRAM_OPTIONS,
    _option(
        "--tolerance",
        type=_non_negative,
        metavar="SHARE",
        help="the error allowed, as a share of each result's largest magnitude "
        "(default: 1e-9 for f64, 1e-3 for f32, 3e-2 for f16 and bf16; integers must be equal)",
    ),
)
def check(options: Namespace) -> int:
    """Runs an HLO file here and on XLA:CPU, which needs JAX, and compares results and times. The
    status is 1 if a result differs."""
    from replica.cli.programs.check import check_file

    return 0 if check_file(options) else 1


@_command(
    "run a recorded execution again",
    _option("snapshot", metavar="SNAPSHOT", help="a file from Snapshot.save"),
)
def replay(options: Namespace) -> int:
    """Runs a snapshot again. The exit status is 1 if the result differs in any bit."""
    from replica.client.inspection.snapshot import difference, load_snapshot
    from replica.client.replay import replay_target
    from replica.launchers.local.cluster import local_cluster

    snapshot = load_snapshot(options.snapshot)
    with local_cluster(snapshot.replicas) as client:
        if replay_target(snapshot, client.target).name != snapshot.target:
            print(
                f"replica: warning: recorded on {snapshot.target} but replayed on "
                f"{client.target}, which may round differently",
                file=sys.stderr,
            )
            snapshot = dataclasses.replace(snapshot, target=client.target)
        result = client.replay(snapshot)
        verdicts = [
            difference(client.transfer(result, replica), record.result)
            for replica, record in enumerate(snapshot.records)
        ]
    print(f"{snapshot.computation.name}: {result.shape}")
    for replica, verdict in enumerate(verdicts):
        print(f"replica {replica}: {verdict or 'matches the recording'}")
    return int(any(verdicts))


@_command(
    "predict step times on a topology",
    _FILE,
    _option(
        "--topology", type=Path, required=True, metavar="FILE.toml", help="hosts, links and racks"
    ),
    _option(
        "--replicas",
        type=_numbers,
        metavar="2,8,64",
        help="default: what the file was made for, or the powers of two that fit",
    ),
    _option(
        "--args",
        type=Path,
        metavar="IN.npz",
        help="arg0, arg1, ..., which decide the trips of loops (default: random, from --seed)",
    ),
    _option(
        "--fed",
        type=_numbers,
        metavar="1,2",
        help="the arguments that the client streams for each step",
    ),
    _option("--seed", type=_natural, default=0, help="for arguments, rng and jitter"),
    _option("--json", action="store_true", help="print a list in place of the table"),
    _option(
        "--plot",
        type=Path,
        nargs="?",
        const=Path("simulation.png"),
        metavar="FILE.png",
        help="also draw it (default name: simulation.png)",
    ),
)
def simulate(options: Namespace) -> None:
    """Measures one replica's compute on this machine, and adds what the collectives' plans would
    take on the topology's links. Each replica's arguments keep their size, so the global batch
    grows with the count. A topology file starts from: hosts = 8, and under [link], latency = "50us"
    and bandwidth = "10Gbit/s"."""
    from compiler.validation import check_index
    from replica.cli.programs.loading import load_dump, load_one_replica, note
    from replica.simulator.predict.display import new_figure
    from replica.simulator.predict.prediction import forecast, module_workload
    from replica.topology_files import load_topology

    topology = load_topology(options.topology)
    if options.plot:  # before the work, so that a slip does not cost its results
        new_figure(options.plot)
        if not options.plot.parent.is_dir():
            raise NotFoundError(f"--plot must name a file in a folder that exists: {options.plot}")
    _, program = load_dump(options.file)
    shapes = program.computation.program_shape.parameters
    streamed = {check_index("each of --fed", n, len(shapes)) for n in options.fed or ()}
    fed = sum(shapes[n].nbytes for n in streamed) if streamed else None
    workload = module_workload(program.module, load_one_replica(options, program), fed)
    result = forecast(workload, topology, options.replicas, options.seed)
    for text in result.notes:
        note(text)
    print(result.to_json() if options.json else result.table())
    if options.plot:
        result.plot(options.plot)
        note(f"the plot is in {options.plot}")


@_command(
    "make a cluster's key files",
    _option("directory", metavar="DIR", help="made if need be; keys in it are never replaced"),
)
def keys(options: Namespace) -> None:
    """Makes a cluster's key files. Whoever can read them can run code on it."""
    from transport.messages.keys import Keys

    Keys.generate().save(os.path.expanduser(options.directory))
    print(f"made keys in {options.directory}; copy it to each host, and keep it private")


@_command(
    "coordinate a cluster that is started by hand",
    _option(
        "--listen",
        metavar="ADDRESS",
        default="127.0.0.1",
        help="HOST, HOST:PORT or tcp://HOST:PORT (default: %(default)s, port 7420)",
    ),
    _KEYS,
    _option(
        "--replicas",
        metavar="N",
        type=int,
        required=True,
        help="how many copies of each program run together",
    ),
    _option(
        "--devices", metavar="N", type=int, help="the workers to wait for (default: the replicas)"
    ),
    _TOPOLOGY,
)
def serve(options: Namespace) -> None:
    """Coordinates workers from `replica worker`, for one client at a time. Ctrl-C or SIGTERM ends
    it, and its workers too."""
    from replica.coordinator.settings import checked_size
    from replica.launchers.limits import check_descriptors
    from replica.launchers.remote.addresses import listening_address, load_keys
    from replica.launchers.remote.server import CoordinatorServer, network_timing
    from replica.protocol.messages import Failure
    from replica.topology_files import load_topology
    from transport.messages.sockets import Listener

    replicas, devices = checked_size(options.replicas, options.devices)
    topology = load_topology(options.topology) if options.topology is not None else None
    if topology:
        topology.check_room("workers", devices)
    check_descriptors(devices, 2)  # its socket, and at worst an agent's
    timing, address = network_timing(), listening_address(options.listen)
    listener = Listener(address, load_keys(options.keys), timing.heartbeat_seconds)
    server = CoordinatorServer(listener, replicas, devices, topology)
    if options.log_level is None:
        logging.getLogger("replica.coordinator").setLevel(logging.INFO)  # who comes and goes
    endings = queue.SimpleQueue[object]()
    signal.signal(signal.SIGTERM, lambda *_: endings.put(None))
    server.open(endings.put)
    try:
        print(f"listening on {listener.address} for {devices} worker(s)", flush=True)
        if isinstance(failure := endings.get(), Failure):
            raise failure.error()
        server.await_checkpoints()
    finally:
        server.close()


@_command(
    "offer devices to a cluster that is started by hand",
    _option(
        "--connect",
        metavar="ADDRESS",
        default="127.0.0.1",
        help="where `replica serve` listens (default: %(default)s, port 7420)",
    ),
    _KEYS,
    _option(
        "--devices",
        metavar="N",
        type=int,
        help="run N workers as child processes, and more if another host is lost (default: be "
        "one worker)",
    ),
    _option("--threads", metavar="N", type=int, default=1, help="for each replica (default: 1)"),
    _option(
        "--listen",
        metavar="ADDRESS",
        help="for workers on other hosts (default: a free port on the interface that leads to "
        "the coordinator); with --devices, each worker takes a port from this one on",
    ),
)
def worker(options: Namespace) -> int | None:
    """Works for `replica serve` until that ends. If the coordinator gives it up, as after a cut
    link, it starts afresh and joins again. With --devices, workers that die are started again."""
    os.environ.update(ONE_BLAS_THREAD)  # before NumPy loads
    from replica.coordinator.settings import checked_devices, checked_threads
    from replica.launchers.remote.addresses import dialing_address, load_keys, peer_address
    from replica.launchers.remote.worker import work_for

    coordinator, keys = dialing_address(options.connect), load_keys(options.keys)
    listen = None if options.listen is None else peer_address(options.listen)
    threads = checked_threads(options.threads)
    if options.log_level:  # or they would follow the client's level once this worker has joined
        for name in "replica.worker", "replica.transport":
            logging.getLogger(name).setLevel(options.log_level.upper())
    if options.devices is not None:
        from replica.launchers.remote.agent import Agent

        agent = Agent(coordinator, keys, checked_devices(options.devices), threads, listen)
        signal.signal(signal.SIGTERM, lambda *_: agent.terminate())
        print(f"offering {options.devices} device(s) on {host_name()} to {coordinator}", flush=True)
        agent.run()
        return 128 + signal.SIGTERM if agent.is_terminating else None
    print(f"offering a device on {host_name()} to {coordinator}", flush=True)
    if work_for(coordinator, keys, threads, listen=listen):
        print("replica: the coordinator gave this worker up; joining again", file=sys.stderr)
        os.execv(sys.executable, [sys.executable, *sys.orig_argv[1:]])  # this ends any run
    return None


@_command(
    "run a script on a cluster from mpirun or srun",
    _option("--replicas", metavar="N", type=int, help="default: one for each rank"),
    _option("--threads", metavar="N", type=int, default=1, help="for each rank"),
    _TOPOLOGY,
    _option("script", metavar="SCRIPT.py", help="run once, beside rank 0"),
    _option("arguments", nargs=REMAINDER, help="for the script"),
)
def launch(options: Namespace) -> int:
    """Every rank hosts a worker. Rank 0 also runs the script, which calls replica.connect(). The
    exit status is the script's."""
    if options.log_level:
        raise InvalidArgumentError(
            "--log-level does not go with launch, whose logs go to the script; there, call "
            f'logging.getLogger("replica").setLevel("{options.log_level.upper()}")'
        )
    environment = dict(os.environ)
    os.environ.update(ONE_BLAS_THREAD)  # before NumPy loads
    from replica.launchers.remote.on_mpi import run_rank
    from replica.topology_files import load_topology

    topology = load_topology(options.topology) if options.topology is not None else None
    command = [sys.executable, options.script, *options.arguments]
    return run_rank(command, environment, options.replicas, options.threads, topology)
