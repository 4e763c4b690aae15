"""One call of a NumPy function while tracing: its keywords, its `out`, errors and warnings."""

from __future__ import annotations

import functools
import inspect
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from compiler.errors import InvalidArgumentError, ReplicaError, UnimplementedError
from compiler.hlo.types import Array
from replica.call_site import user_source
from replica.frontend.tracer.registry import Function, Implementation, Parameters, implementation_of
from replica.frontend.tracer.scope import active_scope, current_scope, trace_error
from replica.frontend.tracer.strides import of_new_array
from replica.frontend.tracer.variables import (
    TracedBase,
    element_type_of,
    instruction_of,
    is_weak,
    strides_of,
)

_NARROW, _WIDE = (np.float32, np.complex64), (np.float64, np.complex128)
_WIDE_NAMES = "float64", "complex128", "f8", "c16", "float", "double", "complex"


def call(name: str, /, *arguments: Any, **keywords: Any) -> Any:
    """Runs the traced implementation of a NumPy function."""
    implementation = implementation_of(name)
    if len(arguments) > 2:  # nothing has `out` earlier
        count, names = _from_out_onward(name)
        if len(arguments) > count:
            keywords.update(zip(names, arguments[count:]))
            arguments = arguments[:count]
    return _invoke(name, implementation, arguments, keywords)


@functools.cache
def _from_out_onward(name: str) -> tuple[int, Sequence[str]]:
    """Implementations have no `out`, so it and the parameters after it are passed by name."""
    try:
        parameters = inspect.signature(getattr(np, name.removeprefix("np."))).parameters
        names = [p.name for p in parameters.values() if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return names.index("out"), names[names.index("out") :]
    except (AttributeError, ValueError):  # no such function, signature or parameter
        return sys.maxsize, ()


def call_ufunc(
    ufunc: np.ufunc, method: str, inputs: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Runs `np.add`, `np.add.reduce` or the like. SciPy's ufuncs go by their bare names."""
    name = f"np.{ufunc.__name__}" if hasattr(np, ufunc.__name__) else ufunc.__name__
    if method == "__call__":
        return call(name, *inputs, **keywords)
    implementation_of(name)  # refuses an unknown ufunc by its own name
    implementation = implementation_of(f"np.ufunc.{method}")
    return _invoke(f"{name}.{method}", implementation, (ufunc, *inputs), keywords)


def api_call(function: Function) -> Function:
    """Makes a function of the front end one call: its errors name it and the user's line."""
    implementation = Implementation(function, gives_views=True)

    @functools.wraps(function)
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if active_scope():
            return _invoke(function.__name__, implementation, arguments, keywords)
        try:
            return function(*arguments, **keywords)
        except (ValueError, TypeError) as error:
            raise trace_error(f"{function.__name__}: {error}") from error

    return wrapper  # type: ignore[return-value]


def array_function(function: Callable[Parameters, Any]) -> Callable[Parameters, Array]:
    """`api_call`, and tells type checkers that the result is an array, as NumPy's stubs do not."""
    return api_call(function)


def _invoke(
    name: str, implementation: Implementation, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    scope = current_scope()
    if scope.call:  # one implementation is using another
        return implementation.function(*arguments, **keywords)
    source = scope.call = user_source(name)
    try:
        result = _as_numpy_would(implementation, arguments, keywords)
    except ReplicaError as error:
        raise type(error)(f"{source}: {name}: {error}") from None
    except (ValueError, TypeError, IndexError, OverflowError) as error:
        raise InvalidArgumentError(f"{source}: {name}: {error}") from error
    finally:
        scope.call = None
    if _was_widened(result, arguments) and not _names_a_dtype([*arguments, *keywords.values()]):
        given = ", ".join(dtype.name for dtype in _dtypes(arguments))
        scope.warn_of_widening(
            f"{name} of {given} gives {result.dtype} by NumPy's rules, "
            "which doubles the time and memory of all that follows; convert the other operand "
            "with .astype(np.float32), or this one with .astype(np.float64) if that is meant"
        )
    return result


def _as_numpy_would(
    implementation: Implementation, arguments: Sequence[Any], keywords: dict[str, Any]
) -> Any:
    """Adds what all of NumPy's functions share: `out`, and results that are new arrays."""
    out = keywords.pop("out", None)
    for name in ("device", "subok", "overwrite_input"):  # these change no value
        keywords.pop(name, None)
    known = _keywords_of(implementation.function, keywords)
    where = keywords.pop("where", True) if out is not None and "where" not in known else True
    if unknown := keywords.keys() - known:
        raise UnimplementedError(f"{min(unknown)}= is not supported on traced arrays; leave it out")
    if where is not True and implementation.order == "K":  # it is elementwise
        arguments = [_ones_elsewhere(x, where) for x in arguments]
    result = implementation.function(*arguments, **keywords)
    if out is not None:
        return _stored(result, out[0] if isinstance(out, tuple) and len(out) == 1 else out, where)
    if implementation.gives_views and (not implementation.order or result is arguments[0]):
        return result
    if not implementation.gives_scalars and not result.shape:
        return type(result)(instruction_of(result), strides=())
    order = implementation.order and keywords.get("order", implementation.order)
    return _as_new(result, order, arguments)


def _ones_elsewhere(x: Any, where: Any) -> Any:
    """The places that `where` leaves out must neither fail a check nor spoil a gradient."""
    if not hasattr(x, "dtype"):
        return x
    masked: Any = np.where(where, x, x.dtype.type(1))
    is_number = isinstance(x, TracedBase) and is_weak(x)
    return type(x)(instruction_of(masked), is_weak=True) if is_number else masked


def _as_new(result: Any, order: str, arguments: Sequence[Any]) -> Any:
    """The result in arrays that share memory with no other."""
    if type(result) in (tuple, list):
        return type(result)(_as_new(x, order, arguments) for x in result)
    if not isinstance(result, TracedBase):
        return result
    contents, strides = instruction_of(result), None
    if order and contents.shape.rank > 1:
        operands = [strides_of(x) for x in arguments if isinstance(x, TracedBase)]
        strides = of_new_array(contents.shape.dims, order, operands)
    return type(result)(contents, strides=strides)


def _keywords_of(function: Callable[..., Any], given: Mapping[str, Any]) -> Any:
    parameters = inspect.signature(function).parameters if given else {}
    return given if any(p.kind is p.VAR_KEYWORD for p in parameters.values()) else parameters


def _stored(result: Any, out: Any, where: Any) -> Any:
    if isinstance(out, tuple):
        return tuple(x if to is None else _stored(x, to, where) for x, to in zip(result, out))
    call("np.copyto", out, result, where=where)
    return out


def _was_widened(result: Any, arguments: Sequence[Any]) -> bool:
    if not isinstance(result, TracedBase) or element_type_of(result).dtype not in _WIDE:
        return False
    return any(dtype in _NARROW for dtype in _dtypes(arguments))


def _names_a_dtype(arguments: Sequence[Any]) -> bool:
    return any(
        x in _WIDE_NAMES if isinstance(x, str) else isinstance(x, type | np.dtype)
        for x in arguments
    )


def _dtypes(arguments: Sequence[Any]) -> Iterator[np.dtype[Any]]:
    for argument in arguments:
        if isinstance(argument, list | tuple):
            yield from _dtypes(argument)
        elif isinstance(argument, TracedBase) and not is_weak(argument):
            yield element_type_of(argument).dtype
        elif isinstance(argument, np.ndarray | np.generic):
            yield argument.dtype
