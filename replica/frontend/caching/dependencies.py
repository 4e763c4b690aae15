"""Finds all that a Python function can read besides its arguments, without running it.

The search starts at the function, and follows the names in its bytecode to globals, closure cells,
attributes and items, and on into the functions found there. It cannot tell which object a local
variable holds, so an attribute that is named anywhere is looked up on every object found. It may
thus find more than a call does read, which costs a needless check and never a stale result.
"""

from __future__ import annotations

import builtins
import contextvars
import functools
import inspect
import io
import itertools
import operator
import os
import sys
import types
import weakref
from collections import defaultdict, deque
from collections.abc import Callable, Collection, Iterator
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from compiler.hlo.instruction import Source
from replica.frontend.caching import objects
from replica.frontend.caching.bytecode import Item, Kind, Mention, Path, Use, mentions, strings
from replica.frontend.caching.objects import CONTAINERS, MISSING, classes_of, own_attributes
from replica.frontend.caching.origins import Origin, origin_of, package_of

MAX_LIBRARY_DEPTH = 4  # calls followed into an installed package
MAX_STEPS = 100_000  # values and attributes looked at; a function that can reach more is volatile

_METADATA = {"shape", "ndim", "size", "dtype", "itemsize", "nbytes", Use.LENGTH}
_ADDERS = {"append", "appendleft", "extend", "add", "insert", "update", "clear"}
_REFLECTIVE = {"getattr", "hasattr", "vars", "dir", "asdict", "astuple", "attrgetter", "__dict__"}
# Python calls special methods without naming them. All of the user's count as called, but for
# these, which name every attribute and seldom run. Of a library's, only those that follow count.
_UNLIKELY = {"__init__", "__post_init__", "__repr__", "__str__", "__eq__", "__hash__", "__del__"}
_LIBRARY_PROTOCOL = {"__call__", "__getitem__", "__getattr__", "__iter__", "__get__"}


@dataclass
class Dependencies:
    """What a function can read. Each binding is a call that gives the object now bound there."""

    bindings: list[Callable[[], object]] = field(default_factory=list)
    containers: list[Any] = field(default_factory=list)  # whose members matter
    sized: list[Any] = field(default_factory=list)  # of which only shape, dtype or length matters
    arrays: list[Any] = field(default_factory=list)  # whose elements matter
    is_volatile: bool = False  # whether it can read a clock, a file or an iterator
    is_cut_short: bool = False  # whether the search gave up, which also makes it volatile
    generators: list[tuple[Any, Source]] = field(default_factory=list)  # of random numbers
    seedings: list[tuple[bool, Source]] = field(default_factory=list)  # True where there is no seed
    unfollowed: list[types.CodeType] = field(default_factory=list)  # special methods, as unlikely


def find_dependencies(
    function: Callable[..., Any], called: Collection[types.CodeType] = ()
) -> Dependencies:
    """`called` are special methods that the function is known to call, however unlikely."""
    return _Search(function, called).reads


def objects_reached_from(root: object) -> list[object]:
    """All that the search finds from a function, or from an object or container that holds some."""
    return list(_Search(root).seen.values())


class _TooLongError(Exception):
    """Ends a search that has taken `MAX_STEPS`."""


class _Route(NamedTuple):
    """How the search got to a value."""

    source: Source  # the last line of the user's on the way
    depth: int = 0  # library functions since then

    @property
    def is_users(self) -> bool:
        return not self.depth

    def through(self, holder: _Route) -> _Route:
        """To an attribute that is named here, of an object that was reached there."""
        return _Route(self.source, max(self.depth, holder.depth))


class _Search:
    """A worklist of values, each with the path of attributes and items that code takes from it."""

    def __init__(self, root: object, called: Collection[types.CodeType] = ()) -> None:
        self.reads, self._called = Dependencies(), called
        self._pending: deque[tuple[Any, Path, _Route]] = deque()
        self.seen: dict[tuple[object, ...], object] = {}  # holds the objects, so ids stay unique
        self._own_package = ""  # the first one met, which is the user's even if it is installed
        # Attributes are found by joining these two on the name, whichever entry comes first.
        self._holders: dict[str, list[tuple[object, _Route]]] = defaultdict(list)
        self._mentioned: dict[str, dict[Path, _Route]] = defaultdict(dict)
        # For `getattr` and its kin.
        self._objects: list[tuple[object, _Route]] = []  # that the user's code can reach
        self._optional: dict[str, _Route] = {}  # attributes whose absence matters too
        self._strings: set[str] = set()  # from which names may be computed
        self._reflection: _Route | None = None  # to code that computes names, if there is any

        self._visit(root, (), _Route(Source()))
        try:
            while self._pending:
                while self._pending:
                    self._follow(*self._pending.popleft())
                self._read_reflected()
        except _TooLongError:
            self.reads.is_volatile = self.reads.is_cut_short = True

    def _is_new(self, value: object, *aspect: object) -> bool:
        if len(self.seen) > MAX_STEPS:
            raise _TooLongError
        is_new = (key := (id(value), *aspect)) not in self.seen
        self.seen[key] = value
        return is_new

    def _is_users(self, value: object) -> bool:
        if (origin := origin_of(value)).is_fixed:
            return False
        self._own_package = self._own_package or package_of(value)
        return origin is Origin.USER or package_of(value) == self._own_package

    def _bind(self, get: Callable[..., object], holder: object, *key: object) -> Any:
        """`get(holder, *key)`, which must give the same object for as long as a program is used."""
        if self._is_new(holder, get, *key):
            self.reads.bindings.append(functools.partial(get, holder, *key))
        return get(holder, *key)

    def _entry(self, mapping: dict[Any, Any], key: object) -> Any:
        return self._bind(dict.get, mapping, key, MISSING)

    # Values

    def _visit(self, value: Any, path: Path, route: _Route) -> None:
        if type(value) is str:
            self._strings.add(value)
        elif not objects.is_immutable(value) and self._is_new(value, path, route.is_users):
            self._pending.append((value, path, route))

    def _follow(self, value: Any, path: Path, route: _Route) -> None:
        """Takes the first step of the path where that reads less than the whole value."""
        step, rest = (path[0], path[1:]) if path else (None, ())
        if objects.is_proxy(value):
            self.reads.is_volatile |= route.is_users
        elif isinstance(value, types.ModuleType) and isinstance(step, str):
            self._visit(self._member(value, step), rest, route)
        elif type(value) is dict and isinstance(step, Item):
            self._visit(self._entry(value, step.key), rest, route)
        elif type(value) is list and isinstance(step, Item) and isinstance(step.key, int):
            self._visit(self._bind(_item, value, step.key), rest, route)
        elif step in _METADATA and (type(value) in CONTAINERS or isinstance(value, np.ndarray)):
            if self._is_new(value, "size"):
                self.reads.sized.append(value)
        elif not _only_adds(value, step):
            if route.is_users:
                self._note_outside_state(value, step, route)
            if isinstance(value, type) and not isinstance(step, str):  # it may be called
                self._read_special_methods(value, route, constructs=True)
            if self._is_new(value, "whole", route.is_users):
                self._read_whole(value, route)

    def _member(self, module: types.ModuleType, name: str) -> Any:
        if module is np and name == "random":  # which NumPy imports on first use
            return np.random
        is_fixed = origin_of(module).is_fixed and (module, name) != (sys, "argv")
        return vars(module).get(name, MISSING) if is_fixed else self._entry(vars(module), name)

    def _note_outside_state(self, value: Any, step: object, route: _Route) -> None:
        """Notes what the user's code reads by using a value, where the search cannot follow."""
        if isinstance(value, io.IOBase):
            self.reads.is_volatile |= str(step).startswith("read")
        elif isinstance(value, Iterator):
            self.reads.is_volatile = True
        elif not callable(value) or self._is_users(value):
            return
        elif objects.makes_generator(value):
            is_unseeded = step is Use.CALL_WITHOUT_ARGUMENTS or not objects.is_seedable(value)
            self.reads.seedings.append((is_unseeded, route.source))
        elif objects.reads_outside(value):
            self.reads.is_volatile = True
        elif objects.name_of(value) in _REFLECTIVE or isinstance(value, operator.attrgetter):
            self._reflection = route
        elif value is os.getenv:
            self._visit(os.environ, (), route)

    def _read_whole(self, value: Any, route: _Route) -> None:
        if isinstance(value, types.FunctionType):
            return self._read_function(value, route)
        if isinstance(value, objects.MEMOIZED) and not route.is_users:  # others fill its cache too
            return self._visit(value.__wrapped__, (), route)
        for part in objects.parts_of(value):
            self._visit(part, (), route)
        if isinstance(value, contextvars.ContextVar):
            self._visit(self._bind(contextvars.ContextVar.get, value, MISSING), (), route)
        elif isinstance(value, weakref.ref):
            self._visit(self._bind(operator.call, value), (), route)
        elif objects.is_generator(value):
            self.reads.generators.append((value, route.source))
        elif isinstance(value, CONTAINERS):
            if not isinstance(value, tuple | frozenset) and self._is_new(value, "members"):
                self.reads.containers.append(value)
        elif objects.is_array(value):
            if self._is_new(value, "elements"):
                self.reads.arrays.append(value)
            if not self._is_users(value):  # a library's array is no more than its elements
                return None
        if objects.has_state(value):
            self._read_object(value, route)

    # Functions

    def _read_function(self, function: types.FunctionType, route: _Route) -> None:
        origin, is_users = origin_of(function), self._is_users(function)
        if origin is Origin.REPLICA:  # a wrapper, which passes on the calls of what it holds
            for cell in function.__closure__ or ():
                self._visit(objects.cell_contents(cell), (), route)
            return
        code, route = function.__code__, _Route(route.source, 0 if is_users else route.depth + 1)
        # Of the standard functions, only methods and closures can hold something of the user's.
        if route.depth > MAX_LIBRARY_DEPTH or (origin.is_fixed and "." not in code.co_qualname):
            return
        for name in "__code__", "__defaults__", "__kwdefaults__":
            if (part := getattr(function, name)) and is_users:
                self._bind(getattr, function, name)
            self._visit(None if part is code else part, (), route)
        if is_users:
            self._strings.update(strings(code))
            self._read_object(function, route)
        for mention in mentions(code):
            here = _Route(Source(code.co_filename, mention.line)) if is_users else route
            self._read_mention(function, mention, here)

    def _read_mention(self, function: types.FunctionType, mention: Mention, route: _Route) -> None:
        (kind, name, path, _), namespace = mention, function.__globals__
        if kind is Kind.VARIABLE:
            self._visit(self._variable(function, name, route), path, route)
        elif kind is Kind.MODULE:
            if not origin_of(function).is_fixed:
                self._read_import(name, namespace.get("__package__"), route)
        elif kind is Kind.ANY_ATTRIBUTE:
            if route.is_users and not objects.is_fixed_namespace(namespace.get(name)):
                self._reflection = route
        else:
            self._read_attribute(name, path, route)
            if kind is Kind.OPTIONAL_ATTRIBUTE and route.is_users:
                self._optional[name] = route

    def _variable(self, function: types.FunctionType, name: str, route: _Route) -> Any:
        cells = dict(zip(function.__code__.co_freevars, function.__closure__ or ()))
        if name in cells:
            return self._bind(objects.cell_contents, cells[name])
        if not route.is_users:
            is_setting = name in function.__globals__ and not origin_of(function).is_fixed
            return self._entry(function.__globals__, name) if is_setting else MISSING
        if name in ("globals", "eval"):
            far = route._replace(depth=MAX_LIBRARY_DEPTH)
            for other in list(function.__globals__):
                if other.isidentifier() and not other.startswith("__"):  # not the import system's
                    self._visit(self._entry(function.__globals__, other), (), far)
        value = self._entry(function.__globals__, name)
        return vars(builtins).get(name) if value is MISSING else value

    def _read_import(self, name: str, package: str | None, route: _Route) -> None:
        if package and (level := len(name) - len(name.lstrip("."))):
            name = f"{package.rsplit('.', level - 1)[0]}.{name[level:]}".rstrip(".")
        for module in name, name.partition(".")[0]:  # `import a.b` gives `a`
            # It may be the trace that first imports it.
            found = self._entry(sys.modules, module) if route.is_users else sys.modules.get(module)
            self._visit(found, (), route)

    # Attributes

    def _read_object(self, value: object, route: _Route) -> None:
        is_fixed = objects.is_fixed_namespace(value)
        if is_fixed and not route.is_users and isinstance(value, types.ModuleType):
            return
        if route.is_users and not is_fixed and not isinstance(value, types.FunctionType):
            self._objects.append((value, route))
        reached = _Route(route.source) if self._is_users(value) else route
        for name in objects.attribute_names(value):
            self._holders[name].append((value, reached))
            for path, mentioned in self._mentioned.get(name, {}).items():
                self._visit_attribute(value, name, path, mentioned.through(reached))
        self._read_special_methods(value, route, constructs=False)

    def _read_special_methods(self, value: object, route: _Route, *, constructs: bool) -> None:
        for base in classes_of(value):
            if not self._is_new(base, "special methods", constructs):
                continue
            is_users = self._is_users(base)
            for name, method in list(vars(base).items()):
                is_special = name.startswith("__") if is_users else name in _LIBRARY_PROTOCOL
                if not is_special or not isinstance(method, types.FunctionType):
                    continue
                code = getattr(inspect.unwrap(method), "__code__", method.__code__)
                if constructs or name not in _UNLIKELY or code in self._called:
                    self._visit(self._own_attribute(base, name) if is_users else method, (), route)
                else:
                    self.reads.unfollowed.append(code)

    def _read_attribute(self, name: str, path: Path, route: _Route) -> None:
        if name in _REFLECTIVE and route.is_users:
            self._reflection = route
        earlier = self._mentioned[name].get(path)
        if earlier is None or route.depth < earlier.depth:
            self._mentioned[name][path] = route
            for value, reached in self._holders.get(name, ()):
                self._visit_attribute(value, name, path, route.through(reached))

    def _visit_attribute(self, value: object, name: str, path: Path, route: _Route) -> None:
        """Visits every definition, as `super()` can reach those that are overridden."""
        inherited = [vars(base)[name] for base in classes_of(value) if name in vars(base)]
        found = [own_attributes(value).get(name, MISSING), *inherited]
        if name.startswith("__") and name.endswith("__"):
            found = [x for x in found if isinstance(x, types.FunctionType)]
        elif not objects.is_fixed_namespace(value):
            if objects.is_stored(value, name):
                found.append(self._bind(getattr, value, name, MISSING))
            else:  # a method, a property or nothing, which an assignment may yet replace
                bases = [base for base in classes_of(value) if self._is_users(base)]
                if bases or name in own_attributes(value) or not inherited:
                    for holder in value, *bases:
                        self._own_attribute(holder, name)
        for definition in found:
            self._visit(definition, path, route)

    def _own_attribute(self, holder: object, name: str) -> Any:
        if self._is_new(holder, "entry", name):
            self.reads.bindings.append(functools.partial(own_attributes(holder).get, name, MISSING))
        return own_attributes(holder).get(name, MISSING)

    # Reflection

    def _read_reflected(self) -> None:
        """Reads what `getattr` and its kin could, of the objects found so far."""
        for value, route in self._objects:
            for name, mentioned in self._optional.items():
                self._visit_attribute(value, name, (), mentioned)
            if self._reflection and self._is_new(value, "data"):
                self._read_data(value, route)
        if self._reflection:  # a method counts only if some string is, or begins, its name
            for name in list(self._holders):
                if not self._strings.isdisjoint(itertools.accumulate(name)):
                    self._read_attribute(name, (), self._reflection)

    def _read_data(self, value: object, route: _Route) -> None:
        """Reads every attribute that is not a method or a property."""
        if origin_of(value) is Origin.INSTALLED and not self._is_users(value):
            # A library's object links to many more, which the user's code hardly walks.
            route = route._replace(depth=MAX_LIBRARY_DEPTH)
        if not isinstance(value, type):
            self._visit(own_attributes(value), (), route)  # so that a new one is seen
        for name in objects.attribute_names(value):
            if objects.is_stored(value, name):
                self._visit_attribute(value, name, (), route)


def _item(members: list[Any], index: int) -> object:
    return members[index] if -len(members) <= index < len(members) else MISSING


def _only_adds(value: object, step: Any) -> bool:
    """Whether the step is a built-in container's method that gives nothing of its contents."""
    if step not in _ADDERS or not isinstance(value, CONTAINERS):
        return False
    return isinstance(getattr(type(value), step, None), types.MethodDescriptorType)
