"""Parses the addresses and the key folders that users give."""

from __future__ import annotations

import logging
import os
import re
import reprlib
import socket
from typing import TypeAlias

from compiler.errors import FailedPreconditionError, InvalidArgumentError
from transport.messages.keys import Keys

KeySource: TypeAlias = Keys | str | os.PathLike[str]

DEFAULT_PORT = 7420
ADDRESS_VARIABLE, KEYS_VARIABLE = "REPLICA_ADDRESS", "REPLICA_KEYS"

_log = logging.getLogger("replica.transport")

_IPC = "ipc://"
_TCP = re.compile(r"(?:tcp://)?(?P<host>[\w.-]+|\*|\[[\w:.%]+\])(?::(?P<port>[0-9]{1,5}|\*))?")


def dialing_address(text: str) -> str:
    """The ZeroMQ address to connect to, given `HOST`, `HOST:PORT` or `tcp://HOST:PORT`."""
    if _is_ipc(text):
        return text
    host, port = _split(text, DEFAULT_PORT)
    if host == "*" or not port:
        raise InvalidArgumentError(f"a connection needs one host and one port, got {text!r}")
    return _join(host, port)


def listening_address(text: str, default_port: int = DEFAULT_PORT) -> str:
    """The ZeroMQ address to listen on, with its host name resolved. Port 0 is any free one."""
    if _is_ipc(text):
        return text
    host, port = _split(text, default_port)
    try:
        number = host if host == "*" else _resolve(host)[1]
    except OSError as error:
        raise FailedPreconditionError(f"cannot listen on {text}: {error.strerror}") from None
    if number.startswith("127.") and host.lower() not in (number, "localhost"):
        _log.warning(
            "%s stands for %s here, which no other host can reach; write its IP address instead",
            host,
            number,
        )
    return _join(number, port)


def peer_address(text: str) -> str:
    """A listening address that is also given to others to dial."""
    address = listening_address(text, default_port=0)
    if address.startswith(("tcp://*:", "tcp://0.0.0.0:", "tcp://[::]:")):
        raise InvalidArgumentError(
            f"other workers dial this address, so it must name one interface; got {text!r}"
        )
    return address


def later_port(address: str, distance: int) -> str:
    """A listening address whose port, if it is fixed, is so much higher."""
    host, port = _split(address, 0)
    return listening_address(_join(host, port and port + distance), 0)


def address_facing(address: str) -> str:
    """A listening address on the interface that leads to another. Raises OSError if none does."""
    if _is_ipc(address):
        return _join("127.0.0.1", 0)
    host, port = _split(address, DEFAULT_PORT)
    family, number = _resolve(host)
    with socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.connect((number, port))  # this only consults the routing table
        return _join(probe.getsockname()[0], 0)


def load_keys(source: KeySource) -> Keys:
    if isinstance(source, Keys):
        return source
    if not isinstance(source, str | os.PathLike):
        raise InvalidArgumentError(
            f"keys must be the directory that `replica keys` made, got a {type(source).__name__}"
        )
    return Keys.load(os.path.expanduser(source))


def _is_ipc(text: object) -> bool:
    return isinstance(text, str) and text.startswith(_IPC)


def _split(text: str, default_port: int) -> tuple[str, int]:
    if isinstance(text, str) and (found := _TCP.fullmatch(text.strip())):
        port = int((found["port"] or str(default_port)).replace("*", "0"))
        if port < 1 << 16:
            return found["host"].strip("[]"), port
    raise InvalidArgumentError(
        f"expected an address like tcp://HOST:PORT, got {reprlib.repr(text)}"
    )


def _join(host: str, port: int) -> str:
    return f"tcp://{f'[{host}]' if ':' in host else host}:{port or '*'}"


def _resolve(host: str) -> tuple[socket.AddressFamily, str]:
    """Resolves a host. A name means its IPv4 address, as it does when connecting."""
    family = socket.AF_INET6 if ":" in host else socket.AF_INET
    try:
        return family, str(socket.getaddrinfo(host, None, family)[0][4][0])
    except UnicodeError:
        raise InvalidArgumentError(f"{host!r} is not a host name") from None
