"""Vectors are skipped only where nothing reads them."""

import json

import jax.numpy as jnp
import pytest
from routines import check, lowered, normal

from compiler.evaluator import evaluate
from compiler.ops.host_call import host_call
from compiler.passes.simplify import simplify
from compiler.passes.unread_vectors import skip_unread_vectors


@pytest.mark.parametrize(
    ("function", "mode"),
    [
        (jnp.linalg.eigvalsh, "N"),
        (jnp.linalg.eigh, "V"),
        (lambda a: jnp.linalg.svd(a)[1], "N"),
        (lambda a: jnp.linalg.svd(a)[2], "A"),
    ],
)
def test_the_mode_follows_what_is_read(function, mode):
    a = normal(float, 2, 5, 5)
    given = lowered(function, a)
    result = skip_unread_vectors(simplify(given))
    [call] = [x for x in result.instructions if x.op is host_call]
    assert json.loads(call["config"])["mode"] == mode
    check(result, [a], evaluate(given, [a]), ulps=16)
