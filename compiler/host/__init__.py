"""The library routines that compiled code leaves to its process: large FFTs, and LAPACK."""

import functools
import json
from collections.abc import Callable, Sequence

from compiler.errors import UnimplementedError
from compiler.hlo.types import Array
from compiler.host import fortran, fourier, lapack

CALLBACK = "callback"  # the one target that the runtime serves, with the client's own functions

_FUNCTIONS: dict[str, Callable[..., None]] = {
    "fft": fourier.transform,
    "address": fortran.find,
    **lapack.ROUTINES,
}


def call(target: str, config: str, operands: Sequence[Array], results: Sequence[Array]) -> None:
    """Serves a host call site. The arrays are dense and row-major; only `results` are written."""
    _configured(target, config)(*operands, *results)


@functools.lru_cache(maxsize=1024)
def _configured(target: str, config: str) -> Callable[..., None]:
    if target == CALLBACK:
        raise UnimplementedError(
            "the program calls back into Python, as jax.debug.print does, but HLO text does not "
            "hold the function; run it through replica.jax.jit"
        )
    if target not in _FUNCTIONS:
        raise UnimplementedError(f"there is no host function named {target!r}")
    return functools.partial(_FUNCTIONS[target], **json.loads(config))
