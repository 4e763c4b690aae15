"""Loads a package's public names, and a class's heavier methods, on first use.

The `from ... import ...` lines that the package shows to type checkers are also the table of where
each name lives, so the two cannot drift apart.
"""

import ast
import contextlib
import functools
import gc
import importlib
import importlib.util
from collections.abc import Callable, Iterator
from typing import Any


def lazy_exports(
    namespace: dict[str, Any],
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the package with these globals."""
    package = namespace["__name__"]

    @functools.cache
    def origins() -> dict[str, tuple[str, str]]:
        return {
            alias.asname or alias.name: (node.module, alias.name)
            for node in ast.walk(ast.parse(namespace["__loader__"].get_source(package)))
            if isinstance(node, ast.ImportFrom) and node.module
            for alias in node.names
        }

    def load(name: str) -> Any:
        module, original = origins().get(name, (package, name))
        if module != package:
            namespace[name] = _attribute_or_submodule(module, original)
        elif name.isidentifier() and importlib.util.find_spec(f"{package}.{original}"):
            namespace[name] = importlib.import_module(f"{package}.{original}")
        else:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        return namespace[name]

    return load, lambda: sorted({*namespace, *namespace["__all__"]})


@contextlib.contextmanager
def collector_paused() -> Iterator[None]:
    """For large imports, which make many objects and no garbage."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class LazyMethod:
    """A method that is another module's function of the same name, with its signature and help."""

    def __init__(self, module: str) -> None:
        self._module = module

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return getattr(importlib.import_module(self._module), self._name).__get__(instance, owner)


def _attribute_or_submodule(module: str, name: str) -> Any:
    parent = importlib.import_module(module)
    if hasattr(parent, name):
        return getattr(parent, name)
    return importlib.import_module(f"{module}.{name}")
