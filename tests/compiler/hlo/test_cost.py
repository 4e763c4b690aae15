"""Work is counted as XLA counts it."""

import numpy as np
import pytest

from compiler.builder import Builder
from compiler.hlo.instruction import Cost, computation_cost
from compiler.hlo.shape import Shape
from compiler.ops.elementwise import compared, tanh
from compiler.ops.structure import computation_of


def ones(*dims):
    return np.ones(dims, np.float32)


SQUARE = computation_of("square", lambda x: x * x, Shape("f32"))
DEAR = computation_of("dear", lambda x: tanh(x * x + x), Shape("f32"))
SMALL = computation_of("small", lambda x: compared(x, 9, "LT"), Shape("f32"))

COUNTS = {
    "elementwise": (lambda b: b.exponential(b.add(ones(7, 3), 1)), Cost(21, 21)),
    "dot": (lambda b: b.dot(ones(10, 5), ones(5, 30)), Cost(3000)),
    "convolution": (lambda b: b.convolution(ones(1, 1, 10, 20), ones(1, 1, 3, 3)), Cost(2592)),
    "padding is free": (
        lambda b: b.convolution(ones(2, 3, 4), ones(5, 3, 3), None, "SAME"),
        Cost(600),
    ),
    "holes are free": (
        lambda b: b.convolution(ones(1, 1, 3), ones(1, 1, 2), lhs_dilation=[2]),
        Cost(8),
    ),
    "reduce": (lambda b: b.reduce(ones(10, 20), 0, "add", [1]), Cost(190)),
    "reduce-window": (lambda b: b.reduce_window(ones(10, 20), 0, "add", [4, 5], [4, 5]), Cost(152)),
    "map": (lambda b: b.map(ones(10), DEAR), Cost(20, 10)),
    "while": (lambda b: b.while_(SMALL, DEAR, ones()), Cost(3, 1)),
    "conditional": (
        lambda b: b.conditional(np.True_, [SQUARE, DEAR], [ones(), ones()]),
        Cost(2, 1),
    ),
    "each call": (lambda b: b.call(SQUARE, b.call(SQUARE, ones())), Cost(2)),
    "sort": (lambda b: b.sort(ones(9)), Cost(36)),
    "movement": (lambda b: b.pad(b.transpose(ones(7, 3), [1, 0]), 0, [(1, 1)] * 2), Cost()),
}


@pytest.mark.parametrize("name", COUNTS)
def test_count(name):
    build, expected = COUNTS[name]
    b = Builder(name)
    assert computation_cost(b.build(build(b))) == expected
