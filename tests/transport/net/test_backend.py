"""The TCP backend with very many peers, dead peers and few descriptors."""

import contextlib
import socket
import subprocess
import sys

import pytest
from clusters import eventually
from scripted_devices import Rig

from transport import forks
from transport.messages.keys import Keys
from transport.messages.sockets import Dialer, Listener
from transport.messages.wire import Packet
from transport.net.backend import TcpBackend
from transport.net.network import PeerNetwork

KEYS = Keys.generate()
MANY_PEERS = """
import resource
from transport.messages.keys import Keys
from transport.messages.wire import Packet
from transport.net.backend import TcpBackend
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 4096))
backend = TcpBackend("tcp://127.0.0.1:*", Keys.generate())
port = backend.address.rsplit(":")[-1]
for n in range(1100):  # each is dialed from a loopback address of its own
    backend.send(f"tcp://127.1.{n // 250}.{n % 250 + 1}:0;127.0.0.1:{port}", Packet({"n": n}))
assert {backend.receive(60).header["n"] for _ in range(1100)} == set(range(1100))
"""
FEW_DESCRIPTORS = """
import resource
from transport.device.executor import DeviceExecutor
from transport.messages.keys import Keys
from transport.net.backend import TcpBackend
from transport.net.network import PeerNetwork
from transport.shm.device_memory import DeviceMemory
resource.setrlimit(resource.RLIMIT_NOFILE, (64, 400))
network = PeerNetwork(TcpBackend("tcp://127.0.0.1:*", Keys.generate()))
device = DeviceExecutor(memory := DeviceMemory.create(), network=network)
for hosts in (64, 2048):
    others = [1 + r % (hosts - 1) for r in range(2047)]
    device.connect([memory, *[network.address] * 2047], [0, *others])
    print(hosts)
"""


@pytest.mark.slow
def test_a_backend_has_more_peers_than_zeromq_or_the_soft_limit_allow_by_default():
    subprocess.run([sys.executable, "-c", MANY_PEERS], check=True, timeout=150)


def test_a_device_refuses_more_hosts_than_it_has_descriptors_for():
    done = subprocess.run([sys.executable, "-c", FEW_DESCRIPTORS], capture_output=True, text=True)
    assert done.stdout == "64\n"
    assert "on 2,048 hosts need 6,182 open files here, but the hard limit is 400" in done.stderr
    assert "ulimit -n 6182" in done.stderr


class EagerDialer(Dialer):
    def _before_connecting(self, keys):
        self.socket.reconnect_ivl = 1
        super()._before_connecting(keys)


def test_thousands_of_failed_dials_do_not_deafen_the_sockets_beside_them():
    with contextlib.ExitStack() as stack:
        port = stack.enter_context(socket.create_server(("127.0.0.1", 0)))
        backend = stack.enter_context(contextlib.closing(TcpBackend("tcp://127.0.0.1:*", KEYS)))
        address = f"tcp://127.0.0.1:{port.getsockname()[1]}"
        unread = EagerDialer(address, KEYS, beside=backend._listener)
        stack.callback(unread.close)
        backend.send(address, Packet({}))
        port.settimeout(60)
        for _ in range(1100):
            port.accept()[0].close()
        backend.send(backend.address, Packet({"n": 1}))
        assert backend.receive(60).header == {"n": 1}


def test_both_ends_of_an_idle_link_are_probed():
    with contextlib.closing(Listener("tcp://127.0.0.1:*", KEYS)) as listener:
        with contextlib.closing(Dialer(listener.address, KEYS)) as dialer:
            dialer.send(Packet({}))
            assert listener.receive(60) and eventually(lambda: dialer.receive(0) or dialer._name)
            ends = [*forks.sockets_named(listener._name), dialer._fd]
            probed = []
            for end in ends:
                with socket.fromfd(end, socket.AF_INET, socket.SOCK_STREAM) as link:
                    probed.append(link.getsockopt(socket.SOL_SOCKET, socket.SO_KEEPALIVE))
    assert sum(probed) == 2


def test_a_replaced_peer_is_no_longer_dialed():
    backend = TcpBackend("tcp://127.0.0.1:*", KEYS)
    with Rig(1, networks=[PeerNetwork(backend)]) as rig:
        rig.devices[0].connect([rig.memories[0], backend.address], "ab")
        backend.send(backend.address, Packet({}))
        rig.devices[0].connect([rig.memories[0]] * 2, "aa")
        assert not backend._dialers
