"""Real devices and entry points, with a Python script in place of compiled code."""

import ctypes
import functools
import itertools
import os

import numpy as np

from compiler.hlo.shape import Shape
from compiler.hlo.types import F32, F64, S8, S64
from compiler.lir import llvm
from compiler.lir.function import Module
from compiler.lir.memory import Pointer
from compiler.lir.target import native_target
from compiler.lir.value import POINTER
from compiler.runtime import abi
from compiler.runtime.abi import Entry
from compiler.runtime.program import Collective, Program, Site
from transport.device.affinity import CpuDemand
from transport.device.executor import DeviceExecutor
from transport.shm.device_memory import DeviceMemory
from transport.shm.launch_queue import LaunchQueue

# Subtraction shows any change in the order of operands, and rounding any change of tree.
REDUCERS = {F32: np.add, F64: np.add, S8: np.subtract}


@functools.cache
def combiners():
    module = Module(native_target())
    for type, reducer in REDUCERS.items():
        with module.function(type.name, [POINTER] * 4 + [S64], export=True) as f:
            out, copy, left, right = (Pointer(address, type) for address in f.parameters[:4])
            with f.loop(f.parameters[4]) as i:
                out[i] = copy[i] = left[i] + right[i] if reducer is np.add else left[i] - right[i]
    return llvm.load(llvm.emit_object(module), [type.name for type in REDUCERS])


class Ended(Exception):
    """An entry point returned a status other than OK."""


class Script:
    """Stands in for a LoadedProgram: `body(run)` is the program."""

    constants_address = 0

    def __init__(self, sites, body):
        self.sites, self.body, self.result, self.error = sites, body, None, None
        self._function = abi.RunFunction(self._run)
        self.address = ctypes.cast(self._function, ctypes.c_void_p).value

    def symbol(self, name):
        return combiners()[name]

    def _run(self, runtime, arguments, results, arena, constants):
        try:
            table = abi.Runtime.from_address(runtime)
            self.result = self.body(Run(self.sites, table, arguments, results, arena))
        except Ended as ended:
            return ended.args[0]
        except BaseException as error:
            self.error = error
            return abi.ABORTED
        return abi.OK


class Run:
    def __init__(self, sites, runtime, arguments, results, arena):
        self.sites, self.runtime, self.replica = sites, runtime, runtime.replica
        self.arguments = ctypes.cast(arguments, ctypes.POINTER(ctypes.c_void_p))
        self.results = ctypes.cast(results, ctypes.POINTER(ctypes.c_void_p))
        self.arena = view(arena, Shape(np.uint8, (arena_bytes(sites),)))

    def call(self, number, *operands, private=False, in_place=False):
        """Visits a site. Buffers are in the arena unless private, and are spoilt afterwards."""
        site, buffers, offset = self.sites[number], [], 0
        for shape in (*site.operands, *site.results):
            place = np.empty(shape.nbytes, np.uint8) if private else self.arena[offset:]
            place[: shape.nbytes] = 0xAB
            buffers.append(np.ndarray(shape.dims, shape.dtype, place))
            offset += -(-shape.nbytes // 64) * 64
        if in_place:
            buffers[len(operands) :] = buffers[: len(operands)]
        for buffer, operand in zip(buffers, operands):
            buffer[...] = operand
        pointers = (ctypes.c_void_p * len(buffers))(*(b.ctypes.data for b in buffers))
        entry = abi.EntryPoint(getattr(self.runtime, site.entry.value))
        if code := entry(self.runtime.context, number, pointers):
            raise Ended(code)
        results = [buffer.copy() for buffer in buffers[len(operands) :]]
        for buffer in buffers:
            buffer[...] = 99
        return results


def view(address, shape):
    return np.ndarray(shape.dims, shape.dtype, (ctypes.c_char * shape.nbytes).from_address(address))


def resident_bytes(memory):
    pid, descriptor, _ = memory.locator.split(":")
    return os.stat(f"/proc/{pid}/fd/{descriptor}").st_blocks * 512


def arena_bytes(sites):
    needs = (sum(s.nbytes + 64 for s in (*site.operands, *site.results)) for site in sites)
    return 64 + max(needs, default=0)


def program(sites, temporary_bytes=None):
    temporary_bytes = temporary_bytes or arena_bytes(sites)
    return Program(
        "script", b"", b"", "", 1, (), Shape.tuple_of(), tuple(sites), (), temporary_bytes, 0
    )


def no_host_call(site, operands, results):
    raise AssertionError("no host call was expected")


class Rig:
    """Devices in this process. With `networks`, replicas of different `hosts` use those."""

    def __init__(self, replicas, hosts=None, networks=None, threads=1, queue_bytes=1 << 16):
        self.memories = [DeviceMemory.create(queue_bytes) for _ in range(replicas)]
        self.networks = networks or [None] * replicas
        self.devices = [
            DeviceExecutor(memory, replica, threads, network=self.networks[replica])
            for replica, memory in enumerate(self.memories)
        ]
        self.launches = LaunchQueue(self.memories)
        self.runs = itertools.count(1)
        self.scripts = []
        self.place(hosts or [0] * replicas)

    def place(self, hosts, demand=None):
        addresses = [network and network.address for network in self.networks]
        for own, device in zip(hosts, self.devices):
            peers = zip(hosts, self.memories, addresses)
            demands = demand and {r: demand for r, host in enumerate(hosts) if host == own}
            device.connect([near if h == own else far for h, near, far in peers], hosts, demands)

    def pretend_each_has_a_core(self, hosts=None):
        cpus = tuple(sorted(os.sched_getaffinity(0)))
        self.place(hosts or [0] * len(self.devices), CpuDemand(1, cpus, len(self.devices)))

    def bind(self, sites, body, host_call=no_host_call, on_receive=None):
        self.scripts = [Script(sites, body) for _ in self.devices]
        for device, script in zip(self.devices, self.scripts):
            device.bind(0, program(sites), script, host_call, on_receive)

    def start(self, sites, body, **binding):
        self.bind(sites, body, **binding)
        self.launches.start(next(self.runs), 0, 0, b"", b"")

    def finish(self):
        """Each replica's code, once all have ended."""
        assert self.launches.join(60), [memory.status() for memory in self.memories]
        for script in self.scripts:
            if script.error:
                raise script.error
        return [outcome.code for outcome in self.launches.outcomes()]

    def abort(self):
        for memory in self.memories:
            memory.abort()
        return self.finish()

    def run(self, sites, body, **binding):
        self.start(sites, body, **binding)
        assert not any(self.finish()), [device.failure for device in self.devices]
        return [script.result for script in self.scripts]

    def __enter__(self):
        return self

    def __exit__(self, *error):
        for part in (*self.devices, *filter(None, self.networks), *self.memories):
            part.close()


def queue_site(entry, shape, **fields):
    side = "results" if entry in (Entry.INFEED, Entry.RECEIVE) else "operands"
    return Site(entry, entry.value, shape=shape, **{side: tuple(shape.leaves())}, **fields)


def collective_site(kind, groups, *blocks):
    """`blocks` are one-dimensional; operands or results hold one for each member where need be."""
    wide = tuple(block.with_dims((block.size * len(groups[0]),)) for block in blocks)
    operands = wide if kind in (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL) else blocks
    results = wide if kind in (Collective.ALL_GATHER, Collective.ALL_TO_ALL) else blocks
    return Site(
        Entry.COLLECTIVE,
        kind.value,
        operands,
        results,
        collective=kind,
        groups=tuple(map(tuple, groups)),
        combiners=tuple(block.type.name for block in blocks),
    )


def every_collective(replicas, sizes, seed=0):
    """Each kind at each size in bytes, over everybody and over shuffled groups."""
    random, sites = np.random.default_rng(seed), []
    for kind, size in itertools.product(Collective, sizes):
        order = random.permutation(replicas).tolist()
        half = replicas // 2
        if kind is Collective.PERMUTE:
            ring = [(r, (r + 1) % replicas) for r in range(replicas)]
            groupings = [ring, list(zip(order, random.permutation(replicas).tolist()))[: half + 1]]
        elif kind is Collective.BROADCAST:
            groupings = [[order], [order[: half + 1]]]
        elif half and (kind is Collective.ALL_REDUCE or replicas % 2 == 0):
            groupings = [[range(replicas)], [order[:half], order[half:]]]
        else:
            groupings = [[range(replicas)], [order]]
        mixed = Shape(S8, (size % 1000,)), Shape(F64, (size // 16,)), Shape(F32, (size // 9,))
        sites.append(collective_site(kind, groupings[0], Shape(F32, (size // 4,))))
        sites.append(collective_site(kind, groupings[1], *mixed))
    return sites


def operands_of(site, replica, step):
    random = np.random.default_rng([replica, step])
    return [(random.random(s.dims, np.float32) * 100).astype(s.dtype) for s in site.operands]


def tree(reducer, values):
    """Pairs neighbours level by level, which is the design's tree built from below."""
    while len(values) > 1:
        pairs = [values[i : i + 2] for i in range(0, len(values), 2)]
        values = [reducer(*pair) if len(pair) == 2 else pair[0] for pair in pairs]
    return values[0]


def expected_results(site, replica, step):
    kind, zeros = site.collective, [np.zeros(s.dims, s.dtype) for s in site.results]
    if kind is Collective.PERMUTE:
        sources = [source for source, target in site.groups if target == replica]
        return operands_of(site, sources[0], step) if sources else zeros
    group = next((group for group in site.groups if replica in group), None)
    if kind is Collective.BROADCAST:
        return operands_of(site, group[0], step) if group else zeros
    results = []
    for shape, *values in zip(site.operands, *(operands_of(site, m, step) for m in group)):
        if kind in (Collective.REDUCE_SCATTER, Collective.ALL_TO_ALL):
            values = [np.split(value, len(group))[group.index(replica)] for value in values]
        reduces = kind in (Collective.ALL_REDUCE, Collective.REDUCE_SCATTER)
        results.append(tree(REDUCERS[shape.type], values) if reduces else np.concatenate(values))
    return results


def check_collective(run, number, step, private=False, in_place=False):
    site = run.sites[number]
    operands = operands_of(site, run.replica, step)
    in_place = in_place and site.collective is Collective.ALL_REDUCE
    results = run.call(number, *operands, private=private, in_place=in_place)
    for result, expected in zip(results, expected_results(site, run.replica, step), strict=True):
        assert result.tobytes() == expected.tobytes(), (run.replica, site)


def check_every_collective(run):
    for number in range(len(run.sites)):
        check_collective(run, number, number, private=(number + run.replica) % 3 == 0)
        if run.sites[number].collective is Collective.ALL_REDUCE:
            check_collective(
                run, number, number + 1, (number + run.replica) % 5 == 0, in_place=True
            )
