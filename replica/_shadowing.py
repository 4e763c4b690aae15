"""Notices when a user's module hides one of the private packages, whose names are common."""

import importlib.util
import os
import sys

PRIVATE_PACKAGES = ("compiler", "transport", "placer")
INSTALL_FOLDER = os.path.dirname(os.path.dirname(os.path.realpath(__file__)))


def refuse_shadowed_packages() -> None:
    for name in PRIVATE_PACKAGES:
        found = _origin(name)
        if found != os.path.join(INSTALL_FOLDER, name):
            raise ImportError(
                f"replica needs its own package {name!r} from {INSTALL_FOLDER}, but "
                + (f"{found} hides it; rename that, or move it" if found else "it is missing")
            )


def _origin(name: str) -> str | None:
    """The file or folder that `import name` reads, or has read."""
    if name in sys.modules:
        module = sys.modules[name]
        folders, file = getattr(module, "__path__", ()), getattr(module, "__file__", repr(module))
    elif spec := importlib.util.find_spec(name):
        folders, file = spec.submodule_search_locations or (), spec.origin
    else:
        return None
    return os.path.realpath(next(iter(folders), file) or name)
