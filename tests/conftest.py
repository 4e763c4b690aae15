"""Keeps the tests off the user's compile cache, and JAX from looking for accelerators."""

import os

import pytest

os.environ["JAX_PLATFORMS"] = "cpu"


@pytest.fixture(scope="session", autouse=True)
def private_cache(tmp_path_factory):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("REPLICA_CACHE_DIR", str(tmp_path_factory.mktemp("cache")))
        yield
