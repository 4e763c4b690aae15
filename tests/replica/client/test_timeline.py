"""Real and simulated runs write the same kind of Chrome trace."""

import itertools
import json
import os
import signal
from collections import Counter

import numpy as np
import pytest

import replica
from replica.client.inspection import timeline
from replica.frontend.tracer.tracing import trace as trace_function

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

    monkeypatch.setattr(timeline, "MAX_EVENTS", 16)
    trace = written(client, tmp_path / "short.json")
    assert [e["name"] for e in track_of(trace, 0) if e["cat"] == "feed"][-2:] == [
        "outfeed",
        "infeed",
    ]
    assert sum(event["ph"] == "X" for event in trace["traceEvents"]) == 14  # and two ends
    assert trace["droppedEvents"] > 20


def track_of(trace, replica):
    events = trace["traceEvents"]
    [tid] = (e["tid"] for e in events if e.get("args") == {"name": f"replica {replica}"})
    return [e for e in events if e["ph"] != "M" and e["tid"] == tid]


def read(client, path):
    client.write_timeline(path)
    return json.loads(path.read_text())


def sum_of_feeds(client):
    b = replica.Builder("sum_of_feeds")
    total = b.all_reduce(b.infeed(replica.Shape(np.float32, ())))
    return client.compile(b.build(total), options=TRACED)


def test_a_run_that_timed_out_shows_what_each_replica_waited_for(client, tmp_path):
    program = sum_of_feeds(client)
    client.transfer_to_infeed(np.float32(1), replica=0)
    with pytest.raises(replica.DeadlineExceededError):
        client.execute(program, timeout=0.5)
    with pytest.raises(replica.InvalidArgumentError, match="cannot write a timeline to"):
        client.write_timeline(tmp_path / "no" / "such.json")
    trace = read(client, tmp_path / "run.json")
    for number, awaited in enumerate(["all-reduce", "infeed"]):
        *_, wait, end = track_of(trace, number)
        assert (wait["name"], end["name"]) == (awaited, "stopped")
        assert 0.1e6 < wait["dur"] < 30e6


def test_a_crash_and_the_recovery_are_on_one_timeline(tmp_path):
    faults = [replica.Crash(1, at="10ms")]
    topology = replica.Topology(hosts=2, latency="1ms")
    with replica.simulated_cluster(topology, faults=faults) as client:
        program = sum_of_feeds(client)
        with pytest.raises(replica.ReplicaLostError):
            client.execute(program)
        for number in range(2):
            client.transfer_to_infeed(np.float32(1), replica=number)
        client.execute(program)
        events = track_of(read(client, tmp_path / "run.json"), 1)
    assert [e["name"] for e in events if e["cat"] != "kernel"] == [
        *("infeed", "stopped", "infeed", "all-reduce")
    ]
    assert events[1]["ts"] == pytest.approx(10e3, abs=3e3) and events[2]["ts"] > 0.5e6


def test_a_killed_worker_and_a_run_under_way_leave_their_last_steps(tmp_path):
    with replica.local_cluster(2) as client:
        b = replica.Builder("echo")
        b.outfeed(b.constant(np.float32(1)))
        program = b.build(b.infeed(replica.Shape(np.float32, ())))
        run = client.execute_async(client.compile(program, options=TRACED))
        for number in range(2):
            client.transfer_from_outfeed(replica=number)
        assert track_of(read(client, tmp_path / "live.json"), 1)[-1]["name"] == "unfinished"
        os.kill(client.devices[1].pid, signal.SIGKILL)
        assert isinstance(run.exception(), replica.ReplicaLostError)
        trace = read(client, tmp_path / "run.json")
    assert [track_of(trace, number)[-1]["name"] for number in range(2)] == ["stopped", "unfinished"]


def test_a_loop_of_short_trips_is_one_slice_unless_it_is_profiled(tmp_path):
    def halved(x):
        return replica.while_loop(lambda x: x > 1, lambda x: x / 2, x)

    computation = trace_function(halved, np.float32(0), replicas=1).computation
    counts = []
    with replica.local_cluster(1) as client:
        x = client.transfer_to_server(np.float32(2**20))
        for options in TRACED, replica.CompileOptions(trace=True, profile=True):
            program = client.compile(computation, options=options)
            assert [client.transfer(client.execute(program, [x])) for _ in range(3)] == [(1,)] * 3
            names = [e["name"] for e in track_of(read(client, tmp_path / "run.json"), 0)]
            counts.append(sum("compare" in name for name in names))
    assert counts[0] <= 2 * 3 and counts[1] >= 20 * 3


def test_short_work_on_both_sides_of_a_trips_end_shares_a_slice(tmp_path):
    def trip(state):
        count, x = state
        return count + 1, np.exp(replica.psum(np.tanh(x)))

    def five_trips(x):
        return replica.while_loop(lambda state: state[0] < 5, trip, (0, x))[1]

    x = np.ones(9, np.float32)
    computation = trace_function(five_trips, x, replicas=2).computation
    with replica.local_cluster(2) as client:
        client.execute(client.compile(computation, options=TRACED), [x])
        names = [e["name"] for e in track_of(read(client, tmp_path / "run.json"), 0)]
    reductions = [n for n, name in enumerate(names) if name == "all-reduce"]
    assert len(reductions) == 5 and "tanh" in names[reductions[0] - 1]
    for one, following in itertools.pairwise(reductions):
        [between] = names[one + 1 : following]
        assert {"exponential", "tanh"} <= set(between.split("+"))
