"""Random numbers that are pure functions of a key, and the same in and out of traced functions.

A key is two uint32s. Each number is Threefry-2x32 (Salmon et al., "Parallel random numbers: as
easy as 1, 2, 3") of the key and its own index. Use a key once, and `split` it for more.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import ArrayLike, DTypeLike

from compiler.errors import InvalidArgumentError, ResourceExhaustedError
from compiler.hlo.types import element_type
from compiler.numpy_errors import DomainError
from replica.frontend.communication import replica_id
from replica.frontend.numpy.creation import positions
from replica.frontend.numpy.shapes import as_ints
from replica.frontend.tracer.array import Traced
from replica.frontend.tracer.checks import require, require_each
from replica.frontend.tracer.operands import asarray, contains_traced
from replica.frontend.tracer.overrides import api_call
from replica.frontend.tracer.scope import active_scope, trace_error
from replica.frontend.tracer.storage import Tensor

__all__ = [
    "bernoulli",
    "bits",
    "categorical",
    "choice",
    "exponential",
    "fold_in",
    "gumbel",
    "key",
    "normal",
    "per_replica",
    "permutation",
    "randint",
    "split",
    "uniform",
]

Dims: TypeAlias = int | Sequence[int]

MAX_DRAWS = 1 << 32  # from one key in one call
_MAX_ROWS_IN_FLOAT32 = 1 << 16  # that `choice` draws among with 23 random bits

_ROTATIONS = (13, 15, 26, 6), (17, 29, 16, 24)
_PARITY = 0x1BD11BDA


@api_call
def key(seed: ArrayLike) -> Tensor:
    """Makes a key from an integer seed of up to 64 bits."""
    seed = _as_integer("seed", seed).astype(np.uint64)
    return np.stack([seed >> 32, seed]).astype(np.uint32)


@api_call
def split(key: Tensor, count: int = 2) -> Tensor:
    """Derives `count` independent keys from a key, as the rows of an array."""
    return np.stack(_random_words(key, (count,)), -1)


@api_call
def fold_in(key: Tensor, number: ArrayLike) -> Tensor:
    """Derives an independent key from a key and an integer, such as the number of a step."""
    number = _as_integer("number", number).astype(np.uint64).reshape(1)
    high, low = (number >> 32).astype(np.uint32), number.astype(np.uint32)
    return np.concatenate(_threefry(key, high, low))


@api_call
def per_replica(key: Tensor) -> Tensor:
    """Derives this replica's own key. Without it, all replicas draw the same numbers."""
    # The high word keeps these apart from what `split` and `fold_in` give for small numbers.
    return fold_in(key, replica_id().astype(np.int64) + (1 << 62))


@api_call
def bits(key: Tensor, shape: Dims = (), dtype: DTypeLike = np.uint32) -> Tensor:
    """Draws unsigned integers in which every bit is random."""
    if np.dtype(dtype).kind != "u":
        raise InvalidArgumentError(f"expected an unsigned integer dtype, got {np.dtype(dtype)}")
    high, low = _random_words(key, shape)
    if np.dtype(dtype).itemsize == 8:
        return high.astype(np.uint64) << 32 | low
    return (high ^ low).astype(dtype)


@api_call
def uniform(
    key: Tensor,
    shape: Dims = (),
    dtype: DTypeLike = np.float32,
    low: ArrayLike = 0,
    high: ArrayLike = 1,
) -> Tensor:
    """Draws floats uniformly from [`low`, `high`). The limits broadcast to `shape`."""
    places = -round(math.log2(np.spacing(_float_dtype(dtype).type(1))))
    fraction = _fractions(key, shape, dtype, places).astype(dtype)
    low, high = _as_parameter(low, dtype), _as_parameter(high, dtype)
    _check_fit(fraction.shape, low=low, high=high)
    message = f"high - low must be finite in {np.dtype(dtype)} and not negative, got {{}}"
    require_each((low <= high) & np.isfinite(high - low), high - low, DomainError, message)
    drawn = low + fraction * (high - low)
    return np.where(drawn < high, drawn, low)  # rounding can reach the limit


@api_call
def normal(key: Tensor, shape: Dims = (), dtype: DTypeLike = np.float32) -> Tensor:
    """Draws standard normal floats, by the Box-Muller transform."""
    if _float_dtype(dtype) == np.float64:
        radial, angular = _open_fractions(key, (2, *as_ints(shape)), dtype)
    else:
        words = _random_words(key, shape)
        radial, angular = ((word.astype(np.float32) + 0.5) * 2.0**-32 for word in words)
    return (np.sqrt(-2 * np.log(radial)) * np.cos(2 * math.pi * angular)).astype(dtype)


@api_call
def exponential(key: Tensor, shape: Dims = (), dtype: DTypeLike = np.float32) -> Tensor:
    """Draws exponentially distributed floats with mean 1."""
    return (-np.log(_open_fractions(key, shape, dtype))).astype(dtype)


@api_call
def gumbel(key: Tensor, shape: Dims = (), dtype: DTypeLike = np.float32) -> Tensor:
    """Draws floats from the standard Gumbel distribution."""
    return (-np.log(-np.log(_open_fractions(key, shape, dtype)))).astype(dtype)


@api_call
def bernoulli(key: Tensor, p: Tensor | float = 0.5, shape: Dims | None = None) -> Tensor:
    """Draws bools that are true with probability `p`, by default in the shape of `p`."""
    p = p if isinstance(p, int | float | np.generic) else _as_parameter(p)
    fractions = uniform(key, np.shape(p) if shape is None else shape)
    _check_fit(fractions.shape, p=p)
    require_each((p >= 0) & (p <= 1), p, DomainError, "p must be in [0, 1], got {}")
    return fractions < p


@api_call
def randint(
    key: Tensor, shape: Dims, low: ArrayLike, high: ArrayLike, dtype: DTypeLike = np.int32
) -> Tensor:
    """Draws integers uniformly from [`low`, `high`). The bias is below (high - low) / 2**64."""
    low, high = _as_integer_limit(low), _as_integer_limit(high)
    wanted: np.dtype[Any] = np.dtype(dtype)
    if wanted.kind not in "iu":
        raise trace_error(f"expected an integer dtype, got {wanted}")
    _check_fit(as_ints(shape), low=low, high=high)
    require_each(low < high, low, DomainError, "low must be below high, got low={}")
    limits, message = np.iinfo(wanted), f"{wanted} cannot hold {{}}; give a wider dtype="
    require_each(low >= limits.min, low, DomainError, message)
    require_each(high <= limits.max + 1, high - 1, DomainError, message)
    low, high = low.astype(np.uint64), high.astype(np.uint64)
    return np.add(low, bits(key, shape, np.uint64) % np.subtract(high, low)).astype(dtype)


@api_call
def categorical(key: Tensor, logits: ArrayLike, axis: int = -1) -> Tensor:
    """Draws an index along `axis`, with the probabilities `softmax(logits)`."""
    logits = asarray(logits)
    message = "the logits must hold no NaN, and in each row one above -inf"
    require(np.max(logits, axis) > -np.inf, DomainError, message)
    noise = gumbel(key, logits.shape, np.result_type(logits, np.float32))
    return np.argmax(logits + noise, axis)


@api_call
def permutation(key: Tensor, x: Tensor | int) -> Tensor:
    """Shuffles the rows of `x`, or for an integer `x` the integers below it."""
    if isinstance(x, int | np.integer):
        return np.argsort(bits(key, int(x), np.uint64), stable=True)
    return asarray(x)[permutation(key, len(x))]


@api_call
def choice(
    key: Tensor, x: Tensor | int, shape: Dims = (), replace: bool = True, p: ArrayLike | None = None
) -> Tensor:
    """Draws rows of `x`, or for an integer `x` the integers below it.

    Args:
        shape: How many to draw.
        replace: Whether a row may be drawn more than once.
        p: The weight of each row, by default equal. The weights need not sum to 1.
    """
    rows = asarray(np.arange(x) if isinstance(x, int | np.integer) else x)
    dims = as_ints(shape)
    if p is not None:
        p = _check_probabilities(asarray(p), len(rows), 1 if replace else math.prod(dims))
    if replace:
        if p is None:
            return rows[randint(key, dims, 0, len(rows))]
        totals = np.cumsum(p)
        return rows[np.searchsorted(totals, totals[-1] * _open_fractions(key, dims, p.dtype))]
    if math.prod(dims) > len(rows):
        raise InvalidArgumentError(f"cannot draw {dims} of {len(rows)} rows without replacement")
    # The rows with the shortest exponential waits at these rates (Efraimidis and Spirakis).
    rates = 1 if p is None else p
    order = np.argsort(-rates / exponential(key, len(rows), np.float64), stable=True)
    return rows[order[: math.prod(dims)].reshape(dims)]


def _check_probabilities(p: Tensor, rows: int, needed: int) -> Tensor:
    """Checks `p`, and returns it in a type whose running sum tells all its entries apart."""
    if p.shape != (rows,):
        raise InvalidArgumentError(f"p must have one entry for each of {rows} rows, got {p.shape}")
    require_each((p >= 0) & (p < np.inf), p, DomainError, "p must hold probabilities, got {}")
    message = f"p needs at least {needed} entries above 0 for this draw, and has {{}}"
    require(np.count_nonzero(p) >= needed, DomainError, message, np.count_nonzero(p))
    is_single = p.dtype.itemsize <= 4 and len(p) <= _MAX_ROWS_IN_FLOAT32
    return p.astype(np.float32 if is_single else np.float64)


def _as_parameter(value: ArrayLike, dtype: DTypeLike | None = None) -> Tensor:
    """Converts to an array. A constant stays NumPy's, and so is checked while tracing."""
    return asarray(value, dtype) if contains_traced(value) else np.asarray(value, dtype)


def _as_integer_limit(limit: ArrayLike) -> Tensor:
    x = _as_parameter(limit)
    if x.dtype.kind in "iu":
        return x
    require_each(x.astype(np.int64) == x, x, DomainError, "the limits must be integers, got {}")
    return x.astype(np.int64)


def _check_fit(dims: Sequence[int], **parameters: ArrayLike) -> None:
    """Refuses a parameter larger than the draw, which would reuse random numbers."""
    for name, value in parameters.items():
        if np.broadcast_shapes(dims, np.shape(value)) != tuple(dims):
            raise trace_error(
                f"{name} of shape {np.shape(value)} does not fit a draw of shape {tuple(dims)}; "
                "give the whole shape as shape="
            )


def _as_integer(name: str, value: ArrayLike) -> Tensor:
    array = value if isinstance(value, Traced) else np.asarray(value)
    if array.ndim or array.dtype.kind not in "iu":
        raise InvalidArgumentError(
            f"the {name} must be one integer of up to 64 bits, got {value!r}"
        )
    return asarray(array)


def _float_dtype(dtype: DTypeLike) -> np.dtype[Any]:
    if not element_type(dtype).is_float:
        raise InvalidArgumentError(f"expected a floating-point dtype, got {np.dtype(dtype)}")
    return np.dtype(dtype)


def _fractions(key: Tensor, shape: Dims, dtype: DTypeLike, places: int) -> Tensor:
    """Multiples of 2**-places below 1, in the type in which `dtype` is computed."""
    wide = element_type(_float_dtype(dtype)).arithmetic
    whole = bits(key, shape, f"u{wide.bytes}") >> wide.bits - places
    return whole.astype(f"i{wide.bytes}").astype(wide.dtype) * 2.0**-places


def _open_fractions(key: Tensor, shape: Dims, dtype: DTypeLike) -> Tensor:
    """Floats strictly between 0 and 1, so that they have logarithms."""
    places = np.finfo(element_type(_float_dtype(dtype)).arithmetic.dtype).nmant
    return _fractions(key, shape, dtype, places) + 2.0 ** -(places + 1)


def _random_words(key: Tensor, shape: Dims) -> list[Tensor]:
    """Two random uint32 arrays of this shape."""
    dims = as_ints(shape)
    count = math.prod(dims)
    if min(dims, default=0) < 0:
        raise InvalidArgumentError(f"a shape cannot be negative, got {dims}")
    if count > MAX_DRAWS:
        raise ResourceExhaustedError(f"one call draws at most 2**32 numbers, got the shape {dims}")
    counter = (positions([count]) if active_scope() else np.arange(count)).astype(np.uint32)
    return [word.reshape(dims) for word in _threefry(key, np.zeros_like(counter), counter)]


def _threefry(key: Tensor, x: Tensor | int, y: Tensor) -> list[Tensor]:
    key = asarray(key)
    if key.shape != (2,) or key.dtype != np.uint32:
        raise InvalidArgumentError(
            f"a key is two uint32s, got {key.dtype} of shape {key.shape}; "
            "make one with random.key(seed), or take one row of random.split(key)"
        )
    keys = key[:1], key[1:], key[:1] ^ key[1:] ^ _PARITY
    x, y = x + keys[0], y + keys[1]
    for step in range(1, 6):
        for places in _ROTATIONS[(step - 1) % 2]:
            x = x + y
            y = (y << places | y >> 32 - places) ^ x
        x, y = x + keys[step % 3], y + (keys[(step + 1) % 3] + step)
    return [x, y]
