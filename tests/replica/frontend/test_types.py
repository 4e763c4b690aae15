"""What a user's type checker sees of the front end."""

import re
import subprocess
import sys
from pathlib import Path

ROOT = Path(__file__).parents[3]
SCRIPT = """
from typing import Any, NamedTuple, TypedDict, assert_type

import numpy as np

import replica
from replica import nn, random

Array = np.ndarray[Any, Any]
Params = dict[str, Array]


class Pair(NamedTuple):
    x: Array
    trips: int


class Layer(TypedDict):
    w: Array


def loss(params: Params, x: Array, scale: float = 1.0) -> Array:
    return nn.relu(x @ params["w"]) * scale


def add(total: Array, row: Array) -> tuple[Array, Array]:
    return total + row, row


def use(params: Params, pair: Pair, layer: Layer, x: Array) -> None:
    assert_type(replica.psum(params), Params)
    assert_type(replica.pmean(pair), Pair)
    assert_type(replica.all_gather(layer), Layer)
    assert_type(replica.stop_gradient((x, [x])), tuple[Array, list[Array]])
    assert_type(replica.jit(loss)(params, x, scale=2), Array)
    assert_type(replica.grad(loss)(params, x), Params)
    assert_type(replica.value_and_grad(loss)(params, x), tuple[Array, Params])
    assert_type(replica.scan(add, x, x)[0], Array)
    assert_type(replica.scan(add, 0.0, x)[0], Array)
    assert_type(replica.while_loop(lambda p: p.trips < 3, lambda p: p, pair), Pair)
    assert_type(replica.cond(x.sum() > 0, loss, loss, params, x), Array)
    adam = nn.Adam(lambda steps: 0.1 / (1 + steps))
    assert_type(adam.update(params, params, adam.init(params))[0], Params)
    assert_type(replica.grad(loss)(params, *(x,), 2.0), Params)
    replica.grad(loss, argnums=(0, 1))(params, x)[1].sum()
    replica.asarray([x, x])[replica.replica_id()] + random.normal(random.key(0), 3)
    replica.tree_map(lambda a, b: a - b, params, params)["w"].sum()

    replica.psum("text")  # refused
    replica.psum(params)["w"].no_such_method()  # refused
    replica.jit(loss)(params)  # refused
    replica.grad(loss)(x, x)  # refused
    replica.grad(loss, 1)(params, x, scale="large")  # refused
    replica.scan(add, params, x)  # refused
    replica.while_loop(lambda p: True, lambda p: p.x, pair)  # refused
    replica.cond(True, loss, loss, params)  # refused
    nn.softmax(params)  # refused
"""


def test_results_keep_their_trees_types_and_wrong_calls_are_refused(tmp_path):
    # It runs where the project's own check does, whose cache makes it quick.
    (script := tmp_path / "users_script.py").write_text(SCRIPT)
    command = [sys.executable, "-m", "mypy", script]
    report = subprocess.run(command, cwd=ROOT, text=True, capture_output=True).stdout
    found = {int(line) for line in re.findall(r"users_script.py:(\d+): error", report)}
    expected = {n for n, line in enumerate(SCRIPT.splitlines(), 1) if line.endswith("# refused")}
    assert found == expected, report
