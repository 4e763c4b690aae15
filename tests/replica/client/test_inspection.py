import dataclasses
import json
import re
import zipfile
from pathlib import Path

import numpy as np
import pytest
from clusters import SCALAR, VECTOR, assert_same, built, repeated

import replica
from replica import CompileOptions, InvalidArgumentError, Shape
from replica.cli import main
from replica.client.inspection.snapshot import VERSION

ONES = np.ones(4, np.float32)


def test_a_constant_is_computed_in_the_layout_asked_for(client):
    matrix = np.arange(6, dtype=np.int32).reshape(2, 3)
    value = client.compute_constant(built(lambda b: b.constant(matrix) * 2), layout=(0, 1))
    assert value.flags.f_contiguous
    assert_same(value, matrix * 2)
    with pytest.raises(InvalidArgumentError, match="is not constant: it depends on replica-id"):
        client.compute_constant(built(lambda b: b.replica_id()))


def test_work_is_counted_and_timed(client):
    shapes = Shape(np.float32, (10, 5)), Shape(np.float32, (5, 30))
    computation = built(lambda b, x, y: b.tanh(b.dot(x, y)), *shapes)
    assert str(client.get_computation_shape(computation)) == "(f32[10,5], f32[5,30]) -> f32[10,30]"
    assert client.get_computation_stats(computation) == replica.ComputationStats(3000, 300)
    result = client.execute(computation, [np.ones(shape.dims, np.float32) for shape in shapes])
    assert re.fullmatch(
        r"\[Execution Statistics\] flop count: 3000, transcendental count: 300, compute execution "
        r"time: [1-9]\d* nsec, compute cycles: [1-9]\d*, performance: [\d.e-]+gflop/s",
        client.execution_stats_as_string(computation, result.profile),
    )
    untimed = client.transfer_to_server(ONES).profile
    assert client.execution_stats_as_string(computation, untimed).endswith("] not available.")
    loop = repeated(lambda b, trip: None, 100)
    line = client.execution_stats_as_string(loop, client.execute(loop).profile)
    assert line.endswith("performance: unknown, as a loop's body is counted once")


def test_a_profile_ties_cycles_and_calls_to_source_lines(client):
    computation = repeated(lambda b, trip: b.outfeed(trip), times=7)
    executable = client.compile(computation, options=CompileOptions(profile=True))
    for _ in range(2):  # the counts start afresh
        profile = client.execute(executable).profile
        [step] = [s for s in profile.steps if any("outfeed" in name for name in s.instructions)]
        assert step.calls == 7 and step.cycles > 0
    assert step.sources[0].startswith("test_inspection.py:")
    assert step.sources[0] in str(profile)


@pytest.fixture
def recorded(client):
    down = client.create_host_to_device_channel_handle()

    def body(b, x):
        total = b.all_reduce(x + b.infeed(VECTOR) * b.recv(VECTOR, down))
        b.outfeed(total)
        return b.tuple(total, b.rng(0, 1, SCALAR))

    for r in range(2):
        client.transfer_many_to_infeed(np.stack([ONES + r, ONES * 99]), r)
        client.send_to_device(ONES * 2, down, r)
    executable = client.compile(built(body, VECTOR), options=CompileOptions(snapshot=True))
    result = client.execute(executable, [client.transfer_to_replicas([ONES, ONES * 10])])
    client.reset_device()
    return result


def test_a_snapshot_holds_every_replica_and_replays_to_the_same_bits(client, recorded, tmp_path):
    recorded.snapshot.save(tmp_path / "run.snapshot")
    snapshot = client.load_snapshot(tmp_path / "run.snapshot")
    assert snapshot.replicas == 2
    assert_same(snapshot.result[0], 17 * ONES)
    assert_same(snapshot.records[1].arguments, (10 * ONES,))
    assert_same(snapshot.records[1].infeed, (2 * ONES,))
    replayed = client.replay(snapshot)
    assert_same(client.transfer_from_replicas(replayed), client.transfer_from_replicas(recorded))


@pytest.mark.parametrize("cluster", ["shared memory"], indirect=True)
def test_the_replay_command_compares_with_the_recording(recorded, tmp_path, capsys):
    path = tmp_path / "run.snapshot"
    first, second = recorded.snapshot.records
    wrong = dataclasses.replace(second, result=(np.float32([17, 17, 5, 17]), second.result[1]))
    dataclasses.replace(recorded.snapshot, records=(first, wrong)).save(path)
    assert main(["replay", str(path)]) == 1
    assert capsys.readouterr().out.splitlines()[1:] == [
        "replica 0: matches the recording",
        "replica 1: result array 0 differs: element 2 is 17.0, but 5.0 was recorded",
    ]
    assert main(["replay", str(tmp_path / "none")]) == 1
    assert capsys.readouterr().err == f"replica: error: there is no snapshot at {tmp_path}/none\n"


def test_a_replay_on_another_target_gives_the_recorded_bits_or_an_error(client, recorded):
    foreign = dataclasses.replace(recorded.snapshot, target="a later CPU")
    assert_same(client.transfer(client.replay(foreign))[0], 17 * ONES)
    first, second = foreign.records
    rounded = dataclasses.replace(second, result=(17.00001 * ONES, second.result[1]))
    foreign = dataclasses.replace(foreign, records=(first, rounded))
    with pytest.raises(replica.FailedPreconditionError, match=r"a later CPU.* replica 1's result"):
        client.replay(foreign)
    accepted = dataclasses.replace(foreign, target=client.target)
    assert_same(client.transfer(client.replay(accepted))[0], 17 * ONES)


def test_a_snapshot_loads_whatever_the_length_of_its_text(recorded, tmp_path, monkeypatch):
    monkeypatch.setattr("compiler.text.decoding.MAX_TEXT_LENGTH", 10)
    recorded.snapshot.save(tmp_path / "run")
    loaded = replica.load_snapshot(tmp_path / "run").computation
    assert loaded.program_shape == recorded.snapshot.computation.program_shape


def test_a_replay_leaves_the_queues_alone(client, recorded):
    client.transfer_to_infeed(7 * ONES)
    client.execute(built(lambda b: b.outfeed(b.constant(8 * ONES))))
    assert_same(client.transfer(client.replay(recorded.snapshot))[0], 17 * ONES)
    assert_same(client.transfer_from_outfeed(timeout=0), 8 * ONES)
    with pytest.raises(replica.DeadlineExceededError):
        client.transfer_from_outfeed(timeout=0)
    client.transfer_to_infeed(0 * ONES, 1)
    assert_same(client.execute_and_transfer(built(lambda b: b.infeed(VECTOR))), 7 * ONES)


def test_one_stage_of_a_pipeline_replays_alone_and_without_its_callback(client, tmp_path):
    there, back = client.create_channel_handle(), client.create_channel_handle()

    def driver(b):
        b.send(b.broadcast(b.convert(b.replica_id() + 1, np.float32), [4]), there)
        return b.recv(VECTOR, back)

    def stage(b):
        x = b.recv(VECTOR, there)
        called = b.custom_call("xla_ffi_python_cpu_callback", [x], Shape.tuple_of(VECTOR))
        b.send(y := x + b.get_tuple_element(called, 0), back)
        return y

    options = CompileOptions(snapshot=True)
    recording = client.compile(built(stage), options=options, callbacks=[lambda x: [10 * x]])
    programs, handles = (built(driver), recording), client.get_device_handles(2)
    instances = list(map(replica.ComputationInstance, programs, [()] * 2, handles))
    client.execute_parallel(instances)[1].snapshot.save(tmp_path / "stage")
    for handle in handles:
        replayed = client.replay(replica.load_snapshot(tmp_path / "stage"), device=handle)
        assert_same(client.transfer_from_replicas(replayed), np.stack([11 * ONES, 22 * ONES]))


@pytest.mark.parametrize("cluster", ["shared memory"], indirect=True)
def test_a_replay_that_wants_more_than_was_recorded_says_so(client, recorded):
    first, second = recorded.snapshot.records
    records = (first, dataclasses.replace(second, infeed=()))
    with pytest.raises(replica.FailedPreconditionError, match=r"replica 1: infeed.* wants more"):
        client.replay(dataclasses.replace(recorded.snapshot, records=records))


@pytest.mark.parametrize("version", range(1, VERSION + 1))
def test_a_snapshot_of_every_format_version_still_replays(client, version):
    """Each was saved by the first release to write its version, and must never be remade."""
    snapshot = replica.load_snapshot(Path(__file__).with_name(f"snapshot_v{version}.zip"))
    # x + infeed * received + callback(x), with x = r + 1, infeed = 2, received = 3, callback = 10 x
    want = np.stack([17 * ONES, 28 * ONES])
    assert_same(np.stack([record.result for record in snapshot.records]), want)
    assert_same(client.transfer_from_replicas(client.replay(snapshot)), want)


def test_a_damaged_or_newer_snapshot_is_refused(recorded, tmp_path):
    path = tmp_path / "run.snapshot"
    recorded.snapshot.save(path)
    whole, flipped = path.read_bytes(), (17 * ONES).tobytes()
    with zipfile.ZipFile(path) as archive:
        manifest = json.loads(archive.read("manifest.json"))
    truncations = [whole[:size] for size in range(0, len(whole), 211)]
    for damaged in (*truncations, whole.replace(flipped, flipped[::-1])):
        path.write_bytes(damaged)
        with pytest.raises(InvalidArgumentError, match="is truncated or damaged"):
            replica.load_snapshot(path)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("manifest.json", json.dumps(manifest | {"version": 2}))
    with pytest.raises(replica.UnimplementedError, match=r"format version 2, but .* version 1"):
        replica.load_snapshot(path)
