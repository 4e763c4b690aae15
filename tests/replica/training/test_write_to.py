"""`write_to`: each row once, in input order, in a file that appears only when it is whole."""

import os
import resource
import signal
import subprocess
import sys

import ml_dtypes
import numpy as np
import pytest
from clusters import assert_same
from pyarrow import parquet

import replica
from replica import Dataset, FailedPreconditionError, InvalidArgumentError
from replica.training.writing import output_file

X = np.arange(103 * 6, dtype=np.float32).reshape(103, 2, 3)
SUFFIXES = pytest.mark.parametrize("suffix", [".npy", ".parquet"])


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield client


def predict(state, x, mask):
    return state, {"score": x.sum((1, 2)), "größe": {"x": x, "is_odd": x[:, 0, 0] % 4 > 0}}


def expected(x=X):
    return {"score": x.sum((1, 2)), "größe.x": x, "größe.is_odd": x[:, 0, 0] % 4 > 0}


def assert_holds(path, columns):
    if path.suffix == ".npy":
        records = np.load(path)
        found = {name: records[name].tolist() for name in records.dtype.names}
    else:
        found = parquet.read_table(path).to_pydict()
    assert found == {name: column.tolist() for name, column in columns.items()}


def fail_at(number):
    def callback(step, outputs):
        if step == number:
            raise KeyboardInterrupt

    return callback


@SUFFIXES
@pytest.mark.parametrize("shuffle", [None, 3])
@pytest.mark.parametrize("function", [predict, replica.jax.step(predict)], ids=["numpy", "jax"])
def test_rows_come_in_input_order(client, tmp_path, monkeypatch, suffix, shuffle, function):
    monkeypatch.setattr(output_file, "_BLOCK_BYTES", 1000)
    monkeypatch.setattr(output_file, "_PLACED_ROWS", 30)
    path, data = tmp_path / "new" / f"out{suffix}", Dataset(X, 7, epochs=2, shuffle=shuffle)
    assert client.run_steps(function, None, data, write_to=path) == (None, None)
    assert_holds(path, expected(np.concatenate([X, X])))
    assert os.listdir(path.parent) == [path.name]


@pytest.mark.parametrize("x", [X, X[:0], X[:, :0], X.astype(np.complex64), X[:, 0, 0].astype(int)])
def test_one_array_is_saved_as_numpy_would(client, tmp_path, x):
    client.run_steps(lambda n, x, _: (n, x), 0, Dataset(x, 8), write_to=tmp_path / "x.npy")
    np.save(tmp_path / "numpy.npy", x)
    assert (tmp_path / "x.npy").read_bytes() == (tmp_path / "numpy.npy").read_bytes()


@SUFFIXES
def test_narrow_types_are_widened_and_a_tuple_is_numbered(client, tmp_path, suffix):
    batches = [x.astype(ml_dtypes.bfloat16) for x in np.split(X[:, 0, 0], [5, 7, 12])[:3]]
    step, path = replica.jax.step(lambda n, x, _: (n, (x, -x))), tmp_path / f"out{suffix}"
    _, kept = client.run_steps(step, 0, Dataset(batches), write_to=path, input_order=True)
    assert kept is None
    assert_holds(path, {"output_0": X[:12, 0, 0], "output_1": -X[:12, 0, 0]})


@SUFFIXES
def test_a_failed_run_leaves_an_earlier_file_and_nothing_else(client, tmp_path, suffix):
    (path := tmp_path / f"out{suffix}").write_text("earlier")
    with pytest.raises(KeyboardInterrupt):
        client.run_steps(predict, None, Dataset(X, 7), write_to=path, callback=fail_at(9))
    assert (os.listdir(tmp_path), path.read_text()) == ([path.name], "earlier")


@SUFFIXES
def test_a_full_disk_is_named_and_leaves_an_earlier_file(client, tmp_path, suffix):
    (path := tmp_path / f"out{suffix}").write_text("earlier")
    client.run_steps(predict, None, Dataset(X, 7))  # which stores its code
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(replica.ResourceExhaustedError, match=r"out\.\w+ could not be written"):
        try:
            resource.setrlimit(resource.RLIMIT_FSIZE, (2000, limits[1]))
            client.run_steps(predict, None, Dataset(X, 7), write_to=path)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert (os.listdir(tmp_path), path.read_text()) == ([path.name], "earlier")


def test_a_lost_worker_repeats_no_row(client, tmp_path):
    def callback(step, outputs):
        assert not path.exists()
        outputs["score"][...] = 0
        if step == 3:
            os.kill(client.devices[0].pid, signal.SIGKILL)

    path, data = tmp_path / "out.npy", Dataset(X, 2)
    client.run_steps(predict, None, data, write_to=path, callback=callback, max_failures=1)
    assert_holds(path, expected())


@SUFFIXES
@pytest.mark.parametrize("shuffle", [None, 3])
def test_a_run_resumes_from_wherever_it_failed(client, tmp_path, monkeypatch, suffix, shuffle):
    def run(**options):
        options |= {"write_to": path, "checkpoint": tmp_path / "run", "checkpoint_every": 4}
        client.run_steps(predict, None, Dataset(X, 7, shuffle=shuffle), **options)

    path = tmp_path / f"out{suffix}"
    for step in 2, 7, 11:
        with pytest.raises(KeyboardInterrupt):
            run(callback=fail_at(step))
    for method in "seal", "publish":
        with monkeypatch.context() as patch, pytest.raises(ZeroDivisionError):
            patch.setattr(output_file.OutputFile, method, lambda *_, **__: 1 / 0)
            run()
    assert not path.exists()
    for on_epoch in None, lambda *_: None, None:  # which saves once more
        run(callback=fail_at(14), on_epoch=on_epoch)
        assert_holds(path, expected())
        assert sorted(os.listdir(tmp_path)) == [path.name, "run"]
    path.write_text("another")
    with pytest.raises(FailedPreconditionError, match=r"wrote 103 rows .* does not hold"):
        run()


def test_a_killed_client_is_resumed_on_another_number_of_replicas(client, tmp_path):
    script = f"""
import os, numpy as np, replica
replica.local_cluster(1).run_steps(
    lambda n, x, mask: (n, x + x), None, replica.Dataset(np.arange(103), 7),
    callback=lambda step, _: step == 10 and os.kill(os.getpid(), {signal.SIGKILL}),
    write_to="out.npy", checkpoint="run", checkpoint_every=4,
)"""
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode < 0
    path = tmp_path / "out.npy"
    assert not path.exists()
    options = {"write_to": path, "checkpoint": tmp_path / "run", "callback": fail_at(7)}
    client.run_steps(lambda n, x, mask: (n, x + x), None, Dataset(np.arange(103), 7), **options)
    assert_same(np.load(path), 2 * np.arange(103))


@SUFFIXES
def test_a_stopped_run_writes_the_rows_so_far_and_can_go_on(client, tmp_path, suffix):
    options = {"write_to": (path := tmp_path / f"out{suffix}"), "checkpoint": tmp_path / "run"}
    for _ in range(2):
        client.run_steps(predict, None, Dataset(X, 7), callback=lambda n, _: n == 2, **options)
        assert_holds(path, expected(X[:21]))
    client.run_steps(predict, None, Dataset(X, 7), **options)
    assert_holds(path, expected())
    with pytest.raises(FailedPreconditionError, match="no rows can be added"):
        client.run_steps(predict, None, Dataset(X, 7, epochs=2), **options)


def test_rows_that_a_checkpoint_counts_on_are_checked(client, tmp_path):
    options = {"write_to": tmp_path / "out.npy", "checkpoint": tmp_path, "checkpoint_every": 4}
    with pytest.raises(KeyboardInterrupt):
        client.run_steps(predict, None, Dataset(X, 7), callback=fail_at(9), **options)
    with pytest.raises(FailedPreconditionError, match=r"needs write_to='.*out\.npy'"):
        client.run_steps(predict, None, Dataset(X, 7), checkpoint=tmp_path)
    with (tmp_path / ".out.npy.rows").open("r+b") as file:
        file.seek(500)
        file.write(b"damage")
    with pytest.raises(FailedPreconditionError, match=r"56 rows .*\.out\.npy\.rows does not hold"):
        client.run_steps(predict, None, Dataset(X, 7), **options)


def test_two_runs_cannot_write_one_file(client, tmp_path):
    def second(step, outputs):
        with pytest.raises(FailedPreconditionError, match="another run is writing"):
            client.run_steps(predict, None, Dataset(X[:3], 60), write_to=path)

    path = tmp_path / "out.npy"
    client.run_steps(predict, None, Dataset(X, 60), write_to=path, callback=second)
    assert_holds(path, expected())


@pytest.mark.parametrize(
    ("name", "outputs", "message"),
    [
        ("out.csv", lambda x: x, r"must name a \.npy or \.parquet file"),
        ("out.npy", lambda x: None, "the step has no outputs"),
        ("out.npy", lambda x: {"loss": x.sum()}, r"write_to needs a row .*outputs\['loss'\]"),
        ("out.npy", lambda x: {"a.b": x, "a": {"b": x}}, "would name 2 outputs 'a.b'"),
        ("out.parquet", lambda x: x * 1j, "Parquet cannot hold"),
    ],
)
def test_what_cannot_be_written_is_refused_at_the_start(client, tmp_path, name, outputs, message):
    with pytest.raises(InvalidArgumentError, match=message):
        client.run_steps(
            lambda n, x, _: (n, outputs(x)), 0, Dataset(X, 8), write_to=tmp_path / name
        )
    assert not os.listdir(tmp_path)
