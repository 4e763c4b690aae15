"""The wire format round-trips, and its decoder survives anything."""

import contextlib

import ml_dtypes
import msgpack
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from compiler.errors import ResourceExhaustedError
from transport.messages import wire
from transport.messages.wire import MalformedMessageError, Packet, decode, encode

SEEDED = settings(derandomize=True, max_examples=200, deadline=None, database=None)


def test_headers_and_frames_of_every_kind_round_trip(monkeypatch):
    monkeypatch.setattr(wire, "MAX_PART_BYTES", 64)
    arrays = [np.arange(48).reshape(6, 8).T, np.ones(3, ml_dtypes.bfloat16), np.zeros((0, 2))]
    frames = [b"", b"x" * 64, bytearray(65), np.float32(2), *arrays]
    parts = encode(Packet({"text": "é", "by number": {1: b"\0"}}, frames))
    assert max(map(len, parts)) == 64
    message = decode(parts)
    assert message.header == {"text": "é", "by number": {1: b"\0"}}
    expected = [f.tobytes() if hasattr(f, "dtype") else bytes(f) for f in frames]
    assert list(map(bytes, message.frames)) == expected
    with pytest.raises(ResourceExhaustedError, match="header"):
        encode(Packet({"large": "x" * 64}))


@pytest.mark.parametrize(
    "parts",
    [
        [],
        [b"replica"],
        [wire.PREAMBLE + b"\xdd\xff\xff\xff\xff"],  # an array of four billion
        [wire.PREAMBLE + b"\x91" * 100_000],
        [wire.PREAMBLE + b"\x92\x81\x90\x00\x90"],  # a list as a key
        [wire.PREAMBLE + msgpack.packb([{}, [1 << 62]])],
        [wire.PREAMBLE + msgpack.packb([{}, [-1]])],
        [wire.PREAMBLE + msgpack.packb([{}, [2]]), b"x"],
        [wire.PREAMBLE + msgpack.packb([{}, []]), b"x"],
        [wire.PREAMBLE + msgpack.packb([[], []])],
    ],
    ids=range(10),
)
def test_malformed_messages_are_refused(parts):
    with pytest.raises(MalformedMessageError):
        decode(parts)


@SEEDED
@given(st.data())
def test_a_damaged_message_is_refused_or_well_formed(data):
    first, *frames = encode(Packet({"a": [1, 2.5, "three", {"b": b"4"}]}, [b"abc", b"", b"d"]))
    start = data.draw(st.integers(0, len(first)))
    end = data.draw(st.integers(start, len(first)))
    damaged = first[:start] + data.draw(st.binary(max_size=12)) + first[end:]
    with contextlib.suppress(MalformedMessageError):
        message = decode([damaged, *frames])
        assert isinstance(message.header, dict)
        assert b"".join(message.frames) == b"abcd"
