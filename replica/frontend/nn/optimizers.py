"""Optimisers, which turn gradients into new parameters. Their state is a tree of arrays.

For parameters of half floats the state is float32, and a step is computed in that and rounded once.
"""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike

from compiler.hlo.types import element_type
from replica.frontend.tracer.storage import Tensor
from replica.trees import Tree, TreeT, map_arrays, tree_map

OptimizerState: TypeAlias = dict[str, Any]
Rate: TypeAlias = float | Callable[[Any], ArrayLike]


@dataclass(frozen=True)
class SGD:
    """Stochastic gradient descent, with optional momentum.

    Attributes:
        rate: The learning rate, or a function from the number of steps done to it.
        momentum: The share of the velocity that each step keeps.
    """

    rate: Rate
    momentum: float = 0.0

    def init(self, params: Tree) -> OptimizerState:
        """Returns the state before the first step."""
        velocity = tree_map(_zeros, params) if self.momentum else None
        return {"steps": np.zeros((), np.int32), "velocity": velocity}

    def update(
        self, params: TreeT, grads: Tree, state: OptimizerState
    ) -> tuple[TreeT, OptimizerState]:
        """Returns the parameters and the state after one step."""
        velocity = None
        if self.momentum:
            old, wide = state["velocity"], tree_map(_widen, grads)
            grads = velocity = tree_map(lambda v, g: self.momentum * v + g, old, wide)
        params = _descend(params, grads, self.rate, state["steps"])
        return params, {"steps": state["steps"] + 1, "velocity": velocity}


@dataclass(frozen=True)
class Adam:
    """The Adam optimiser (Kingma and Ba), or with `weight_decay` AdamW.

    Attributes:
        rate: The learning rate, or a function from the number of steps done to it.
        beta1: The decay of the gradients' running mean.
        beta2: The decay of their running mean square.
        epsilon: What is added to the root mean square before dividing by it.
        weight_decay: The share of each parameter, times the rate, that a step takes off.
    """

    rate: Rate = 1e-3
    beta1: float = 0.9
    beta2: float = 0.999
    _: KW_ONLY
    epsilon: float = 1e-8
    weight_decay: float = 0.0

    def init(self, params: Tree) -> OptimizerState:
        """Returns the state before the first step."""
        mean, square = tree_map(_zeros, params), tree_map(_zeros, params)
        return {"steps": np.zeros((), np.int32), "mean": mean, "square": square}

    def update(
        self, params: TreeT, grads: Tree, state: OptimizerState
    ) -> tuple[TreeT, OptimizerState]:
        """Returns the parameters and the state after one step."""
        b1, b2, steps = self.beta1, self.beta2, state["steps"] + 1
        grads = tree_map(_widen, grads)
        mean = tree_map(lambda m, g: b1 * m + (1 - b1) * g, state["mean"], grads)
        square = tree_map(lambda s, g: b2 * s + (1 - b2) * (g * np.conj(g)), state["square"], grads)
        first, second = 1 / (1 - b1**steps), 1 / (1 - b2**steps)

        def direction(p: Tensor, m: Tensor, s: Tensor) -> Tensor:
            scale = np.sqrt(s * second.astype(s.dtype)) + self.epsilon
            slope = m * first.astype(m.dtype) / scale
            return slope + self.weight_decay * _widen(p) if self.weight_decay else slope

        directions = tree_map(direction, params, mean, square)
        params = _descend(params, directions, self.rate, state["steps"])
        return params, {"steps": steps, "mean": mean, "square": square}


def _descend(params: TreeT, directions: Tree, rate: Rate, steps: Tensor) -> TreeT:
    size = np.positive(rate(steps) if callable(rate) else rate)

    def move(p: Tensor, direction: Tensor) -> Tensor:
        wide = _widen(direction)
        result = p - size.astype(wide.dtype) * wide
        return result.astype(p.dtype) if _is_half(p) else result

    return map_arrays(move, params, directions)


def _is_half(x: Tensor) -> bool:
    return hasattr(x, "dtype") and (type := element_type(x.dtype)).arithmetic is not type


def _widen(x: Tensor) -> Tensor:
    return x.astype(np.float32) if _is_half(x) else x


def _zeros(p: Tensor) -> Tensor:
    return np.zeros_like(_widen(p))
