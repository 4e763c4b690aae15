"""Makes names safe to use in HLO text, LLVM text, DOT and file names."""

import re

_MAX_LENGTH = 120
_UNSAFE = re.compile(r"[^A-Za-z0-9_.\-]")


def sanitize(name: str) -> str:
    """Returns `name` with only letters, digits and `_.-`, starting with a letter or `_`."""
    safe = _UNSAFE.sub("_", name[:_MAX_LENGTH])
    return safe if safe[:1].isalpha() or safe[:1] == "_" else f"_{safe}"


class Namer:
    """Makes sanitized names unique by adding suffixes."""

    def __init__(self) -> None:
        self._last_suffix: dict[str, int] = {}

    def fresh(self, wish: str) -> str:
        name = stem = sanitize(wish)
        while name in self._last_suffix:
            self._last_suffix[stem] += 1
            name = f"{stem}.{self._last_suffix[stem]}"
        self._last_suffix[name] = 0
        return name
