"""Addresses and keys, as users write them."""

import socket

import pytest
from by_hand import free_address

import replica
from replica.cli import main
from replica.launchers.remote.addresses import (
    address_facing,
    dialing_address,
    listening_address,
    load_keys,
)
from transport.messages.keys import Keys


@pytest.mark.parametrize(
    ("text", "full"),
    [
        ("node-1.lab", "tcp://node-1.lab:7420"),
        (" node:99\n", "tcp://node:99"),
        ("tcp://[::1]:65535", "tcp://[::1]:65535"),
        ("ipc:///run/a b", "ipc:///run/a b"),
    ],
)
def test_short_forms_are_completed(text, full):
    assert dialing_address(text) == full


@pytest.mark.parametrize("text", ["", "http://a:1", "a:65536", "a:b", "a:*", "*:1", "::1", 7420])
def test_anything_else_is_refused(text):
    with pytest.raises(replica.InvalidArgumentError, match="got"):
        dialing_address(text)


def test_a_listener_takes_names_and_free_ports():
    assert listening_address("localhost") == "tcp://127.0.0.1:7420"
    assert listening_address("tcp://*:0") == "tcp://*:*"
    assert address_facing("tcp://localhost:7420") == "tcp://127.0.0.1:*"


def test_a_name_that_stands_for_loopback_is_pointed_out(monkeypatch, caplog):
    monkeypatch.setattr(socket, "getaddrinfo", lambda *_: [(0, 0, 0, "", ("127.0.1.1", 0))])
    listening_address("127.0.1.1"), listening_address("localhost")
    assert not caplog.text
    assert listening_address("node0") == "tcp://127.0.1.1:7420"
    assert "node0 stands for 127.0.1.1 here" in caplog.text


def test_keys_come_from_a_folder(tmp_path, monkeypatch):
    monkeypatch.setenv("HOME", str(tmp_path))
    assert main(["keys", "~/keys"]) == 0
    keys = Keys.load(tmp_path / "keys")
    assert load_keys("~/keys") == keys
    with pytest.raises(replica.InvalidArgumentError, match=r"got a bytes$"):
        load_keys(keys.to_bytes())


def test_connect_says_what_it_lacks(monkeypatch):
    monkeypatch.delenv("REPLICA_ADDRESS", raising=False)
    monkeypatch.delenv("REPLICA_KEYS", raising=False)
    with pytest.raises(replica.FailedPreconditionError, match="replica launch"):
        replica.connect()
    with pytest.raises(replica.InvalidArgumentError, match="needs the cluster's keys"):
        replica.connect(free_address())
