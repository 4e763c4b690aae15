"""Compares a traced function's first and second derivatives with central differences."""

import numpy as np
import optree
from traced_cases import sample

import replica

STEP = 1e-6


def probed(results):
    """One real number that depends on every float of the results, each in its own way."""
    total = 0.0
    for number, x in enumerate(optree.tree_leaves(results)):
        weights = sample("c16", *x.shape, low=1 / (2 + number))
        if x.dtype.kind in "fc":
            total = total + np.sum(x * (weights if x.dtype.kind == "c" else weights.real)).real
    return total


def slopes(function, point):
    """The value, slope and curvature along one direction, a step before, at and after the point."""
    leaves, structure = optree.tree_flatten(point)
    direction = [sample(x.dtype.str, *x.shape, low=-1 - n) for n, x in enumerate(leaves)]

    def along(gradient):
        return sum(np.sum(g * d).real for g, d in zip(gradient, direction))

    def slope(leaves):
        value, gradient = replica.value_and_grad(lambda xs: function(structure.unflatten(xs)))(
            leaves
        )
        return along(gradient), value

    def measure(_, offset):
        moved = [x + offset * d for x, d in zip(leaves, direction)]
        (first, value), second = replica.value_and_grad(slope, has_aux=True)(moved)
        return None, (value, first, along(second))

    return replica.scan(measure, None, np.array([-STEP, 0, STEP]))[1]


def assert_slopes_agree(measured):
    values, firsts, seconds = measured
    assert np.isfinite(measured).all()
    np.testing.assert_allclose(firsts[1], (values[2] - values[0]) / (2 * STEP), 1e-6, 1e-6)
    np.testing.assert_allclose(seconds[1], (firsts[2] - firsts[0]) / (2 * STEP), 1e-6, 1e-6)
