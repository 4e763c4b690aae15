"""The batching, tangent and gradient rules of each opcode that is not elementwise, against JAX's.

Each function is lowered to HLO before any transform, so that our rules transform its opcodes, and
JAX's rules its primitives. The elementwise ops have such tests of their own.
"""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from evaluation import evaluate_replicas
from jax import lax
from opcode_rows import CLUSTER_ROWS, ROWS

import replica
from compiler.hlo.instruction import all_instructions
from compiler.hlo.rewrite import inline, rewrite
from compiler.ops.catalogue import OPS
from compiler.ops.elementwise import Elementwise
from compiler.text.parser import parse_hlo
from replica.frontend.tracer.tracing import call_computation, trace
from replica.jax.lowering import lower_per_replica

pytestmark = pytest.mark.slow

EXAMPLES, REPLICAS = 3, 4


def _start(x):
    """An index that differs between the examples, and may be out of bounds."""
    return (x.ravel()[0] * 4).astype(int)


def _indices(x):
    return (x[:, 0] * 3).astype(int)


def _triangle(x):
    return jnp.eye(len(x)) * 9 + x + x.T


def _unpool(x, y):
    _, pullback = jax.vjp(lambda z: lax.reduce_window(z, -np.inf, lax.max, (3,), (2,), "SAME"), x)
    return pullback(y)


def _halve_until_small(x):
    return lax.while_loop(lambda y: abs(y).sum() > 1, lambda y: jnp.sin(y) / 2, x)


# A function, and the shapes of its arguments.
LOCAL = {
    "parameter": (lambda x, y: (y, x), (), (7,)),
    "constant": (lambda x: x * np.arange(7, dtype="f4"), (7,)),
    "tuple": (lambda x: (x, -x), (7,)),
    "get-tuple-element": (lambda x: lax.top_k(x, 2)[0], (7,)),
    "compare": (lambda x, y: (x < y) * x, (7,), (7,)),
    "select": (lambda x, y: lax.select(x > 0, x, y), (7,), (7,)),
    "clamp": (lambda low, x: lax.clamp(low - 1, x, low + 1), (), (9,)),
    "convert": (lambda x: (x.astype("c8").real, x.astype(int) * x), (7,)),
    "bitcast-convert": (lambda x: x * (lax.bitcast_convert_type(x, "i4") >> 31), (7,)),
    "reduce-precision": (lambda x: lax.reduce_precision(x, 5, 10), (7,)),
    "broadcast": (lambda x: lax.broadcast_in_dim(x, (2, 3, 4, 7), (1, 3)), (3, 7)),
    "reshape": (lambda x: x.reshape(3, 1, 14), (6, 7)),
    "transpose": (lambda x: x.transpose(2, 0, 1), (2, 3, 7)),
    "slice": (lambda x: lax.slice(x, (1, 2), (8, 7), (3, 2)), (9, 7)),
    "reverse": (lambda x: lax.rev(x, (1,)), (3, 7)),
    "pad": (lambda x, fill: lax.pad(x, fill, [(-2, 1, 1), (3, -1, 2)]), (7, 3), ()),
    "concatenate": (lambda x, y: jnp.concatenate([x, y, x], 1), (2, 1), (2, 7)),
    "iota": (lambda x: x * lax.iota("f4", 7), (7,)),
    "dynamic-slice": (lambda x, i: lax.dynamic_slice(x, (_start(i), 1), (2, 3)), (5, 7), ()),
    "dynamic-update-slice": (
        lambda x, y: lax.dynamic_update_slice(x, y, (_start(y), 1)),
        (5, 7),
        (2, 3),
    ),
    "gather": (lambda x, i: x.at[_indices(i)].get(mode="clip"), (5, 3), (7, 1)),
    "scatter": (
        lambda x, y: [getattr(x.at[_indices(y)], f)(y) for f in ("add", "max", "min")],
        (5, 3),
        (7, 3),
    ),
    "opt-barrier": (lambda x, y: lax.optimization_barrier((x, x * y)), (7,), ()),
    "reduce": (lambda x: (x.sum((0, 2)), x.prod(1), x.max(0), x.min(2)), (2, 3, 7)),
    "reduce-window": (
        lambda x: [
            lax.reduce_window(x, start, f, (2, 3), (2, 1), [(1, 0), (2, 0)])
            for start, f in [(0.0, lax.add), (-np.inf, lax.max), (np.inf, lax.min)]
        ],
        (5, 7),
    ),
    "select-and-scatter": (_unpool, (9,), (5,)),
    "sort": (lambda x, y: lax.sort((x, y), 0), (9, 2), (9, 2)),
    "topk": (lambda x: lax.top_k(x, 3)[0], (2, 9)),
    "dot": (lambda x, y: jnp.einsum("ibk,kjb->bij", x, y), (3, 2, 7), (7, 4, 2)),
    "convolution": (
        lambda x, w: lax.conv_general_dilated(x, w, [2], [(1, 2)], None, [2], None, 2),
        (2, 4, 9),
        (6, 2, 3),
    ),
    "fft": (lambda x, y: jnp.fft.irfft(jnp.fft.fft(x + 1j * y)[:4] * jnp.fft.rfft(y)), (7,), (7,)),
    "cholesky": (lambda x: jnp.linalg.cholesky(_triangle(x)), (4, 4)),
    "triangular-solve": (lambda x, y: lax.linalg.triangular_solve(_triangle(x), y), (4, 4), (3, 4)),
    "while": (_halve_until_small, (3,)),
    "conditional": (lambda x: lax.switch(_start(x), [jnp.sin, jnp.square, jnp.flip], x), (7,)),
}
COLLECTIVES = {
    "partition-id": (lambda x: x * lax.axis_index("r"), (7,)),
    "all-reduce": (lambda x: lax.psum(x * x, "r"), (7,)),
    "all-gather": (lambda x: lax.all_gather(x, "r", axis=1, tiled=True), (3, 2)),
    "reduce-scatter": (lambda x: lax.psum_scatter(x, "r", scatter_dimension=1, tiled=True), (3, 8)),
    "all-to-all": (lambda x: lax.all_to_all(x, "r", 0, 1, tiled=True), (8, 3)),
    "collective-permute": (lambda x: lax.ppermute(x, "r", [(0, 1), (1, 3), (3, 2), (2, 0)]), (7,)),
}
# JAX has no primitive for these, or no rule for it. Loops and finite differences check them.
NOT_IN_JAX = {
    *("after-all", "add-dependency", "bitcast", "copy", "custom-call", "domain"),
    *("call", "fusion", "map"),
    *("batch-norm-training", "batch-norm-inference", "batch-norm-grad", "collective-broadcast"),
    *("get-dimension-size", "replica-id", "stochastic-convert"),
    *("rng", "rng-bit-generator", "rng-get-and-update-state"),
}


def _lower(function, shapes, replicas):
    """One replica's computation."""
    avals = [jax.core.ShapedArray(shape, np.float32) for shape in shapes]
    if replicas > 1:
        return lower_per_replica(function, avals, "f", "r", replicas).computation
    traced = jax.jit(function, keep_unused=True).trace(*avals)
    lowered = traced.lower(lowering_platforms=("tpu",))  # which makes no calls of LAPACK
    return parse_hlo(lowered.compiler_ir("hlo").as_hlo_text(print_large_constants=True))


def _without_calls(computation):
    def inlined(x):
        return inline(x["to_apply"], x.operands)[0] if x.op is OPS["call"] else None

    return rewrite(computation, inlined)


def _derivatives(library, function, has_gradient):
    """The function's values, its tangents, and the pullback of those."""

    def of_example(xs, directions):
        values, tangents = library.jvp(function, xs, directions)
        if not has_gradient:
            return values, tangents
        return values, tangents, library.vjp(function, *xs)[1](tangents)

    return of_example


@pytest.mark.parametrize(
    ("opcode", "shared"),
    [
        (name, n)
        for name, row in (LOCAL | COLLECTIVES).items()
        for n in (None, *range(len(row) - 1))
    ],
)
def test_batched_tangents_and_gradients_are_those_of_jax(opcode, shared):
    function, *shapes = (LOCAL | COLLECTIVES)[opcode]
    replicas = REPLICAS if opcode in COLLECTIVES else 1
    has_gradient = opcode not in ("while", "conditional")  # `replica.cond` has a rule of its own
    computation = _without_calls(_lower(function, shapes, replicas))
    assert opcode in {x.op.name for x in all_instructions(computation)}

    rng = np.random.default_rng(0)
    xs, directions = (
        [rng.standard_normal((replicas, EXAMPLES, *shape), "f4") for shape in shapes] for _ in "xd"
    )
    axes = [0] * len(xs)
    if shared is not None:
        xs[shared], axes[shared] = xs[shared][:, 0], None
    given = [([x[r] for x in xs], [d[r] for d in directions]) for r in range(replicas)]

    ours = _derivatives(replica, lambda *ys: call_computation(computation, *ys), has_gradient)
    program = trace(replica.vmap(ours, (axes, 0)), *given[0], replicas=replicas).computation
    actual = evaluate_replicas(program, [[*x, *d] for x, d in given])

    on_replicas = jax.vmap(lambda *ys: jax.tree.leaves(function(*ys)), axis_name="r")
    theirs = _derivatives(jax, on_replicas, has_gradient)
    in_axes = tuple(None if axis is None else 1 for axis in axes), 1
    expected = jax.tree.leaves(jax.jit(jax.vmap(theirs, in_axes, 1))(tuple(xs), tuple(directions)))
    for got, want in zip(zip(*actual), expected, strict=True):
        np.testing.assert_allclose(np.stack(got), want, rtol=2e-5, atol=2e-5)


def test_every_opcode_is_compared_or_unknown_to_jax():
    asynchronous = "-start", "-update", "-done"
    others = {
        name
        for name in ROWS | CLUSTER_ROWS
        if not isinstance(OPS[name], Elementwise) and not name.endswith(asynchronous)
    }
    assert others == {*LOCAL, *COLLECTIVES, *NOT_IN_JAX}
