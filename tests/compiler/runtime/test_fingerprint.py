import json
import os
from types import ModuleType

from compiler.runtime.fingerprint import fingerprint


def package_in(folder):
    package = ModuleType("package")
    package.__path__ = [str(folder)]
    return package


def test_sources_stand_for_the_code_only_if_they_are_older_than_the_process(tmp_path):
    assert fingerprint(json) is not None
    assert fingerprint(package_in(tmp_path)) is None  # as when only bytecode is shipped
    (tmp_path / "inner").mkdir()
    (tmp_path / "inner" / "edited.py").write_text("")
    os.utime(tmp_path / "inner" / "edited.py", (0, 0))
    assert fingerprint(package_in(tmp_path)) is None
