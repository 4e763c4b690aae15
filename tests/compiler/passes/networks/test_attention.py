"""Fused attention, however it is written, against the evaluator's unfused answer."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from compiled import optimised, run_in_pieces
from emulation import emulated
from evaluation import evaluate

from compiler.hlo.values import flatten
from compiler.lir.target import host_target
from compiler.lir.tuning import Tuning
from compiler.ops.attention.record import attention
from compiler.ops.attention.rows import RowFunction
from compiler.pipeline import compile_program
from compiler.runtime.loader import LoadedProgram
from compiler.text.parser import parse_hlo

EAGER = Tuning(
    min_attention_scores=0, min_recomputed_keys=0, max_repeated_share=1, min_parallel_cycles=1
)
QUERIES, KEYS = 75, 83


def normal(*dims, seed=0):
    return np.random.default_rng([seed, *dims]).standard_normal(dims, np.float32)


def heads(queries=QUERIES, keys=KEYS, groups=2):
    return [
        normal(2, queries, 2, 9),
        normal(2, keys, groups, 9),
        normal(2, keys, groups, 9, seed=1),
    ]


def attend(weigh):
    def function(q, k, v, *rest):
        weights = weigh(jnp.einsum("bqhd,bkhd->bhqk", q, k) / 3, *rest)
        return jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    return function


def with_gradient(function):
    def both(q, k, v, *rest):
        result, pullback = jax.vjp(lambda *each: function(*each, *rest), q, k, v)
        return result, *pullback(jnp.cos(result))

    return both


def lowered(function, *arguments):
    return parse_hlo(jax.jit(function, keep_unused=True).lower(*arguments).as_text("hlo"))


class Fused:
    def __init__(self, function, *arguments, target=None):
        self.computation = lowered(function, *arguments)
        target = dataclasses.replace(target or host_target(), tuning=EAGER)
        self.program = compile_program(self.computation, target=target, verifies=True)

    def check(self, *arguments, tolerance=2e-5):
        whole = LoadedProgram(self.program).call(*arguments)
        pieces, _ = run_in_pieces(self.program, arguments, threads=3)
        with np.errstate(all="ignore"):
            expected = flatten(evaluate(self.computation, arguments))
        for results in zip(whole, pieces, expected, strict=True):
            got, again, wanted = (np.asarray(x, np.float32) for x in results)
            np.testing.assert_array_equal(got, again)
            scale = abs(wanted[np.isfinite(wanted)]).max(initial=0)
            np.testing.assert_allclose(got, wanted, rtol=0, atol=tolerance * scale)


def causal(scores):
    return jnp.tri(*scores.shape[-2:], dtype=bool)


def by_hand(scores):
    biased = scores + (1 - jnp.tril(jnp.ones(scores.shape[-2:]))) * -1e9
    terms = jnp.exp(biased - biased.max(-1, keepdims=True))
    return terms / terms.sum(-1, keepdims=True)


def capped_with_dropout(scores):
    weights = jax.nn.softmax(jnp.where(causal(scores), 5 * jnp.tanh(scores / 5), -jnp.inf))
    keeps = (jnp.arange(scores.size).reshape(scores.shape) * 7919 % 11) > 2
    return jnp.where(keeps, weights * 1.25, 0)


def with_merged_heads(q, k, v):
    """The products and the softmax each divide the batch and the heads in their own way."""
    batch, queries, count, depth = q.shape
    rows, columns = (x.swapaxes(1, 2).reshape(batch * count, -1, depth) for x in (q, k))
    scores = (rows @ columns.swapaxes(1, 2)).reshape(batch, count, queries, -1)
    weights = jax.nn.softmax(
        jnp.where(
            causal(scores),
            scores + jnp.arange(count)[:, None, None] * jnp.arange(k.shape[1]) / 9,
            -1e30,
        )
    )
    return weights.reshape(batch * count, queries, -1) @ v.swapaxes(1, 2).reshape(columns.shape)


WINDOWED = functools.partial(jax.nn.dot_product_attention, is_causal=True, local_window_size=(9, 0))
SPELLINGS = {
    "by hand": (attend(by_hand), 2),
    "capped, with dropout": (attend(capped_with_dropout), 2),
    "with merged heads": (with_merged_heads, 2),
    "a window, with shared keys": (WINDOWED, 1),
}


@pytest.mark.parametrize("name", SPELLINGS)
def test_results_and_gradients_match(name):
    function, groups = SPELLINGS[name]
    arguments = heads(groups=groups)
    Fused(with_gradient(function), *arguments).check(*arguments)


@pytest.mark.parametrize("name", SPELLINGS)
def test_each_spelling_is_two_kernels_that_can_skip_keys(name):
    function, groups = SPELLINGS[name]
    computation = optimised(lowered(with_gradient(function), *heads(256, 256, groups)))
    kernels = [x for x in computation.instructions if x.op is attention]
    assert len(kernels) == 2
    for x in kernels:
        row = RowFunction(x["body"], x["reducers"], len(x["products"]) // 2)
        inputs = zip(row.inputs, x.operands[x["query_matrices"] + x["key_matrices"] :])
        of_keys = [p for p, y in inputs if y.shape.rank == x.operands[0].shape.rank]
        assert row.can_skip(host_target(), of_keys)


def test_memory_is_not_quadratic():
    function = with_gradient(functools.partial(jax.nn.dot_product_attention, is_causal=True))
    program = compile_program(lowered(function, *heads(4096, 4096)))
    assert program.arena_bytes() < 4096**2 // 2


def test_halves_are_rounded_where_the_program_rounds():
    arguments = [x.astype(jnp.bfloat16) for x in heads()]
    function = attend(lambda scores: jax.nn.softmax(scores, where=causal(scores)))
    Fused(function, *arguments).check(*arguments, tolerance=2**-8)


@pytest.mark.parametrize("name", ["x86-64-v4-bf16", "aarch64", "aarch64-bf16"])
def test_other_targets_and_their_dot_products(name, monkeypatch):
    arguments = [normal(1, n, 2, 18, seed=n).astype(jnp.bfloat16) for n in (150, 70)]
    arguments.append(arguments[1][:, ::-1].copy())
    function = with_gradient(attend(lambda s: jax.nn.softmax(s, where=causal(s))))
    Fused(function, *arguments, target=emulated(name, monkeypatch)).check(
        *arguments, tolerance=2**-7
    )


def test_weights_that_are_returned_are_stored():
    def function(q, k, v):
        weights = jax.nn.softmax(jnp.einsum("bqhd,bkhd->bhqk", q, k))
        return weights, jnp.einsum("bhqk,bkhd->bqhd", weights, v)

    Fused(function, *heads()).check(*heads())


@pytest.fixture(scope="module")
def masked():
    """Attention whose mask, value for masked scores, and bias are arguments."""

    def weigh(scores, mask, fill, bias):
        return jax.nn.softmax(jnp.where(mask, scores, fill) + bias)

    return Fused(with_gradient(attend(weigh)), *masked_arguments())


def masked_arguments(fill=-1e9):
    mask, bias = np.tri(QUERIES, KEYS, dtype=bool), np.zeros((QUERIES, KEYS), np.float32)
    return [*heads(), mask, np.array(fill, np.float32), bias]


@pytest.mark.parametrize("fill", [-np.inf, np.finfo(np.float32).min, -1e4, -5, np.nan])
def test_fully_masked_rows_are_as_unfused(masked, fill):
    arguments = masked_arguments(fill)
    arguments[3][3] = arguments[3][64:] = False
    masked.check(*arguments)


@pytest.mark.parametrize("value", [np.nan, np.inf])
@pytest.mark.parametrize("operand", range(3))
@pytest.mark.parametrize("is_biased", [False, True])
def test_what_is_not_finite_spreads_from_masked_places_as_unfused(
    masked, is_biased, operand, value
):
    arguments = masked_arguments()
    if is_biased:
        arguments[5][~arguments[3]], arguments[3][:] = -1e9, True
    arguments[operand][1, -1 if operand else 0, 0, 2] = value
    masked.check(*arguments)


def test_a_score_can_outweigh_its_mask(masked):
    q, k, _, mask, _, bias = arguments = masked_arguments()
    bias[~mask], mask[:] = -1e4, True
    q[..., 0], k[:, -1, :, 0] = 1, 1e5
    masked.check(*arguments, tolerance=1e-2)


def test_masked_keys_count_if_the_others_are_as_low(masked):
    *_, mask, _, bias = arguments = masked_arguments(-4100)
    bias[mask] = -4094
    masked.check(*arguments, tolerance=1e-3)
