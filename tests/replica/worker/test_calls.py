"""A worker takes only the result of the callback that it waits for."""

import numpy as np
from clusters import SCALAR

from compiler.runtime.abi import Entry
from compiler.runtime.program import Site
from replica.protocol.messages import CallbackResult, Load
from replica.worker.calls import HostCalls

SITE = Site(Entry.HOST_CALL, "callback", results=(SCALAR,), callback=0)


def test_a_late_result_for_a_stopped_run_or_a_lost_worker_is_ignored():
    sent, result = [], np.zeros((), np.float32)
    lost, successor = HostCalls(0, sent.append), HostCalls(0, sent.append)
    for calls in lost, successor, successor:
        calls.start(Load(1, 0, b""), 0, SITE, ([], [result]), lambda write: write())
    seen = []
    for callback, value in zip(sent, (1, 2, 3), strict=True):
        successor.accept(CallbackResult(0, callback.number, (np.float32(value).tobytes(),)))
        seen.append(result.item())
    assert seen == [0, 0, 3]
    assert sent[0].number != sent[1].number
