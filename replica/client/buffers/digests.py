"""Compares the replicas' copies of some arrays by hash, without bringing them to the client."""

from __future__ import annotations

import hashlib
from collections.abc import Iterator, Sequence
from concurrent.futures import Future

from replica.client.buffers.global_data import GlobalData, block_of, check_live, layout_of
from replica.client.devices.allocator import pack_offsets
from replica.client.session import Results
from replica.protocol.messages import DeviceRequest, Hash

_PIECE_BYTES = 128 << 20  # a worker answers nothing else while it hashes one


class Digests:
    """A hash of some arrays on each replica. The workers begin at once, all at the same time."""

    def __init__(self, arrays: Sequence[GlobalData]) -> None:
        self._first, self._blocks = arrays[0], list(map(block_of, arrays))
        self._device = layout_of(self._first).epoch.device
        sizes = (data.shape.nbytes for data in arrays)
        self._pieces = _pieces([(block.offset, n) for block, n in zip(self._blocks, sizes)])
        self._answers = self._ask_for_next_piece()

    def result(self) -> list[bytes]:
        """Waits for each replica's."""
        hashes = [hashlib.sha256() for _ in self._device.ordinals]
        while answers := self._answers:
            for each, answer in zip(hashes, answers):
                each.update(self._device.session.result(answer)[0].digest)
            self._answers = self._ask_for_next_piece()
        check_live(self._first)  # or a lost worker's replacement may have answered
        return [each.digest() for each in hashes]

    def _ask_for_next_piece(self) -> list[Future[Results]]:
        check_live(self._first)
        if (piece := next(self._pieces, None)) is None:
            return []
        return [self._device.session.ask(DeviceRequest, d, piece) for d in self._device.ordinals]


def _pieces(ranges: Sequence[tuple[int, int]]) -> Iterator[Hash]:
    piece: list[int] = []
    room = _PIECE_BYTES
    for offset, size in ranges:
        while size:
            piece += offset, (taken := min(size, room))
            offset, size, room = offset + taken, size - taken, room - taken
            if not room:
                yield Hash(pack_offsets(piece))
                piece, room = [], _PIECE_BYTES
    if piece:
        yield Hash(pack_offsets(piece))
