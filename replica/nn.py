"""Layers, losses and optimisers, for traced functions and plain NumPy alike."""

from replica.frontend.nn.layers import *  # noqa: F403
from replica.frontend.nn.layers import __all__ as __all__


def __dir__() -> list[str]:
    return __all__
