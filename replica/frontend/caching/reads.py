"""Finds all that a Python function can read besides its arguments, without running it.

The search starts at the function, and follows the names in its bytecode to globals, closure cells,
attributes and items, and on into the functions found there. It cannot tell which object a local
variable holds, so an attribute that is named anywhere is looked up on every object found. It may
thus find more than a call does read, which costs a needless check and never a stale result.
"""

from __future__ import annotations

import builtins
import contextlib
import functools
import inspect
import io
import itertools
import logging
import os
import random
import sys
import sysconfig
import types
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, is_dataclass
from typing import Any, NamedTuple

import numpy as np

from compiler.hlo.instruction import Source
from replica.frontend.caching.bytecode import Item, Kind, Path, Use, mentions, strings

MAX_LIBRARY_DEPTH = 4  # calls followed into an installed package

_OURS = {"replica", "compiler", "transport", "placer"}
# The globals of these hold no user's settings.
_FIXED_PACKAGES = {*sys.stdlib_module_names, "numpy", "scipy", "optree", "ml_dtypes", *_OURS}
_INSTALLED = tuple({sysconfig.get_path(name) for name in ("purelib", "platlib")})

_IMMUTABLE = type(None), bool, int, float, complex, str, bytes, range, np.number, np.bool_, np.dtype
_SINKS = logging.Logger, logging.LoggerAdapter, io.IOBase
_CONTAINERS = dict, list, tuple, set, frozenset, deque, types.MappingProxyType
_METADATA = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes", Use.LENGTH}
_ADDERS = {"append", "appendleft", "extend", "add", "insert", "update", "clear"}
_REFLECTIVE = {"getattr", "hasattr", "vars", "dir", "asdict", "astuple", "attrgetter", "__dict__"}
_CLOCKS = {"time", "time_ns", "perf_counter", "perf_counter_ns", "monotonic", "now", "today"}
_FILE_READERS = {"open", "input", "load", "loadtxt", "genfromtxt", "fromfile", "memmap"}
_ENTROPY_MODULES = "numpy.random", "random", "secrets", "uuid"
_UNCALLED = {"__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__", "__del__"}
_LIBRARY_PROTOCOL = {"__call__", "__getitem__", "__getattr__", "__iter__"}

MISSING = object()


@dataclass
class Reads:
    """What a function can read. Each binding is a call that gives the object now bound there."""

    bindings: list[Callable[[], object]] = field(default_factory=list)
    containers: list[Any] = field(default_factory=list)  # whose members matter
    sized: list[Any] = field(default_factory=list)  # of which only shape, dtype or length matters
    arrays: list[Any] = field(default_factory=list)  # whose elements matter
    is_volatile: bool = False  # whether it can read a clock, a file or an iterator
    generators: list[tuple[Any, Source]] = field(default_factory=list)  # of random numbers
    seedings: list[tuple[bool, Source]] = field(default_factory=list)  # True where there is no seed


def reads_of(function: Callable[..., Any]) -> Reads:
    return _Search(function).reads


def objects_reached_from(root: object) -> list[object]:
    """All that the search finds from a function, or from an object or container that holds some."""
    return list(_Search(root)._seen.values())


class _Route(NamedTuple):
    """How the search got to a value."""

    source: Source  # the last line of the user's on the way
    depth: int  # library functions since then


class _Search:
    def __init__(self, function: object) -> None:
        self.reads = Reads()
        self._own_package = ""  # which counts as the user's even if it is installed
        self._seen: dict[tuple[object, ...], object] = {}  # holds the objects, so ids stay unique
        self._holders: dict[str, list[object]] = defaultdict(list)  # by the name of an attribute
        self._mentioned: dict[str, dict[Path, _Route]] = defaultdict(dict)  # likewise
        self._is_reflective = False  # whether the user's code looks up attributes by computed names
        self._if_reflective: list[Callable[[], None]] = []
        self._pending: deque[tuple[Any, Path, _Route]] = deque(
            [(function, (), _Route(Source(), 0))]
        )
        while self._pending:
            self._follow(*self._pending.popleft())

    def _is_new(self, value: object, *aspect: object) -> bool:
        is_new = (key := (id(value), *aspect)) not in self._seen
        self._seen[key] = value
        return is_new

    def _bind(self, holder: object, key: object, get: Callable[[], object]) -> Any:
        if self._is_new(holder, "binding", key):
            self.reads.bindings.append(get)
        return get()

    def _entry(self, mapping: Mapping[Any, Any], key: object) -> Any:
        return self._bind(mapping, key, functools.partial(mapping.get, key, MISSING))

    def _visit(self, value: Any, path: Path, route: _Route) -> None:
        if value is not MISSING and not isinstance(value, _IMMUTABLE) and self._is_new(value, path):
            self._pending.append((value, path, route))

    def _follow(self, value: Any, path: Path, route: _Route) -> None:
        """Takes the first step of the path where that reads less than the whole value."""
        step, rest = (path[0], path[1:]) if path else (None, ())
        is_plain = type(value) in _CONTAINERS
        if isinstance(value, types.ModuleType) and isinstance(step, str):
            self._visit(self._member(value, step), rest, route)
        elif type(value) is dict and isinstance(step, Item):
            self._visit(self._entry(value, step.key), rest, route)
        elif step in _METADATA and (is_plain or isinstance(value, np.ndarray)):
            self.reads.sized += [value] * self._is_new(value, "size")
        elif not (step in _ADDERS and isinstance(value, _CONTAINERS)):
            if callable(value):
                self._note_callable(value, step, route)
            if self._is_new(value, "whole"):
                self._read_whole(value, route)

    def _member(self, module: types.ModuleType, name: str) -> Any:
        if _package(module.__name__) not in _FIXED_PACKAGES:
            return self._entry(vars(module), name)
        is_lazy = module is np and name == "random"
        return np.random if is_lazy else vars(module).get(name, MISSING)

    def _note_callable(self, function: Any, step: object, route: _Route) -> None:
        """Notes what a library function that the user's code calls is known to read."""
        name, module = (str(_static(function, x)) for x in ("__name__", "__module__"))
        if route.depth or self._is_users(module):
            return
        if module.startswith(_ENTROPY_MODULES) or function is os.urandom:
            is_unseeded = step is Use.CALL_WITHOUT_ARGUMENTS or not module.startswith("numpy")
            if not _is_generator(getattr(function, "__self__", None)):
                self.reads.seedings.append((is_unseeded, route.source))
        elif name in _CLOCKS or name in _FILE_READERS or name.startswith("read_"):
            self.reads.is_volatile = True
        elif name in _REFLECTIVE:
            self._reflect()
        elif function is os.getenv:
            self._visit(os.environ, (), route)

    def _read_whole(self, value: Any, route: _Route) -> None:
        if isinstance(value, types.FunctionType):
            return self._read_function(value, route)
        for part in _parts(value):
            self._visit(part, (), route)
        if _is_generator(value):
            self.reads.generators.append((value, route.source))
        elif isinstance(value, _CONTAINERS):
            self.reads.containers += [value] * (not isinstance(value, tuple | frozenset))
            for member in list(value.values() if isinstance(value, Mapping) else value):
                self._visit(member, (), route)
        elif _is_array(value):
            self.reads.arrays.append(value)
            return None
        elif isinstance(value, Iterator) and not isinstance(value, _SINKS):
            self.reads.is_volatile |= not route.depth
        if _has_state(value):
            self._read_object(value, route)

    def _is_users(self, module: str) -> bool:
        if (package := _package(module)) in _FIXED_PACKAGES:
            return False
        file = getattr(sys.modules.get(module), "__file__", None) or ""
        self._own_package = self._own_package or package
        return package == self._own_package or not file.startswith(_INSTALLED)

    def _read_function(self, function: types.FunctionType, route: _Route) -> None:
        module, code = str(function.__globals__.get("__name__")), function.__code__
        cells = dict(zip(code.co_freevars, function.__closure__ or ()))
        is_fixed, is_users = _package(module) in _FIXED_PACKAGES, self._is_users(module)
        if _package(module) in _OURS:  # a wrapper, which passes on the calls of what it holds
            for cell in cells.values():
                self._visit(_contents(cell), (), route)
            return
        route = route._replace(depth=0 if is_users else route.depth + 1)
        if route.depth > MAX_LIBRARY_DEPTH or (is_fixed and "." not in code.co_qualname):
            return
        for default in (*(function.__defaults__ or ()), *(function.__kwdefaults__ or {}).values()):
            self._visit(default, (), route)
        if is_users:
            self._bind(function, "code", functools.partial(getattr, function, "__code__"))
            for name in strings(code):
                self._once_reflective(functools.partial(self._read_attribute, name, (), route))
            self._read_object(function, route)
        for kind, name, path, line in mentions(code):
            here = _Route(Source(code.co_filename, line), 0) if is_users else route
            if kind is Kind.ATTRIBUTE:
                self._read_attribute(name, path, here)
            elif kind is Kind.MODULE and not is_fixed:
                for imported in (name, _package(name)):
                    self._visit(sys.modules.get(imported), (), here)
            elif name in cells:
                get = functools.partial(_contents, cells[name])
                self._visit(self._bind(cells[name], "", get), path, here)
            elif name in function.__globals__ and not is_fixed:
                self._visit(self._entry(function.__globals__, name), path, here)
            elif is_users:
                self._visit(vars(builtins).get(name), path, here)
                if name in ("globals", "eval"):
                    self._visit(function.__globals__, (), here._replace(depth=MAX_LIBRARY_DEPTH))

    def _read_object(self, value: object, route: _Route) -> None:
        kind, own = value if isinstance(value, type) else type(value), _own_attributes(value)
        for name in dict.fromkeys(itertools.chain(own, *map(vars, kind.__mro__[:-1]))):
            self._holders[name].append(value)
            if name in self._mentioned:
                self._look_up(value, name, self._mentioned[name])
        for base in kind.__mro__:
            is_users = self._is_users(base.__module__)
            for name in [*vars(base)] if is_users else _LIBRARY_PROTOCOL:
                is_called = kind is value or name not in _UNCALLED  # calling a class makes one
                if name.startswith("__") and is_called and inspect.isfunction(vars(base).get(name)):
                    self._visit(vars(base)[name], (), route)
        is_instance = not isinstance(value, type | types.FunctionType)
        if is_instance and not route.depth and not _is_fixed_namespace(value):
            self._once_reflective(functools.partial(self._visit, own, (), route))

    def _read_attribute(self, name: str, path: Path, route: _Route) -> None:
        if name in _REFLECTIVE and not route.depth:
            self._reflect()
        if path not in self._mentioned[name]:
            self._mentioned[name][path] = route
            for value in self._holders.get(name, ()):
                self._look_up(value, name, {path: route})

    def _once_reflective(self, read: Callable[[], None]) -> None:
        self._if_reflective.append(read)
        if self._is_reflective:
            self._reflect()

    def _reflect(self) -> None:
        self._is_reflective = True
        while self._if_reflective:
            self._if_reflective.pop()()

    def _look_up(self, value: Any, name: str, paths: Mapping[Path, _Route]) -> None:
        found = inspect.getattr_static(value, name, MISSING)
        if found is MISSING or (name.startswith("__") and not inspect.isfunction(found)):
            return
        is_slot = isinstance(found, types.MemberDescriptorType) and not isinstance(value, type)
        if is_slot or not hasattr(type(found), "__get__"):
            if not _is_fixed_namespace(value):
                found = self._bind(value, name, functools.partial(getattr, value, name, MISSING))
        else:  # a method or a property, which an instance or a class may come to replace
            kinds = value.__mro__ if isinstance(value, type) else type(value).__mro__
            holders = [kind for kind in kinds if self._is_users(kind.__module__)]
            if (holders or name in _own_attributes(value)) and not _is_fixed_namespace(value):
                for holder in value, *holders:
                    get = functools.partial(_own_attributes(holder).get, name, MISSING)
                    self._bind(holder, name, get)
        for path, route in paths.items():
            self._visit(found, path, route)


def _package(module: str) -> str:
    return module.partition(".")[0]


def _static(function: Any, name: str) -> object:
    """An attribute of a function or class, without running a user's `__getattr__`."""
    return (
        getattr(function, name, "")
        if inspect.isroutine(function) or inspect.isclass(function)
        else ""
    )


def _own_attributes(value: object) -> Mapping[str, Any]:
    if isinstance(value, type):
        return vars(value)
    try:
        return object.__getattribute__(value, "__dict__")  # type: ignore[no-any-return]
    except AttributeError:
        return {}


def _contents(cell: types.CellType) -> object:
    try:
        return cell.cell_contents
    except ValueError:
        return MISSING


def _parts(value: Any) -> list[Any]:
    """What one of Python's own wrappers of a function holds."""
    if isinstance(value, functools.partial):
        return [value.func, value.args, value.keywords]
    if isinstance(value, property):
        return [value.fget]
    if isinstance(value, functools.cached_property):
        return [value.func]
    if inspect.isroutine(value):
        names = "__func__", "__wrapped__", "__self__"
        parts = [getattr(value, name, None) for name in names]
        return [part for part in parts if not isinstance(part, types.ModuleType)]
    if _package(type(value).__module__) in _OURS and is_dataclass(value):
        is_frontend = type(value).__module__.startswith("replica.frontend")  # as an optimiser is
        return [*getattr(value, "__dict__", {}).values()] if is_frontend else []
    return []


def _is_generator(value: object) -> bool:
    if "numpy.random" in sys.modules:
        numpys = np.random.Generator, np.random.RandomState, np.random.BitGenerator
        if isinstance(value, (*numpys, np.random.SeedSequence)):
            return True
    return isinstance(value, random.Random) and not isinstance(value, random.SystemRandom)


def _is_array(value: object) -> bool:
    """Whether `np.asarray` shows its contents."""
    if _package(type(value).__module__) in _OURS or isinstance(value, type):
        return False
    with contextlib.suppress(TypeError, ValueError):
        return hasattr(type(value), "__array__") or bool(memoryview(value).itemsize)  # type: ignore[arg-type]
    return False


def _is_fixed_namespace(value: object) -> bool:
    if isinstance(value, types.ModuleType):
        return _package(value.__name__) in _FIXED_PACKAGES
    return isinstance(value, type) and _package(value.__module__) in _FIXED_PACKAGES


def _has_state(value: object) -> bool:
    """Whether its attributes are worth looking up."""
    if type(value) in _CONTAINERS or isinstance(value, (*_SINKS, np.ufunc)) or _is_generator(value):
        return False
    owner = value if isinstance(value, type) else type(value)
    return not inspect.isroutine(value) and _package(owner.__module__) not in _OURS
