"""Vectors are skipped only where nothing reads them."""

import json

import jax.numpy as jnp
import pytest
from evaluation import evaluate
from routines import check, lowered, normal

from compiler.passes.lapack import eliminate_dead_vectors
from compiler.passes.simplify import simplify


@pytest.mark.parametrize(
    ("function", "mode"),
    [
        (jnp.linalg.eigvalsh, "N"),
        (jnp.linalg.eigh, "V"),
        (lambda a: jnp.linalg.svd(a)[1], "N"),
        (lambda a: jnp.linalg.svd(a)[2], "A"),
    ],
)
@pytest.mark.parametrize("n", [5, 33])
def test_the_mode_follows_what_is_read(function, mode, n):
    a = normal(float, 2, n, n)
    given = lowered(function, a)
    result = eliminate_dead_vectors(simplify(given))
    [call] = [x for x in result.instructions if "mode" in x.attributes.get("config", "")]
    assert json.loads(call["config"])["mode"] == mode
    check(result, [a], evaluate(given, [a]), ulps=100)
