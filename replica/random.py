"""Random numbers from explicit keys, which are the same bits on every run."""

from replica.frontend.nn.random import *  # noqa: F403
from replica.frontend.nn.random import __all__ as __all__


def __dir__() -> list[str]:
    return __all__
