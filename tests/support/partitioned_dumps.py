"""Run as a script: writes JAX's multi-device dumps, with XLA:CPU's results, into a folder.

It needs a process of its own, because JAX fixes its device count when it starts.
"""

import os
import sys
from pathlib import Path

import numpy as np

DEVICES = 4
BOTH_STAGES = [
    *("pmap", "pmap_axes", "collectives", "two_axes", "two_regions"),
    *("automatic", "equal_blocks", "sum_in_blocks"),
]
UNOPTIMISED = ["surrounded", "in_a_loop", "partly_manual", "nested", "stacked_axes", "no_arguments"]
UNOPTIMISED_CASES = [
    f"{name}-{form}" for name in BOTH_STAGES + UNOPTIMISED for form in ("shardy", "gspmd")
]


def programs():
    import jax
    import jax.numpy as jnp
    from jax import lax
    from jax.sharding import Mesh, NamedSharding
    from jax.sharding import PartitionSpec as P

    line = Mesh(np.array(jax.devices()), ("i",))
    grid = Mesh(np.array(jax.devices()).reshape(2, 2), ("a", "b"))
    x = np.random.default_rng(0).normal(size=(4, 8)).astype(np.float32)

    def on(mesh, f, ins, outs, **options):
        return jax.shard_map(f, mesh=mesh, in_specs=ins, out_specs=outs, **options)

    def collectives(v):
        ring = [(i, (i + 1) % DEVICES) for i in range(DEVICES)]
        return (
            lax.ppermute(v, "i", ring) * lax.axis_index("i"),
            lax.all_gather(v, "i", tiled=True).sum(0, keepdims=True) + v,
            lax.psum_scatter(v, "i", scatter_dimension=1, tiled=True),
            lax.all_to_all(v.reshape(4, 2), "i", 0, 0).reshape(1, 8),
            lax.pmax(v, "i") - lax.pmin(v, "i", axis_index_groups=[[0, 3], [2, 1]]) * v,
        )

    def by_columns(v):
        return lax.psum(v, "b") + lax.axis_index("a")

    columns = on(grid, by_columns, P("b", "a"), P(None, "a"))
    centre = on(line, lambda v: v - lax.pmean(v, "i"), P("i"), P("i"))
    double = on(line, lambda v: v * (1 + lax.axis_index("i")), P("i"), P("i"))
    across = on(line, lambda v: v[::-1] + lax.axis_index("i"), P(None, "i"), P(None, "i"))
    inner = jax.shard_map(
        lambda v: v * lax.psum(v, "b"),
        in_specs=P(None, "b"),
        out_specs=P(None, "b"),
        axis_names={"b"},
    )
    rows = NamedSharding(line, P("i"))
    return {
        "pmap": (jax.pmap(lambda v: (lax.psum(v, "i"), v.sum()), "i"), x),
        "pmap_axes": (
            jax.pmap(lambda v, w: (v + w, w), in_axes=(1, None), out_axes=(1, None)),
            x.T,
            x[0],
        ),
        "collectives": (jax.jit(on(line, collectives, P("i"), P("i"), check_vma=False)), x),
        "two_axes": (jax.jit(columns), x),
        "two_regions": (jax.jit(lambda v: double(centre(v))), x),
        "automatic": (
            jax.jit(lambda v, w: (jnp.tanh(v @ w), v.sum(0)), in_shardings=(rows, None)),
            x,
            x.T,
        ),
        "equal_blocks": (
            jax.jit(lambda v: (jnp.minimum(v, -9), v.T, v.sum()), in_shardings=rows),
            x,
        ),
        "sum_in_blocks": (jax.jit(on(line, lambda v: lax.psum(v, "i"), P("i"), P("i"))), x),
        "surrounded": (jax.jit(lambda v: (columns(v * 2) + 1, v.sum(), across(double(v)))), x),
        "in_a_loop": (
            jax.jit(lambda v: lax.fori_loop(0, 3, lambda _, u: across(u).cumsum(1), v)),
            x,
        ),
        "partly_manual": (
            jax.jit(on(grid, lambda v: lax.psum(v, "b"), P("b"), P(), axis_names={"b"})),
            x,
        ),
        "nested": (jax.jit(on(grid, lambda v: inner(v) + 1, P("a"), P("a"), axis_names={"a"})), x),
        "stacked_axes": (jax.jit(on(grid, lambda v: v + 1, P(("b", "a")), P(None, ("a", "b")))), x),
        "no_arguments": (jax.jit(on(grid, lambda: lax.axis_index("a")[None], (), P("a"))),),
    }


def write(folder, name, text, arguments, results, **blocks):
    (folder / f"{name}.hlo").write_text(text)
    arrays = {f"arg{n}": a for n, a in enumerate(arguments)} | blocks
    np.savez(folder / f"{name}.npz", **arrays, **{f"out{n}": r for n, r in enumerate(results)})


def main(folder):
    os.environ["XLA_FLAGS"] = f"--xla_force_host_platform_device_count={DEVICES}"
    os.environ["JAX_PLATFORMS"] = "cpu"
    import jax

    results = {}
    for name, (function, *arguments) in programs().items():
        lowered = function.lower(*arguments)
        results[name] = jax.tree.leaves(function(*arguments))
        write(folder, f"{name}-shardy", lowered.as_text("hlo"), arguments, results[name])
        if name in BOTH_STAGES:
            compiled = lowered.compile()
            placed = map(jax.device_put, arguments, jax.tree.leaves(compiled.input_shardings))
            blocks = {
                f"{kind}_blocks{n}": np.stack([shard.data for shard in array.addressable_shards])
                for kind, arrays in (("arg", placed), ("out", results[name]))
                for n, array in enumerate(arrays)
            }
            write(
                folder, f"{name}-optimised", compiled.as_text(), arguments, results[name], **blocks
            )
    jax.config.update("jax_use_shardy_partitioner", False)
    for name, (function, *arguments) in programs().items():
        text = function.lower(*arguments).as_text("hlo")
        write(folder, f"{name}-gspmd", text, arguments, results[name])


if __name__ == "__main__":
    main(Path(sys.argv[1]))
