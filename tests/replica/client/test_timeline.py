"""Real and simulated runs write the same kind of Chrome trace."""

import itertools
import json
from collections import Counter

import numpy as np
import pytest

import replica
from replica.client import timeline

TRACED = replica.CompileOptions(trace=True)


def step(w, x, mask):
    return w + replica.psum(np.tanh(x).sum(axis=0)), None


def written(client, path):
    data = replica.Dataset(np.ones((20, 3), np.float32), batch_size=4)
    client.run_steps(step, np.zeros(3, np.float32), data, options=TRACED)
    client.write_timeline(path)
    return json.loads(path.read_text())


@pytest.fixture(params=["real", "simulated"])
def client(request):
    simulated = replica.simulated_cluster
    is_real = request.param == "real"
    with replica.local_cluster(2) if is_real else simulated(replica.Topology(hosts=2)) as client:
        yield client


def test_each_replica_has_a_track_of_kernels_collectives_and_feeds(client, tmp_path, monkeypatch):
    trace = written(client, tmp_path / "run.json")
    names = {
        e["tid"]: e["args"]["name"] for e in trace["traceEvents"] if e["name"] == "thread_name"
    }
    assert sorted(names.values()) == ["replica 0", "replica 1"]
    tracks = [[e for e in trace["traceEvents"] if e["ph"] == "X" and e["tid"] == t] for t in names]
    for track in tracks:
        kinds = Counter(event["cat"] for event in track)
        assert kinds["collective"] == 5 and kinds["feed"] > 10 and kinds["kernel"] >= 5
        for event, following in itertools.pairwise(track):
            assert 0 <= event["ts"] <= event["ts"] + event["dur"] <= following["ts"] + 0.002
    for one, other in zip(*([e for e in track if e["cat"] == "collective"] for track in tracks)):
        assert one["ts"] < other["ts"] + other["dur"] and other["ts"] < one["ts"] + one["dur"]
        assert "test_timeline.py:" in one["args"]["source"]
    with pytest.raises(replica.FailedPreconditionError, match="trace=True"):
        client.write_timeline(tmp_path / "again.json")

    monkeypatch.setattr(timeline, "MAX_EVENTS", 10)
    trace = written(client, tmp_path / "short.json")
    assert sum(event["ph"] == "X" for event in trace["traceEvents"]) == 10
    assert trace["droppedEvents"] > 20
