"""The native library's place on disk."""

import os
from pathlib import Path

from transport.native import stash


def test_code_is_built_once_and_again_when_stale_or_damaged(tmp_path, monkeypatch):
    (tmp_path / "file").touch()
    unusable, usable = tmp_path / "file" / "directory", tmp_path / "usable"
    monkeypatch.setattr(stash, "_directories", lambda: [unusable, usable])
    builds = iter([b"first build", b"second", b"third"])

    def fetch(key):
        return stash.stashed("library", key, lambda: next(builds))

    assert [fetch(b"a"), fetch(b"a"), fetch(b"b"), fetch(b"b")] == [b"first build"] * 2 + [
        b"second"
    ] * 2
    path = usable / "library"
    path.write_bytes(path.read_bytes()[:-1])
    assert [fetch(b"b"), fetch(b"b")] == [b"third"] * 2


def test_a_cache_directory_that_others_can_write_is_not_trusted(tmp_path, monkeypatch):
    monkeypatch.setenv("REPLICA_CACHE_DIR", str(tmp_path))
    assert tmp_path in stash._directories()
    tmp_path.chmod(0o777)
    assert tmp_path not in stash._directories()


def test_sources_stand_for_the_code_only_if_they_are_older_than_the_process(tmp_path):
    old = Path(os.__file__).with_name("json")
    assert (old / "decoder.py").read_bytes() in stash.imported_sources([old])
    assert stash.imported_sources([old, tmp_path]) is None  # as when only bytecode is shipped
    (tmp_path / "edited.py").write_text("")
    os.utime(tmp_path / "edited.py", (0, 0))
    assert stash.imported_sources([old, tmp_path]) is None
