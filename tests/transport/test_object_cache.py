"""The native library's place on disk."""

import shutil
import subprocess
import sys
import time

import compiler
import transport
from transport.native import object_cache


def test_code_is_built_once_and_again_when_stale_or_damaged(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    unusable, usable = tmp_path / "file" / "directory", tmp_path / "usable"
    monkeypatch.setattr(object_cache, "_directories", lambda: [unusable, usable])
    builds = iter([b"first build", b"second", b"third"])

    def fetch(key):
        return object_cache.stashed("library", key, lambda: next(builds))

    assert [fetch(b"a"), fetch(b"a"), fetch(b"b"), fetch(b"b")] == [b"first build"] * 2 + [
        b"second"
    ] * 2
    path = usable / "library"
    path.write_bytes(path.read_bytes()[:-1])
    assert [fetch(b"b"), fetch(b"b")] == [b"third"] * 2


def test_a_cache_directory_that_others_can_write_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("REPLICA_CACHE_DIR", str(tmp_path))
    assert tmp_path in object_cache._directories()
    tmp_path.chmod(0o777)
    assert tmp_path not in object_cache._directories()


def test_an_edit_to_any_source_of_the_library_rebuilds_it(tmp_path):
    for package in compiler, transport:
        ignored = shutil.ignore_patterns("__pycache__")
        shutil.copytree(*package.__path__, tmp_path / package.__name__, ignore=ignored)

    def stashed_code():
        time.sleep(0.1)  # so that the sources are older than the process, and stand for the code
        script = "from transport.native import library; library._load()"
        subprocess.run([sys.executable, "-c", script], cwd=tmp_path, check=True)
        [path] = tmp_path.glob("transport/native/__pycache__/*.bin")
        return path.read_bytes()[32:]

    before, source = stashed_code(), tmp_path / "compiler/runtime/events.py"
    source.write_text(source.read_text().replace("count + 1", "count + 2"))
    assert stashed_code() != before
