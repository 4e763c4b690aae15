"""Loads a package's public names on first use.

The `from ... import ...` lines that the package shows to type checkers are also the table of where
each name lives, so the two cannot drift apart.
"""

import ast
import contextlib
import functools
import gc
import importlib
from collections.abc import Callable, Iterator, Sequence
from typing import Any


def lazy_exports(
    namespace: dict[str, Any], optional: Sequence[str]
) -> tuple[Callable[[str], Any], Callable[[], list[str]]]:
    """The `__getattr__` and `__dir__` of the package with these globals.

    They offer its `__all__`, and the `optional` submodules, which `import *` must not load.
    """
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
        if name not in namespace["__all__"] and name not in optional:
            raise AttributeError(f"module {package!r} has no attribute {name!r}")
        module, original = origins()[name]
        if module == package:
            return importlib.import_module(f"{package}.{original}")
        namespace[name] = getattr(importlib.import_module(module), original)
        return namespace[name]

    def names() -> list[str]:
        return [
            *namespace["__all__"],
            *(name for name in optional if name in namespace),
            "__version__",
        ]

    return load, names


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
