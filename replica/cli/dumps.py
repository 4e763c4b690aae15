"""What `run` and `check` share: a program and its arguments, from files."""

from __future__ import annotations

import argparse
import re
import sys
import zipfile
import zlib
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np

from compiler.errors import (
    InvalidArgumentError,
    ReplicaError,
    ResourceExhaustedError,
    UnimplementedError,
)
from compiler.hlo.instruction import Computation
from compiler.hlo.shape import Shape
from compiler.hlo.types import Array
from compiler.hlo.values import as_host_value
from compiler.spmd.callbacks import python_calls
from compiler.spmd.partition import Partitioned, partition
from compiler.text.decoding import decode
from compiler.text.parser import parse_hlo
from replica.machine import usable_memory_bytes

# Keys that number their arrays: those of `--args`, and of `np.savez(file, x, y)`.
NUMBERED_KEY = re.compile(r"(arg|arr_)\d+")


class Dump(NamedTuple):
    text: str
    program: Partitioned


def note(message: str) -> None:
    print(f"replica: {message}", file=sys.stderr)


def load_dump(options: argparse.Namespace) -> Dump:
    try:
        text = decode(options.file.read_bytes())
        return Dump(text, partition(parse_hlo(text), options.replicas))
    except ReplicaError as error:
        raise type(error)(f"{options.file}: {error}") from None


def load_arguments(options: argparse.Namespace, program: Partitioned, count: int) -> list[Array]:
    """The first `count` arguments, from `--args` or else from the seed."""
    if options.args is None:
        if count:
            note(f"no --args given, so the arguments are random, from seed {options.seed}")
        return _random_arguments(program.argument_shapes[:count], options.seed)
    names = [f"arg{number}" for number in range(count)]
    arrays = _read_arguments(options.args)
    if missing := [name for name in names if name not in arrays]:
        raise InvalidArgumentError(
            f"{options.args} lacks {', '.join(missing)}: the program takes {count} argument(s). "
            f"Save them by name, as in np.savez({options.args.name!r}, arg0=x, arg1=y)"
        )
    if surplus := [name for name in arrays if name not in names]:
        raise InvalidArgumentError(
            f"{options.args} holds {', '.join(surplus)}, but the program takes only {count} "
            "argument(s) from it. JAX leaves unused arguments out of a dump, and renumbers the "
            "rest: dump with jax.jit(f, keep_unused=True), or save only those that are used"
        )
    return [arrays[name] for name in names]


def _random_arguments(shapes: Sequence[Shape], seed: int) -> list[Array]:
    """Standard normal numbers, integers from 0 to 9, and fair truth values."""
    if (needed := sum(shape.nbytes for shape in shapes)) > usable_memory_bytes():
        raise ResourceExhaustedError(f"the arguments take {needed:,} bytes, more than all memory")
    rng, arrays = np.random.default_rng(seed), []
    for shape in shapes:
        if shape.type.is_complex:
            values = rng.normal(size=shape.dims) + 1j * rng.normal(size=shape.dims)
        elif shape.type.is_float:
            values = rng.normal(size=shape.dims)
        else:
            values = rng.integers(10 if shape.type.is_integer else 2, size=shape.dims)
        arrays.append(np.asarray(values).astype(shape.dtype))
    return arrays


def _read_arguments(path: Path) -> dict[str, Array]:
    """The numbered arrays of an `.npz` file. A `.npy` file holds the first."""
    try:
        loaded = np.load(path)
        if isinstance(loaded, np.ndarray):
            return {"arg0": as_host_value(loaded)}
        with loaded:
            return {
                key: as_host_value(loaded[key]) for key in filter(NUMBERED_KEY.fullmatch, loaded)
            }
    except (ValueError, EOFError, zipfile.BadZipFile, zlib.error, InvalidArgumentError) as error:
        raise InvalidArgumentError(
            f"{path} is not an .npz or .npy file of numeric arrays: {error}"
        ) from None


def printing_callbacks(module: Computation) -> list[Callable[..., None]]:
    """A dump does not hold its Python callbacks, so those with no result print their operands."""
    calls = python_calls(module)
    for call in calls.values():
        if any(call.shape.leaves()):
            raise UnimplementedError(
                f"{call.label} needs the result of a Python function that the text does not hold; "
                "run the function through replica.jax instead"
            )
    labels = {index: call.label for index, call in calls.items()}
    return [_printer(labels.get(index, "")) for index in range(max(labels, default=-1) + 1)]


def _printer(label: str) -> Callable[..., None]:
    return lambda *operands: print(f"{label}:", *operands)
