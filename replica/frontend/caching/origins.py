"""Tells the user's code from that of libraries, which is searched less deeply."""

from __future__ import annotations

import enum
import inspect
import os
import sys
import types
from collections.abc import Mapping
from typing import Any, cast

from replica.call_site import ARRAY_LIBRARIES, OWN_PACKAGES

_STANDARD_LIBRARY = os.path.dirname(os.__file__)


class Origin(enum.Enum):
    """Whose code something is."""

    USER = enum.auto()
    INSTALLED = enum.auto()
    STANDARD = enum.auto()  # Python, NumPy and the like, whose globals hold no user's settings
    REPLICA = enum.auto()

    @property
    def is_fixed(self) -> bool:
        """Whether its modules and classes are taken not to change."""
        return self in (Origin.STANDARD, Origin.REPLICA)


_PACKAGES = {
    **dict.fromkeys(ARRAY_LIBRARIES, Origin.STANDARD),
    **dict.fromkeys(OWN_PACKAGES, Origin.REPLICA),
}


def origin_of(value: object) -> Origin:
    """Where a module, function or class was defined, or else the value's class."""
    package, file = package_of(value), str(_globals_of(value).get("__file__") or "")
    if package in _PACKAGES:
        return _PACKAGES[package]
    if "site-packages" in file or "dist-packages" in file:
        return Origin.INSTALLED
    is_shadowed = file and not file.startswith(_STANDARD_LIBRARY)  # as by a user's statistics.py
    is_standard = package in sys.stdlib_module_names and not is_shadowed
    return Origin.STANDARD if is_standard else Origin.USER


def package_of(value: object) -> str:
    return str(_globals_of(value).get("__name__")).partition(".")[0]


def _globals_of(value: Any) -> Mapping[str, Any]:
    if type(value) is types.FunctionType:
        return value.__globals__
    if issubclass(type(value), types.ModuleType):
        return vars(cast(types.ModuleType, value))
    is_named = issubclass(type(value), type) or inspect.isroutine(value)
    module = str(getattr(value if is_named else type(value), "__module__", None) or "builtins")
    return vars(sys.modules[module]) if sys.modules.get(module) else {"__name__": module}
