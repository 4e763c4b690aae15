"""A cluster's CURVE keys, and the files that hold them."""

from __future__ import annotations

import os
import re
import stat
from dataclasses import dataclass, field
from pathlib import Path

import zmq

from compiler.errors import FailedPreconditionError, InvalidArgumentError, NotFoundError

FILE_NAMES = ("listener.key", "dialer.key")

_KEY_BYTES = 40
_Z85_KEY = re.compile(rb"[0-9a-zA-Z.\-:+=^!/*?&<>()\[\]{}@%$#]{40}")
_MAX_FILE_BYTES = 4096


@dataclass(frozen=True)
class Keys:
    """Two secret keys in Z85: one for sockets that listen, and one for those that dial.

    Every member holds both, because workers dial each other. A listener admits only the dialer's
    key, and a dialer talks only to the listener's.
    """

    listener_secret: bytes = field(repr=False)
    dialer_secret: bytes = field(repr=False)

    @property
    def listener_public(self) -> bytes:
        return zmq.curve_public(self.listener_secret)

    @property
    def dialer_public(self) -> bytes:
        return zmq.curve_public(self.dialer_secret)

    @staticmethod
    def generate() -> Keys:
        return Keys(zmq.curve_keypair()[1], zmq.curve_keypair()[1])

    def to_bytes(self) -> bytes:
        return self.listener_secret + self.dialer_secret

    @staticmethod
    def from_bytes(data: bytes) -> Keys:
        halves = bytes(data[:_KEY_BYTES]), bytes(data[_KEY_BYTES:])
        return Keys(*(_check_key(half, "what was handed over") for half in halves))

    def save(self, directory: str | os.PathLike[str]) -> None:
        """Writes files that only their owner can read. Existing keys are never replaced."""
        paths = [Path(directory, name) for name in FILE_NAMES]
        if any(map(os.path.lexists, paths)):
            raise FailedPreconditionError(
                f"{directory} already holds keys; remove them first, or choose another directory"
            )
        Path(directory).mkdir(mode=0o700, parents=True, exist_ok=True)
        for path, secret in zip(paths, (self.listener_secret, self.dialer_secret)):
            with open(os.open(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as file:
                file.write(secret + b"\n")

    @staticmethod
    def load(directory: str | os.PathLike[str]) -> Keys:
        """Reads the files that `save` wrote. Files that other users can read are refused."""
        return Keys(*(_read(Path(directory, name)) for name in FILE_NAMES))


def _read(path: Path) -> bytes:
    try:
        with path.open("rb") as file:
            mode, text = os.fstat(file.fileno()).st_mode, file.read(_MAX_FILE_BYTES)
    except OSError as error:
        raise NotFoundError(
            f"cannot read {path}: {error.strerror}; `replica keys {path.parent}` makes key files"
        ) from None
    if mode & (stat.S_IRWXG | stat.S_IRWXO):
        raise FailedPreconditionError(
            f"{path} is open to other users (mode {stat.S_IMODE(mode):o}), and whoever reads it "
            f"can run code on the cluster; run `chmod 600 {path}`"
        )
    return _check_key(text.removeprefix(b"\xef\xbb\xbf").strip(), str(path))


def _check_key(secret: bytes, origin: str) -> bytes:
    try:
        if _Z85_KEY.fullmatch(secret) and zmq.curve_public(secret):
            return secret
    except zmq.ZMQError:
        pass
    raise InvalidArgumentError(f"{origin} is not a key: expected {_KEY_BYTES} characters of Z85")
