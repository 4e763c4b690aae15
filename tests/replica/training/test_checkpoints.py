import errno
import itertools
import json
import os
import shutil
import signal
import subprocess
import sys
import zlib
from pathlib import Path

import numpy as np
import pytest
import safetensors.numpy
from clusters import assert_same, built, eventually

import replica
from compiler.hlo.types import ELEMENT_TYPES
from replica import Dataset, FailedPreconditionError, PerReplica
from replica.client.running.host_queues import HostQueue
from replica.data.sources import Position
from replica.training import files
from replica.training.checkpoints import store
from replica.training.checkpoints.stored_step import StoredStep
from replica.training.feeder import BatchFeeder
from replica.training.outputs import OutputLog

ROWS = np.arange(1, 24, dtype=np.int64)
START = {"hash": np.int64(1), "sum": np.float32(0)}
STEPS = 20


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield client


def step(state, rows, mask):
    """Its hash changes if any batch is repeated, skipped or moved."""
    total = replica.psum(np.sum(rows * mask))
    mixed = (state["hash"] * 31 + total) % 1_000_003
    return {"hash": mixed, "sum": state["sum"] + total.astype(np.float32)}, rows


def dataset(rows=ROWS, batch_size=5, epochs=4, shuffle=7):
    return Dataset(rows, batch_size, epochs=epochs, shuffle=shuffle)


def expected(data, replicas=2):
    mixed, whole, outputs = 1, 0, []
    for shards in data.shards(replicas):
        outputs.append([rows for rows, _ in shards])
        mixed, whole = (mixed * 31 + np.sum(outputs[-1])) % 1_000_003, whole + np.sum(outputs[-1])
    return np.int64(mixed), np.float32(whole), np.array(outputs)


def train(client, folder, data=None, function=step, state=START, **options):
    options = {"checkpoint_every": 3, "keep_outputs": True, **options}
    state, outputs = client.run_steps(
        function, state, data or dataset(), checkpoint=folder, **options
    )
    return state["hash"], state["sum"], outputs


def stop_after(steps):
    return lambda step, outputs: step == steps - 1


def resumed_from(client, folder, data=None, function=step):
    """The first step of a run that ends as an undisturbed one does."""
    steps = []
    result = train(client, folder, data, function, callback=lambda step, _: steps.append(step))
    assert_same(result, expected(data or dataset()))
    return steps[0] if steps else None


@pytest.fixture(scope="module")
def at_steps_6_and_8(client, tmp_path_factory):
    folder = tmp_path_factory.mktemp("saved")
    train(client, folder, callback=stop_after(8))
    return folder


@pytest.fixture
def saved(at_steps_6_and_8, tmp_path):
    return shutil.copytree(at_steps_6_and_8, tmp_path / "run")


def test_the_same_call_resumes_and_more_epochs_go_further(client, saved):
    assert resumed_from(client, saved) == 8
    assert resumed_from(client, saved) is None
    assert resumed_from(client, saved, dataset(epochs=5)) == STEPS


def test_a_larger_number_of_steps_goes_further_and_a_smaller_is_refused(client, tmp_path):
    def counted(start, steps):
        return client.run_steps(lambda n, *_: (n + 1, n), start, steps, checkpoint=tmp_path)

    counted(0, 3)
    count, outputs = counted(0, 7)
    assert (count, outputs[:, 0].tolist()) == (7, list(range(7)))
    with pytest.raises(FailedPreconditionError, match="at step 7, but the data ends after 5"):
        counted(0, 5)


def test_results_do_not_depend_on_how_the_steps_are_chunked(client, tmp_path, monkeypatch):
    random = np.random.default_rng(0)
    monkeypatch.setattr(
        BatchFeeder, "record_time", lambda x, *_: setattr(x, "chunk_steps", choose())
    )

    def choose():
        return int(random.integers(1, 20))

    for stop in range(1, STEPS, 3):
        folder = tmp_path / str(stop)
        train(client, folder, callback=stop_after(stop), checkpoint_every=choose())
        assert resumed_from(client, folder) == stop


def fixture(name, tmp_path):
    """Never make one again: each is what a release has stored."""
    return shutil.copytree(Path(__file__).with_name(name), tmp_path / "run")


def test_format_version_1_can_still_be_resumed(client, tmp_path, caplog):
    folder = fixture("checkpoint_v1", tmp_path)
    text = (folder / "step.hlo").read_text()
    assert safetensors.numpy.load_file(folder / "a/state.safetensors").keys() == {
        "state['hash']",
        "state['sum']",
    }
    assert resumed_from(client, folder, function=replica.parse_hlo(text)) == 8
    assert resumed_from(client, folder, dataset(epochs=5), replica.parse_hlo(text)) == STEPS
    assert "traced" not in caplog.text


@pytest.mark.parametrize("name", ["checkpoint_v1_numpy", "checkpoint_v2"])
def test_stored_checkpoints_of_a_numpy_step_resume_however_it_is_traced(client, tmp_path, name):
    def retraced(state, rows, mask):
        return step(state, np.where(mask, rows, 0), mask)

    assert resumed_from(client, fixture(name, tmp_path), function=retraced) == 8


def test_version_1_takes_any_state_and_outlasts_a_crash_while_it_was_saving(client, tmp_path):
    folder = fixture("checkpoint_v1_numpy", tmp_path)
    (folder / "a/manifest.json").unlink()
    other = {**START, "hash": np.int64(5)}
    assert_same(train(client, folder, state=other), expected(dataset()))


def test_version_2_knows_its_step_and_its_first_state(client, tmp_path):
    folder = fixture("checkpoint_v2", tmp_path)
    with pytest.raises(FailedPreconditionError, match="the step has changed"):
        train(client, folder, function=lambda s, rows, mask: step(s, rows + 1, mask))
    with pytest.raises(FailedPreconditionError, match=r"began with another state\['hash'\]"):
        train(client, folder, state={**START, "hash": np.int64(5)})


def test_a_killed_client_is_resumed(client, tmp_path):
    script = f"""
import os, runpy, replica
test = runpy.run_path({__file__!r})
def die(step, outputs):
    if step == 10:
        os.kill(os.getpid(), 9)
test["train"](replica.local_cluster(2), {str(tmp_path)!r}, callback=die)
"""
    environment = {**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.run([sys.executable, "-c", script], env=environment).returncode == -9
    assert resumed_from(client, tmp_path) == 9


def test_another_replica_count_repeats_and_skips_nothing(saved, tmp_path):
    copy = shutil.copytree(saved, tmp_path / "copy")
    with replica.local_cluster(3) as other:
        *state, (first, second) = train(other, saved)
        *_, rows = train(other, copy, input_order=True)
    assert_same(tuple(state), expected(dataset())[:2])
    assert (first[:2], second[:2]) == ((0, 2), (8, 3))
    assert_same(first.outputs, expected(dataset(), 2)[2][:8])
    assert_same(second.outputs, expected(dataset(), 3)[2][8:])
    assert_same(rows, np.tile(ROWS, 4))


def test_state_that_differs_is_kept_for_each_replica_and_ties_the_count(client, tmp_path):
    def own_sum(state, rows, mask):
        return {**state, "hash": state["hash"] + np.sum(rows)}, state["hash"]

    marked = {**START, "hash": PerReplica(np.array([1, 1]))}
    sums = 1 + np.cumsum(expected(dataset())[2].sum(axis=2), axis=0)
    train(client, tmp_path, None, own_sum, marked, callback=stop_after(7))
    got, _, outputs = train(client, tmp_path, None, own_sum, marked)
    assert_same((got, outputs[1:]), (sums[-1], sums[:-1]))
    with pytest.raises(
        replica.InvalidArgumentError, match=r"\['hash'\] differs .* in the checkpoint"
    ):
        train(client, tmp_path)
    with replica.local_cluster(1) as alone:
        with pytest.raises(FailedPreconditionError, match=r"needs 2 replicas, .* state\['hash'\]"):
            train(alone, tmp_path, None, own_sum)


def test_a_large_array_that_differs_only_at_its_end_is_kept_for_each_replica(client, tmp_path):
    def mark(state, rows, mask):
        return state.at[-1].set(replica.replica_id()), None

    zeros = PerReplica(np.zeros((2, 300_001), np.int32))
    client.run_steps(mark, zeros, dataset(), checkpoint=tmp_path)
    [saved] = safetensors.numpy.load_file(tmp_path / "a" / "state.safetensors").values()
    assert saved[:, -1].tolist() == [0, 1]


def test_every_element_type_and_awkward_name_is_stored_exactly(tmp_path):
    noise = np.random.default_rng(0).bytes(96)
    state = {
        f"state['{type.name} \"é\n']{dims}": np.ndarray(dims, type.dtype, noise).T
        for type in ELEMENT_TYPES
        for dims in [(), (0, 2), (2, 3)]
    }
    with store.open_folder(tmp_path) as folder:
        folder.save(store.Checkpoint(Position(1), {}, state, [], OutputLog(), StoredStep("", {})))
    with store.open_folder(tmp_path) as folder:
        loaded = folder.latest().state
    assert_same(tuple(map(loaded.get, state)), tuple(state.values()))
    tensors = dict(safetensors.deserialize((tmp_path / "a/state.safetensors").read_bytes()))
    assert {name: tensors[name]["data"] for name in state} == {
        name: array.tobytes() for name, array in state.items()
    }


@pytest.mark.parametrize(
    "name", ["manifest.json", "state.safetensors", "outputs.bin", "traced_step.hlo"]
)
def test_a_damaged_file_costs_at_most_the_newer_checkpoint(saved, name, caplog):
    def latest_step():
        with store.open_folder(saved) as folder:
            return folder.latest().position.step

    for slot, other_step in ("a", 6), ("b", 8):
        whole = (path := saved / slot / name).read_bytes()
        last_digit = whole.rfind(b"6") if name == "manifest.json" else len(whole) - 1
        for damaged in b"", whole[:-9], whole[:last_digit] + b"7" + whole[last_digit + 1 :]:
            path.write_bytes(damaged)
            assert latest_step() == other_step
        path.unlink()
        assert latest_step() == other_step
        path.write_bytes(whole)
    assert f"{name} does not match its checksum; going on from step 6" in caplog.text


def test_a_run_goes_on_past_damage_but_never_starts_over_unasked(client, saved):
    (saved / "a/outputs.bin").write_bytes(b"damaged")
    assert resumed_from(client, saved) == 6
    for slot in "ab":
        (saved / slot / "state.safetensors").write_bytes(b"")
    with pytest.raises(FailedPreconditionError, match="no checkpoint is whole"):
        train(client, saved)


@pytest.mark.parametrize("failing", range(6))
def test_a_write_that_stops_anywhere_keeps_the_last_checkpoint(client, saved, monkeypatch, failing):
    calls, fsync = itertools.count(), os.fsync

    def fill_disk(descriptor):
        if next(calls) == failing:
            if failing < 5:  # the last is of the folder
                os.ftruncate(descriptor, os.fstat(descriptor).st_size // 2)
            raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))
        fsync(descriptor)

    with monkeypatch.context() as patch:
        for module in store, files:
            patch.setattr(module, "os", type("os", (), {**vars(os), "fsync": fill_disk}))
        with pytest.raises(replica.ResourceExhaustedError, match=r"step 9 .* No space left"):
            train(client, saved)
    assert resumed_from(client, saved) == (8 if failing < 5 else 9)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"data": dataset(ROWS + 1)}, "another dataset: its contents differ"),
        ({"data": dataset(ROWS[1:])}, "its row count was 23, and is now 22"),
        ({"data": dataset(shuffle=None)}, "its shuffle was 7, and is now None"),
        ({"data": dataset(batch_size=6)}, "its batch_size was 5, and is now 6"),
        ({"data": dataset(epochs=1)}, "at step 8, but the data ends after 5 batches"),
        ({"function": lambda s, rows, m: step(s, rows * 2, m)}, "another program: the step"),
        ({"state": {**START, "sum": np.ones(2, "f4")}}, r"'sum'\] was f32\[\], and is now f32\[2"),
        ({"keep_outputs": False}, "needs keep_outputs=True"),
    ],
)
def test_another_run_is_refused_and_changes_nothing(client, saved, options, message):
    before = {path: path.read_bytes() for path in saved.glob("*/*")}
    with pytest.raises(FailedPreconditionError, match=message):
        train(client, saved, **options)
    assert {path: path.read_bytes() for path in saved.glob("*/*")} == before


def rewrite_manifest(path, change):
    manifest = json.loads(path.read_text())
    del manifest["checksum"]
    change(manifest)
    manifest["checksum"] = zlib.crc32(json.dumps(manifest, sort_keys=True).encode())
    path.write_text(json.dumps(manifest))


def test_another_target_or_release_resumes_with_a_warning(client, saved, caplog):
    elsewhere = {"target": "another", "release": "0.0.1", "program": "traced otherwise"}
    rewrite_manifest(saved / "a/manifest.json", lambda m: m["run"].update(elsewhere))
    assert resumed_from(client, saved) == 8
    assert "computed with another code" in caplog.text and "from release 0.0.1" in caplog.text


def test_a_later_format_a_folder_in_use_and_a_file_are_refused(client, saved):
    with store.open_folder(saved), pytest.raises(FailedPreconditionError, match="another run"):
        train(client, saved)
    with pytest.raises(FailedPreconditionError, match="must be a folder"):
        train(client, saved / "lock")
    rewrite_manifest(saved / "a/manifest.json", lambda m: m.update(version=3))
    with pytest.raises(FailedPreconditionError, match="format version 3"):
        train(client, saved)


def test_a_forked_child_does_not_keep_the_lock(tmp_path):
    script = f"""
import os, sys
from replica.training import files
from replica.training.checkpoints import store
with store.open_folder({str(tmp_path)!r}):
    if not os.fork():
        print(flush=True)
        sys.stdin.read()
    os._exit(0)
"""
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", script], **pipes) as parent:
        assert parent.stdout.readline() and parent.wait() == 0
        with store.open_folder(tmp_path) as folder:  # while the orphan waits for its input
            assert folder.latest() is None


@pytest.mark.parametrize(
    "name", ["a", "b/state.safetensors", "a/manifest.json", "b/outputs.bin", "a/traced_step.hlo"]
)
def test_the_users_own_files_are_never_overwritten(client, tmp_path, name):
    (mine := tmp_path / name).parent.mkdir(exist_ok=True)
    mine.write_text('{"mine": 1}')
    for _ in range(2):
        with pytest.raises(FailedPreconditionError, match=f"{mine} is not part .* move it"):
            train(client, tmp_path)
    assert mine.read_text() == '{"mine": 1}'


def test_other_files_and_links_to_a_checkpoint_are_left_alone(client, saved):
    (saved / "a/notes.txt").write_text("mine")
    for name in "state.safetensors", "outputs.bin":
        os.link(saved / "a" / name, saved / name)
    mine = [saved / "a/notes.txt", saved / "state.safetensors", saved / "outputs.bin"]
    before = [path.read_bytes() for path in mine]
    assert resumed_from(client, saved) == 8
    assert [path.read_bytes() for path in mine] == before
    assert resumed_from(client, saved) is None


def test_a_stream_resumes_only_if_it_gives_the_same_batches_again(client, tmp_path):
    batches = np.array_split(ROWS, 5)
    train(client, tmp_path, Dataset(batches, epochs=3), callback=stop_after(7))
    with pytest.raises(FailedPreconditionError, match="cannot be rewound: its first 7 batches"):
        train(client, tmp_path, Dataset([rows[::-1] for rows in batches], epochs=3))
    with pytest.raises(replica.InvalidArgumentError, match="this is an iterator"):
        train(client, tmp_path, Dataset(iter(batches)))
    assert resumed_from(client, tmp_path, Dataset(batches, epochs=3)) == 7


def test_a_lost_worker_is_recovered_from_with_a_checkpoint_or_on_request(client, tmp_path, caplog):
    data, seen = dataset(epochs=400), []

    def kill(step, outputs):
        seen.append(step)
        if step == 10:
            os.kill(client.devices[1].pid, signal.SIGKILL)

    with pytest.raises(replica.ReplicaLostError, match="replica 1"):
        client.run_steps(step, START, data, callback=kill)
    with pytest.raises(replica.ReplicaLostError, match=r"replica 1.* giving up after 1 failure"):
        train(client, tmp_path / "a", data, callback=kill, max_failures=0)
    seen.clear()
    assert_same(
        train(client, tmp_path / "b", data, callback=kill, checkpoint_every=500), expected(data)
    )
    assert seen == list(range(2000)) and "going on from step" in caplog.text
    assert_same(
        train(client, None, data, callback=kill, checkpoint_every=None, max_failures=1),
        expected(data),
    )


def test_outputs_that_die_with_their_worker_are_computed_again(client, tmp_path, monkeypatch):
    """The worker dies after its loop has ended well, and before the client reads its outfeed."""
    victims, get_many = [client.devices[0].pid], HostQueue.get_many

    def kill_and_get(*arguments):
        if victims:
            client.execute(idle)  # it waits behind the loop
            os.kill(victim := victims.pop(), signal.SIGKILL)
            eventually(lambda: victim not in [device.pid for device in client.devices])
        return get_many(*arguments)

    idle = client.compile(built(lambda b: b.constant(0)))
    monkeypatch.setattr(HostQueue, "get_many", kill_and_get)
    assert_same(train(client, tmp_path, checkpoint_every=1), expected(dataset()))
    assert not victims


def test_chaos_in_short():
    script = Path(__file__).parents[2] / "chaos.py"
    command = [sys.executable, script, "--faults", "6", "--replicas", "2"]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout + result.stderr
