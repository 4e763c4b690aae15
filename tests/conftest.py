"""Keeps the tests apart from each other, the user's compile cache and any accelerator."""

import os
import threading

import pytest

from transport import threads

os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPLICA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield


@pytest.fixture(autouse=True)
def idle_leftover_threads():
    """Zarr and fsspec never end their threads, which would count as possible users of a client."""
    threads._service_threads.update(set(threading.enumerate()) - {threading.current_thread()})
