"""Addresses and keys, as users write them."""

import pytest
from by_hand import free_address

import replica
from replica.remote.addresses import address_facing, dialing_address, listening_address, load_keys
from transport.keys import Keys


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


def test_keys_come_from_a_folder_or_the_environment(tmp_path, monkeypatch):
    (keys := Keys.generate()).save(tmp_path)
    monkeypatch.setenv("REPLICA_KEYS", str(tmp_path))
    assert load_keys(tmp_path) == load_keys(None) == keys
    with pytest.raises(replica.InvalidArgumentError, match=r"got a bytes$"):
        load_keys(keys.to_bytes())


def test_connect_says_what_it_lacks(monkeypatch):
    monkeypatch.delenv("REPLICA_ADDRESS", raising=False)
    monkeypatch.delenv("REPLICA_KEYS", raising=False)
    with pytest.raises(replica.FailedPreconditionError, match="replica launch"):
        replica.connect()
    with pytest.raises(replica.InvalidArgumentError, match="needs the cluster's keys"):
        replica.connect(free_address())
