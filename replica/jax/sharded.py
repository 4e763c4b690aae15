"""The results of `pmap`, which stay on the workers until someone looks at them."""

from __future__ import annotations

import math
from collections.abc import Callable
from functools import cached_property
from typing import Any

import jax
import numpy as np

from compiler.errors import FailedPreconditionError
from compiler.hlo.types import Array
from replica.api import Client
from replica.client.buffers.global_data import GlobalData
from replica.jax.internals import Aval, register_array_type
from replica.jax.leaves import restorer


class Results:
    """One call's tuple of results, taken apart only when a member is needed."""

    def __init__(self, client: Client, data: GlobalData) -> None:
        self.client = client
        self._data = data

    @cached_property
    def members(self) -> list[GlobalData]:
        members = list(self.client.deconstruct_tuple(self._data))
        del self._data  # so that a member's memory goes when its array does
        return members


class ShardedArray(jax.Array):
    """A `jax.Array` with one slice on each replica.

    Passing it to `pmap` again moves nothing. Any other use copies it to the host, once.
    """

    __array_priority__ = 100
    __hash__ = None  # type: ignore[assignment]

    def __init__(self, results: Results, index: int, aval: Aval, axis: int | None) -> None:
        self._aval = aval
        self._client, self._axis = results.client, axis
        self._source: tuple[Results, int] | GlobalData | None = results, index
        self._fetched: Any = None

    @property
    def aval(self) -> Aval:
        """The type, as JAX sees it."""
        return self._aval

    @property
    def shape(self) -> tuple[int, ...]:
        """The length of each axis, the mapped one included."""
        return tuple(self.aval.shape)

    @property
    def dtype(self) -> Any:
        """The type of the elements."""
        return self.aval.dtype

    @property
    def ndim(self) -> int:
        """The number of axes."""
        return len(self.shape)

    @property
    def size(self) -> int:
        """The number of elements on all replicas."""
        return math.prod(self.shape)

    def block_until_ready(self) -> ShardedArray:
        """A call has finished by the time it returns, so there is nothing to wait for."""
        return self

    def is_deleted(self) -> bool:
        """Whether it was deleted or donated."""
        return self._source is None

    def delete(self) -> None:
        """Lets go of the slices and of any copy on the host."""
        self._source = self._fetched = None

    def data_on(self, client: Client, axis: int | None) -> GlobalData | None:
        """The slices, if they already lie as asked."""
        return self._data() if client is self._client and axis == self._axis else None

    def _data(self) -> GlobalData:
        if self._source is None:
            raise FailedPreconditionError(
                f"this {self.aval} array was donated or deleted: use the call's result"
            )
        if isinstance(self._source, tuple):
            results, index = self._source
            self._source = results.members[index]
        return self._source

    def __jax_array__(self) -> Any:
        if self._fetched is None:
            if self._axis is None:
                array = self._client.transfer(self._data(), replica=0)
            else:
                array = np.moveaxis(
                    self._client.transfer_from_replicas(self._data()), 0, self._axis
                )
            with jax.ensure_compile_time_eval():
                self._fetched = restorer(self.aval)(array)
        return self._fetched

    def __array__(self, dtype: Any = None, context: None = None, copy: bool | None = None) -> Array:
        return np.array(self.__jax_array__(), dtype, copy=copy)

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # libraries probe for these, which must not cost a transfer
            raise AttributeError(f"a ShardedArray has no attribute {name!r}")
        return getattr(self.__jax_array__(), name)

    def __reduce__(self) -> tuple[Any, ...]:
        return _same, (self.__jax_array__(),)

    def __repr__(self) -> str:
        if self.is_deleted():
            return f"ShardedArray({self.aval}, deleted)"
        return f"Sharded{self.__jax_array__()!r}"


def _same(array: Any) -> Any:
    return array


def _forwarded(name: str) -> Callable[..., Any]:
    def method(*operands: Any, **options: Any) -> Any:
        this, *others = (x.__jax_array__() if isinstance(x, ShardedArray) else x for x in operands)
        return getattr(this, name)(*others, **options)

    return method


def _forwarded_member(name: str) -> property:
    return property(
        lambda array: getattr(array.__jax_array__(), name), doc=f"As `jax.Array.{name}`."
    )


def _forward_the_rest() -> None:
    """`jax.Array` only declares its members, so each leads to that of the copy on the host."""
    binary = "add sub mul truediv floordiv mod divmod pow matmul and or xor lshift rshift"
    others = "eq ne lt le gt ge neg pos abs invert round getitem setitem contains len iter bool"
    conversions = (
        "int float complex index str format copy deepcopy dlpack dlpack_device array_namespace"
    )
    for name in [*f"{binary} {others} {conversions}".split(), *(f"r{n}" for n in binary.split())]:
        setattr(ShardedArray, f"__{name}__", _forwarded(f"__{name}__"))
    for name in set(dir(jax.Array)) - set(vars(ShardedArray)):
        if not name.startswith("_"):
            setattr(ShardedArray, name, _forwarded_member(name))


_forward_the_rest()
register_array_type(ShardedArray, lambda array: array.aval, ShardedArray.__jax_array__)
