"""How the time to plan a collective, and a worker's peers, grow with the cluster.

python benchmarks/planning.py [--replicas 128,512,2048]

It times what a worker does for a site when a program is loaded: the plan, its sends and receives,
and its native tables. Each cell has the most CPU time among a few replicas and four sizes, from a
scalar to 1 GiB, with nothing cached; and the most peers that one of them has on other hosts.
"""

import argparse
import gc
import itertools
import time

import numpy as np

from compiler.hlo.shape import Shape
from compiler.runtime.abi import Entry
from compiler.runtime.program import Collective, Site
from transport.collectives import placement, schedule
from transport.native.records import Tables

SIZES = 4, 1 << 20, 100 << 20, 1 << 30  # of the operand or the result, whichever is larger
LAYOUTS = {  # the host of replica r among n
    "16 hosts": lambda r, n: r * 16 // n,
    "32 to a host": lambda r, n: r // 32,
    "32 to a host, but one lost": lambda r, n: r // 32 if r < n - 32 else r % (n // 32 - 1),
    "32 to a host, and one alone": lambda r, n: r // 32 if r < n - 1 else -1,
    "1 to a host": lambda r, n: r,
}


def site_of(kind: Collective, replicas: int, nbytes: int) -> Site:
    operand = result = whole = Shape(np.float32, (nbytes // 4,))
    block = whole.with_dims((max(1, whole.size // replicas),))
    blocks, groups = block.with_dims((block.size * replicas,)), (tuple(range(replicas)),)
    match kind:
        case Collective.ALL_GATHER:
            operand, result = block, blocks
        case Collective.REDUCE_SCATTER:
            operand, result = blocks, block
        case Collective.ALL_TO_ALL:
            operand = result = blocks
        case Collective.PERMUTE:
            groups = tuple((r, (r + 1) % replicas) for r in range(replicas))
    return Site(Entry.COLLECTIVE, "", (operand,), (result,), collective=kind, groups=groups)


def plan(site: Site, replica: int, hosts: list[int]) -> tuple[float, int]:
    """The seconds that it takes, and the peers on other hosts."""
    placement._placement.cache_clear()
    gc.collect()
    start, tables, combiners = time.process_time(), Tables(), [1]
    local, exchanges = schedule.plan_on_host(site, replica, hosts)
    sharing = schedule.CoreSharing(is_crowded=False, core_of={})
    schedule.build_schedule(site, local, combiners, 0, tables, replica, sharing)
    for exchange in exchanges:
        for stage in exchange.stages:
            schedule.round_record(site, stage.moves, combiners, tables)
    seconds = time.process_time() - start
    return seconds, len({peer for each in exchanges for peer in (*each.sends, *each.receives)})


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--replicas", default="128,512,2048")
    counts = list(map(int, parser.parse_args().replicas.split(",")))
    gc.freeze()
    for name, host_of in LAYOUTS.items():
        print(f"\n{name:28}", *(f"{count:>11,} replicas" for count in counts))
        for kind in Collective:
            cells = []
            for count in counts:
                hosts = [host_of(replica, count) for replica in range(count)]
                cases = itertools.product(SIZES, (0, count // 2 + 1, count - 1))
                found = [plan(site_of(kind, count, size), r, hosts) for size, r in cases]
                seconds, peers = map(max, zip(*found))
                cells.append(f"{seconds * 1e3:6.1f} ms {peers:4} peers")
            print(f"  {kind.value:26}", *cells, flush=True)


if __name__ == "__main__":
    main()
