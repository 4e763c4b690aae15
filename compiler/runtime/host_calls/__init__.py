"""What compiled code leaves to its process: large FFTs, LAPACK, and raising errors."""

import functools
import json
from collections.abc import Callable, Sequence

from compiler.errors import UnimplementedError
from compiler.hlo.types import Array
from compiler.lir.target import host_target
from compiler.runtime.host_calls import assertions, fortran, fourier, lapack

CALLBACK = "callback"  # the one target that the runtime serves, with the client's own functions
ASSERT = "assert"

# These take the name of a CPU target first: the option "cpu", or else this process's target.
LAPACK_FUNCTIONS: dict[str, Callable[..., None]] = {"address": fortran.find, **lapack.ROUTINES}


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
    options = json.loads(config)
    if target == ASSERT:
        return functools.partial(assertions.fail, **options)
    if target == "fft":
        return functools.partial(fourier.transform, **options)
    if target not in LAPACK_FUNCTIONS:
        raise UnimplementedError(f"there is no host function named {target!r}")
    cpu = options.pop("cpu", None) or host_target().name
    return functools.partial(LAPACK_FUNCTIONS[target], cpu, **options)
