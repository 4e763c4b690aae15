"""Works out how to join the results of an optimised dump, which no longer says."""

from collections.abc import Sequence

import numpy as np

from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from replica.partitioned.tiling import Tiling


def is_pmap(module: Computation) -> bool:
    """JAX names the arguments of every pmap alike."""
    sources = [p.source.op_name for p in module.parameters if p.source]
    return module.name == "jit__fun" or any(name.startswith("flat_args[") for name in sources)


def likely_tiling(
    blocks: Sequence[Array], arguments: Sequence[tuple[Shape, Tiling]], *, from_pmap: bool
) -> Tiling | None:
    """The tiling that fits each replica's block of one result best, or None if none does.

    A pmap's results have a mapped axis of extent 1. Otherwise equal blocks are copies, and blocks
    that differ are taken to be cut as the arguments are, along dimensions of the same extent.
    """
    dims, replicas = blocks[0].shape, len(blocks)
    if from_pmap and 1 in dims:
        return Tiling.along(dims.index(1), len(dims), replicas)
    first_holder: dict[bytes, int] = {}
    content = np.array([first_holder.setdefault(b.tobytes(), r) for r, b in enumerate(blocks)])
    if len(first_holder) == 1:
        return Tiling.whole(len(dims), replicas)
    if not dims:
        return None
    positions = np.zeros((replicas, len(dims)), np.int64)
    for shape, tiling in sorted(arguments, key=lambda argument: argument[0].dims != dims):
        for axis, cut in enumerate(tiling.blocks.T):
            free = [d for d in range(len(dims)) if not positions[:, d].any()]
            if free and _explains_more(cut, positions, content):
                best = min(free, key=lambda d: (dims[d] != shape.dims[axis], d != axis))
                positions[:, best] = cut
    if _classes(positions, content) > _classes(positions):
        return Tiling.along(0, len(dims), replicas)
    return _tiling_of(positions)


def _classes(*labels: Array) -> int:
    return len(np.unique(np.column_stack(labels), axis=0))


def _explains_more(cut: Array, positions: Array, content: Array) -> bool:
    """Whether equal blocks never straddle the cut, and it is independent of those so far."""
    respects_copies = _classes(content, cut) == _classes(content)
    is_independent = _classes(positions, cut) == _classes(positions) * _classes(cut)
    return bool(cut.any()) and respects_copies and is_independent


def _tiling_of(positions: Array) -> Tiling:
    counts = positions.max(axis=0) + 1
    order = np.argsort(np.ravel_multi_index(tuple(positions.T), counts), kind="stable")
    return Tiling.of(order.reshape(*counts, -1), len(counts))
