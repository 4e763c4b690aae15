"""Random numbers from explicit keys, which are the same bits on every run."""

from replica.frontend.random import *  # noqa: F403
from replica.frontend.random import __all__ as __all__


def __dir__() -> list[str]:
    return __all__
