"""ZeroMQ sockets that carry packets: private to their owner on ipc, and with CURVE on TCP.

A socket belongs to one thread at a time. Sending never blocks, so whoever sends in bulk must bound
what is in flight with flow control of its own.
"""

from __future__ import annotations

import contextlib
import logging
import math
import os
import secrets
import socket
import struct
import time
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import zmq

from compiler.errors import FailedPreconditionError, InvalidArgumentError, ResourceExhaustedError
from transport import forks
from transport.messages import wire
from transport.messages.descriptors import raise_descriptor_limit
from transport.messages.keys import Keys
from transport.messages.private_addresses import PrivateAddress
from transport.messages.wire import Packet

if TYPE_CHECKING:
    from zmq.auth.thread import ThreadAuthenticator

logger = logging.getLogger("replica.transport")

_IPC, _TCP = "ipc://", "tcp://"
_DOMAIN = "replica"
_MAX_SOCKETS = 65535
_LINGER_MS = 200  # lets a last message out, without holding up an exit
_HANDSHAKE_MS = 5000
_CONNECT_MS = 3500  # or the kernel's retries would grow ever further apart while a link is cut
_LONGEST_SECONDS = 1e6  # whose milliseconds fit a socket option
_KEEP_ALIVE = 30, 10, 6  # seconds idle, seconds between probes, and probes
# A listener that cannot decrypt a handshake just hangs up. So does one that is restarting, and a
# port forwarder with nothing behind it, but those do not greet as a ZeroMQ socket does.
_HANG_UPS_BETWEEN_GREETINGS = 3
_GREETING_SECONDS = 1.0
_ZMTP_SIGNATURE = b"\xff"
# pyzmq's multipart calls spend more time on its flag enums than on a small message.
_EVENTS, _POLLIN = int(zmq.EVENTS), int(zmq.POLLIN)
_NOBLOCK, _SNDMORE = int(zmq.NOBLOCK), int(zmq.SNDMORE)


class _Endpoint:
    """A socket, with a ZeroMQ context of its own or that of the socket `beside`.

    A TCP connection is dropped once its data has gone unacknowledged for `ack_timeout_seconds`.
    Without that it is probed when idle, so that no firewall forgets it and no dead one stays open.
    """

    def __init__(
        self,
        kind: int,
        address: str,
        keys: Keys | None,
        ack_timeout_seconds: float | None,
        beside: _Endpoint | None = None,
    ) -> None:
        if not address.startswith((_IPC, _TCP)):
            raise InvalidArgumentError(f"expected an address like tcp://HOST:PORT, got {address!r}")
        if address.startswith(_TCP) and keys is None:
            raise InvalidArgumentError(
                f"{address} needs the cluster's keys, as every TCP connection is authenticated "
                "and encrypted; `replica keys DIR` makes them"
            )
        self.address = address
        self._owns_context = beside is None
        self._context: zmq.Context[Any] = beside._context if beside else zmq.Context()
        if (
            self._owns_context and kind == zmq.ROUTER
        ):  # others may join it, and the default is 1,023
            self._context.set(zmq.MAX_SOCKETS, _MAX_SOCKETS)
        try:
            self.socket: zmq.Socket[bytes] = self._context.socket(kind)
        except zmq.ZMQError as error:
            raise ResourceExhaustedError(
                f"cannot open a socket for {address}: {error}; raise `ulimit -n`"
            ) from None
        self.socket.sndhwm = self.socket.rcvhwm = 0
        self.socket.maxmsgsize = wire.MAX_PART_BYTES + 1024  # CURVE adds a few bytes
        self.socket.linger = _LINGER_MS
        self.socket.handshake_ivl = _HANDSHAKE_MS
        self.socket.ipv6 = "[" in address
        self.socket.connect_timeout = _CONNECT_MS
        if ack_timeout_seconds is not None:
            self.socket.tcp_maxrt = math.ceil(min(ack_timeout_seconds, _LONGEST_SECONDS) * 1000)
        else:
            self.socket.tcp_keepalive, self.socket.tcp_keepalive_idle = 1, _KEEP_ALIVE[0]
            self.socket.tcp_keepalive_intvl, self.socket.tcp_keepalive_cnt = _KEEP_ALIVE[1:]
        self._poller = zmq.Poller()
        self._poller.register(self.socket, _POLLIN)

    @contextlib.contextmanager
    def _closing_on_error(self, verb: str) -> Iterator[None]:
        try:
            yield
        except zmq.ZMQError as error:
            self.close()
            reason = zmq.strerror(error.errno or 0)
            raise FailedPreconditionError(f"cannot {verb} {self.address}: {reason}") from None

    def _open_monitor(self, events: int) -> zmq.Socket[bytes]:
        self.socket.monitor(address := f"inproc://monitor-{secrets.token_hex(8)}", events)
        monitor: zmq.Socket[bytes] = self._context.socket(zmq.PAIR)
        monitor.rcvhwm = 0  # a full one would block the I/O thread, and with it every socket
        monitor.connect(address)
        return monitor

    def _incoming(self, timeout: float | None) -> Iterator[list[memoryview] | None]:
        """Yields each packet's parts until the time is up, and None whenever no more are there."""
        deadline = math.inf if timeout is None else time.monotonic() + timeout
        while True:
            while self.socket.get(_EVENTS) & _POLLIN:  # type: ignore[operator]
                parts = [self.socket.recv(copy=False)]
                while parts[-1].more:
                    parts.append(self.socket.recv(copy=False))
                yield [part.buffer for part in parts]
            yield None
            if (left := deadline - time.monotonic()) <= 0:
                return
            self._poller.poll(math.ceil(min(left, 3600) * 1000))

    def _send_parts(self, parts: list[bytes | memoryview]) -> None:
        for part in parts[:-1]:
            self.socket.send(part, _NOBLOCK | _SNDMORE, copy=False)
        self.socket.send(parts[-1], _NOBLOCK, copy=False)

    def close(self) -> None:
        self.socket.close()
        if self._owns_context:
            self._context.destroy()


class Listener(_Endpoint):
    """A server socket (ROUTER). A port of `*` or 0 picks a free one, which `address` then has."""

    def __init__(
        self,
        address: str | PrivateAddress,
        keys: Keys | None = None,
        ack_timeout_seconds: float | None = None,
    ) -> None:
        super().__init__(zmq.ROUTER, str(address), keys, ack_timeout_seconds)
        self._private = address if isinstance(address, PrivateAddress) else None
        self._name: object = None  # as `getsockname` gives it
        self._authenticator: ThreadAuthenticator | None = None
        self.socket.router_mandatory = True
        if keys is not None:
            raise_descriptor_limit()  # there is no telling how many peers will come
            self._admit_only(keys)
        with self._closing_on_error("listen on"):
            self._bind()
        forks.register(self)

    def _bind(self) -> None:
        if self._private:
            self.socket.use_fd = self._private.detach()
        with self._open_monitor(zmq.EVENT_LISTENING) as monitor:
            self.socket.bind(self.address)
            self._name = forks.local_name(_next_event(monitor)[1])
            self.socket.disable_monitor()
        if not self._private:
            self.address = os.fsdecode(self.socket.last_endpoint)  # type: ignore[arg-type]

    def release_in_child(self) -> None:
        if self._name and not self.socket.closed:
            for descriptor in forks.sockets_named(self._name):
                forks.disown(descriptor)

    def _admit_only(self, keys: Keys) -> None:
        from zmq.auth.thread import ThreadAuthenticator  # brings in asyncio, which ipc can skip

        silent = logging.Logger("authenticator", logging.CRITICAL)  # it would log public keys
        self._authenticator = ThreadAuthenticator(self._context, log=silent)
        self._authenticator.configure_curve_callback(_DOMAIN, _AllowList(keys))
        self._authenticator.start()
        self.socket.curve_secretkey = keys.listener_secret
        self.socket.curve_server = True
        # With no authenticator to ask, refuse everybody rather than nobody.
        self.socket.zap_domain = _DOMAIN.encode()
        self.socket.zap_enforce_domain = True

    def send(self, peer: bytes, packet: Packet) -> bool:
        """Queues a packet for a peer. Returns whether the peer was still connected."""
        try:
            self._send_parts([peer, *wire.encode(packet)])
        except zmq.ZMQError as error:
            if error.errno != zmq.EHOSTUNREACH:
                raise
            return False
        return True

    def receive(self, timeout: float | None = None) -> tuple[bytes, Packet] | None:
        """Returns the sender and the next well-formed packet, or None once the time is up."""
        for parts in filter(None, self._incoming(timeout)):
            peer = bytes(parts[0])
            try:
                return peer, wire.decode(parts[1:])
            except wire.VersionError as error:
                logger.warning("refused a peer of %s: %s", self.address, error)
                self.send(peer, Packet({}))  # the preamble tells it why
            except wire.MalformedMessageError as error:
                logger.debug("dropped a message to %s: %s", self.address, error)
        return None

    def close(self) -> None:
        self.socket.close()
        if self._authenticator is not None:
            self._authenticator.stop()
            self._authenticator = None
        super().close()
        if self._private:
            self._private.close()


class _AllowList:
    def __init__(self, keys: Keys) -> None:
        self._allowed = keys.dialer_public

    def callback(self, domain: str, key: bytes) -> bool:
        if key != self._allowed:
            logger.warning("refused a peer whose key is not this cluster's")
        return key == self._allowed


class Sender(_Endpoint):
    """A client socket (DEALER). It connects when the listener is up, and again after a drop."""

    def __init__(
        self,
        address: str,
        keys: Keys | None = None,
        beside: Listener | None = None,
        ack_timeout_seconds: float | None = None,
    ) -> None:
        super().__init__(zmq.DEALER, address, keys, ack_timeout_seconds, beside)
        if keys is not None:
            self.socket.curve_serverkey = keys.listener_public
            self.socket.curve_publickey = keys.dialer_public
            self.socket.curve_secretkey = keys.dialer_secret
        self._before_connecting(keys)
        with self._closing_on_error("connect to"):
            self.socket.connect(address)

    def _before_connecting(self, keys: Keys | None) -> None:
        pass

    def send(self, packet: Packet) -> None:
        # A refused socket has nowhere to queue; a `Dialer` reports the refusal.
        with contextlib.suppress(zmq.Again):
            self._send_parts(wire.encode(packet))


class Dialer(Sender):
    """A `Sender` that also receives and follows its handshakes, which takes two more sockets."""

    def _before_connecting(self, keys: Keys | None) -> None:
        self._has_keys, self._hang_ups = keys is not None, 0
        self._was_greeted = self._is_refused = self._is_connected = self._has_disconnected = False
        self._fd = -1  # of the present connection
        self._name: object = None  # as `getsockname` gave it, while that connection lasts
        self._handshakes = self._open_monitor(
            zmq.EVENT_CONNECTED
            | zmq.EVENT_HANDSHAKE_SUCCEEDED
            | zmq.EVENT_DISCONNECTED
            | zmq.EVENT_HANDSHAKE_FAILED_AUTH
            | zmq.EVENT_HANDSHAKE_FAILED_PROTOCOL
            | zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL
        )
        self._poller.register(self._handshakes, zmq.POLLIN)
        forks.register(self)

    def receive(self, timeout: float | None = None) -> Packet | None:
        """Returns the next well-formed packet, or None once the time is up. Raises if refused."""
        for parts in self._incoming(timeout):
            try:
                if parts:
                    return wire.decode(parts)
                self._check_handshakes()
            except wire.VersionError as error:
                raise self._refusal(f"{error}; install one release on every host") from None
            except wire.MalformedMessageError as error:
                logger.debug("dropped a message from %s: %s", self.address, error)
        return None

    def take_disconnect(self) -> bool:
        """Whether `receive` has seen a connection end since the last call."""
        has_disconnected, self._has_disconnected = self._has_disconnected, False
        return has_disconnected

    def release_in_child(self) -> None:
        is_open = self._name is not None and not self.socket.closed
        if is_open and forks.local_name(self._fd) == self._name:
            forks.disown(self._fd)

    def _check_handshakes(self) -> None:
        self._read_events()
        if self._has_keys and self._hang_ups >= _HANG_UPS_BETWEEN_GREETINGS:
            # The keys are to blame only for hang-ups that fell between two greetings.
            greets = self.address.startswith(_IPC) or _is_zmq_socket(self.address)
            self._is_refused |= self._was_greeted and greets
            self._was_greeted = greets
            self._read_events()
            self._hang_ups = 0
        if self._is_refused:
            raise self._refusal("it does not accept these keys; use a copy of the cluster's own")

    def _read_events(self) -> None:
        while self._handshakes.poll(0):
            match _next_event(self._handshakes):
                case zmq.EVENT_CONNECTED, descriptor:
                    self._fd, self._name = descriptor, forks.local_name(descriptor)
                case zmq.EVENT_HANDSHAKE_SUCCEEDED, _:
                    self._hang_ups, self._is_connected = 0, True
                    self._was_greeted = self._is_refused = False
                case zmq.EVENT_DISCONNECTED, _:
                    self._has_disconnected |= self._is_connected
                    self._is_connected, self._name = False, None
                case zmq.EVENT_HANDSHAKE_FAILED_NO_DETAIL, _:
                    self._hang_ups += 1
                case _:
                    self._is_refused = True

    def _refusal(self, reason: str) -> FailedPreconditionError:
        return FailedPreconditionError(f"{self.address} refused the connection: {reason}")

    def close(self) -> None:
        if not self.socket.closed:
            self.socket.disable_monitor()
            self._handshakes.close()
        super().close()


def _next_event(monitor: zmq.Socket[bytes]) -> tuple[int, int]:
    """Returns an event's kind and its value, which for most is a descriptor."""
    kind, value = struct.unpack("=HI", monitor.recv_multipart()[0])
    return kind, value


def _is_zmq_socket(address: str) -> bool:
    """Whether a ZeroMQ socket answers at a TCP address."""
    host, _, port = address.removeprefix(_TCP).rpartition(":")
    try:
        with socket.create_connection((host.strip("[]"), int(port)), _GREETING_SECONDS) as probe:
            return probe.recv(1) == _ZMTP_SIGNATURE
    except OSError:
        return False
