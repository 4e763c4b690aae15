"""Shards by URL, from an S3 server and a web server on loopback."""

import itertools
import logging
import socket
import threading
import traceback

import numpy as np
import pytest
from moto.moto_server.werkzeug_app import create_backend_app
from moto.s3.models import s3_backends
from shard_files import assert_same, columns_of, read_all, read_as_workers, write, write_parts
from werkzeug.serving import make_server
from werkzeug.utils import send_file
from werkzeug.wrappers import Request, Response

import replica
from replica import Dataset

SECRET = "dummy-secret-for-tests"
SLOW_DOWN = "<Error><Code>SlowDown</Code><Message>Reduce your request rate.</Message></Error>"


class Server:
    """Serves a WSGI application. `fault` says what becomes of each request instead, if anything."""

    def __init__(self, application):
        self._application, self.fault, self.faults = application, lambda request: None, []
        self._server = make_server("127.0.0.1", 0, self._answer, threaded=True)
        self.url = f"http://127.0.0.1:{self._server.port}"
        threading.Thread(target=self._server.serve_forever, args=[0.05], daemon=True).start()

    def _answer(self, environ, start):
        if fault := self.fault(Request(environ)):
            self.faults.append(fault)
        if fault == "throttle":
            return Response(SLOW_DOWN, 503)(environ, start)
        if fault == "refuse":
            denial = f"<Error><Code>AccessDenied</Code><Message>not {SECRET}</Message></Error>"
            return Response(denial, 403)(environ, start)
        answer = self._application(environ, start)
        return self._cut(b"".join(answer), environ, fault) if fault else answer

    def _cut(self, body, environ, fault):
        if fault == "drop midway":
            yield body[: len(body) // 2]
        environ["werkzeug.socket"].shutdown(socket.SHUT_RDWR)

    def close(self):
        self._server.shutdown()
        self._server.server_close()


class Store(Server):
    def __init__(self):
        super().__init__(create_backend_app("s3"))
        self._backend = s3_backends["123456789012"]["aws"]
        self._backend.create_bucket("logs", "us-east-1")
        self.options = {
            "endpoint_url": self.url,
            "key": "dummy",
            "secret": SECRET,
            "client_kwargs": {"region_name": "us-east-1"},
        }

    def put(self, key, data):
        self._backend.put_object("logs", key, data)

    def upload(self, folder, prefix):
        for path in folder.rglob("*.*"):
            self.put(f"{prefix}/{path.relative_to(folder)}", path.read_bytes())

    def dataset(self, key, *arguments, **options):
        return Dataset(f"s3://logs/{key}", *arguments, storage_options=self.options, **options)


@pytest.fixture(scope="module")
def running_store():
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("AWS_EC2_METADATA_DISABLED", "true")
        patch.setenv("no_proxy", "127.0.0.1")
        patch.setattr(logging.getLogger("werkzeug"), "disabled", True)
        store = Store()
        yield store
        store.close()


@pytest.fixture
def store(running_store):
    running_store.fault, running_store.faults = lambda request: None, []
    return running_store


@pytest.mark.parametrize("suffix", [".parquet", ".feather", ".csv", ".csv.gz", ".npy", ".npz"])
def test_a_bucket_reads_as_a_folder_does(store, tmp_path, suffix):
    write_parts(tmp_path / "day=3", suffix, [20, 0, 9])
    store.upload(tmp_path, suffix[1:])
    for key in "_SUCCESS", "day=3/", "day=3/.hidden" + suffix:
        store.put(f"{suffix[1:]}/{key}", b"" if key.endswith("/") else b"not data")
    want = read_all(Dataset(tmp_path, 8, shuffle=0))
    pattern = suffix[1:] if len(suffix) % 2 else f"{suffix[1:]}/day=*/*{suffix}"
    assert_same(read_as_workers(store.dataset(pattern, 8, shuffle=0), 2), want)


@pytest.mark.slow
def test_a_listing_may_have_over_a_thousand_keys(store, tmp_path):
    for number in range(1100):
        store.put(f"many/part-0001-{number}.parquet", b"")
    write_parts(tmp_path, ".parquet", [5, 4, 3])
    store.upload(tmp_path, "many")
    assert_same(read_all(store.dataset("many/*.parquet", 8)), columns_of(0, 12))


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["throttle", "drop", "drop midway"])
def test_reading_goes_on_through_faults(store, tmp_path, fault):
    write_parts(tmp_path, ".parquet", [40, 40])
    store.upload(tmp_path, "faults")
    counts = {}

    def fail_at_first(request):
        kind = request.method, request.path, "Range" in request.headers
        return fault if next(counts.setdefault(kind, itertools.count())) == 0 else None

    store.fault = fail_at_first
    assert_same(read_as_workers(store.dataset("faults/*.parquet", 16), 2), columns_of(0, 80))
    assert len(store.faults) >= 5


def test_an_object_that_changes_during_a_run_is_named(store, tmp_path):
    store.put("changing/a.npy", write(tmp_path / "a.npy", {"x": np.arange(9)}).read_bytes())
    steps = store.dataset("changing", 9, epochs=3).shards(1)
    next(steps)
    store.put("changing/a.npy", write(tmp_path / "a.npy", {"x": np.arange(9) + 9}).read_bytes())
    with pytest.raises(replica.FailedPreconditionError, match=r"logs/changing/a\.npy has changed"):
        for [(batch, _)] in steps:
            assert batch["x"].max() == 8


def test_errors_name_the_url_and_no_credentials(store):
    with pytest.raises(replica.NotFoundError, match=r"no file matches s3://logs/none/\*"):
        store.dataset("none/*", 2)
    with pytest.raises(replica.NotFoundError, match="no file or folder s3://logs/none"):
        store.dataset("none", 2)
    store.fault = lambda request: "refuse"
    for key in "closed/a.csv", "closed/*.csv", "closed/**/*.csv":
        with pytest.raises(replica.InvalidArgumentError, match="s3://logs/closed/") as raised:
            store.dataset(key, 2)
        assert SECRET not in "".join(traceback.format_exception(raised.value))


@pytest.mark.slow
def test_workers_read_a_bucket_and_no_credentials_are_kept(store, tmp_path, caplog, capfd):
    write_parts(tmp_path / "data", ".parquet", [30, 30, 7])
    store.upload(tmp_path / "data", "run")
    caplog.set_level(logging.DEBUG, "replica")

    def add(total, batch, mask):
        return total + replica.psum(np.sum(mask * batch["y"])), None

    with replica.local_cluster(2) as client:
        data = store.dataset("run", 8, shuffle=0, epochs=2)
        total, _ = client.run_steps(add, 0.0, data, checkpoint=tmp_path / "run")
        assert total == 2 * columns_of(0, 67)["y"].sum()
        moved = Dataset(tmp_path / "data", 8, shuffle=0, epochs=4)
        assert client.run_steps(add, 0.0, moved, checkpoint=tmp_path / "run")[0] == 2 * total
    kept = [path.read_bytes() for path in (tmp_path / "run").rglob("*") if path.is_file()]
    assert kept and not any(SECRET.encode() in content for content in kept)
    assert SECRET not in caplog.text + "".join(capfd.readouterr()) + repr(data)


def test_signed_links_are_read_in_ranges_and_their_signatures_not_shown(store, tmp_path):
    paths = write_parts(tmp_path, ".parquet", [20, 9])

    @Request.application
    def serve(request):
        path = tmp_path / request.path[1:]
        is_allowed = request.args.get("signature") == SECRET and path.exists()
        return send_file(path, request.environ) if is_allowed else Response(status=404)

    server = Server(serve)
    try:
        urls = [f"{server.url}/{path.name}?signature={SECRET}" for path in paths]
        assert_same(read_as_workers(Dataset(urls, 8), 2), columns_of(0, 29))
        paths[1].unlink()
        with pytest.raises(replica.NotFoundError, match=paths[1].name) as raised:
            Dataset(urls, 8)
        assert SECRET not in "".join(traceback.format_exception(raised.value))
    finally:
        server.close()
