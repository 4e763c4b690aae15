"""The public names and signatures, which are a promise."""

import ast
import compileall
import importlib
import inspect
import pickle
import re
import shutil
import subprocess
import sys
import traceback
from pathlib import Path

import pytest
import reference

import replica

REWRITE = "if that is meant, run `python tests/support/reference.py`"


def signatures(page):
    """Without their annotations, which are no promise."""
    found, heading = set(), ""
    for line in page.splitlines():
        if line.startswith("#"):
            heading = line.lstrip("# ")
        elif entry := re.match(r"- \*\*`(\w+)(?:(\(.*)|.*)`\*\*", line):
            found.add(f"{heading}.{entry[1]}{unannotated(entry[2]) if entry[2] else ''}")
    return found


def unannotated(signature):
    arguments = ast.parse(f"def f{signature}: pass").body[0].args
    for node in ast.walk(arguments):
        if isinstance(node, ast.arg):
            node.annotation = None
    return f"({ast.unparse(arguments)})"


def test_the_names_and_signatures_are_those_of_the_reference():
    promised, offered = signatures(reference.PAGE.read_text()), signatures(reference.page())
    assert "replica.local_cluster(replicas=None, *, devices=None, threads=1)" in promised
    assert not promised - offered, f"this breaks users' code; {REWRITE}"
    assert not offered - promised, f"this is a new promise; {REWRITE}"


def test_the_2018_shape_is_listed_with_its_own_members():
    listed = {name for name in signatures(reference.page()) if "xla_client.Shape." in name}
    members = {name.removeprefix("replica.xla_client.Shape.").partition("(")[0] for name in listed}
    shape = replica.xla_client.Shape("f4", (2,))
    assert members == {name for name in dir(shape) if name[0] != "_"}


def test_everything_public_has_a_docstring():
    assert not [entry.spelling for entry in reference.entries() if entry.text is None]


@pytest.mark.parametrize("name", reference.MODULES)
def test_a_module_shows_its_public_names_alone(name):
    module = importlib.import_module(name)
    assert {name for name in dir(module) if name[0] != "_"} - {"jax"} == set(module.__all__)
    for value in (getattr(module, name) for name in module.__all__):
        assert not inspect.isclass(value) or value.__repr__ is not object.__repr__, value


def test_submodules_load_on_first_use_and_only_one_needs_jax():
    check = (
        "import sys; sys.modules['jax'] = None; import replica; from replica import *\n"
        "from replica.nn import relu; from replica.random import key\n"
        "print(nn.relu is relu, random.key is key, xla_client.get_replica_count())\n"
        "print(hasattr(replica, 'simulater')); replica.jax"
    )
    done = subprocess.run([sys.executable, "-c", check], text=True, capture_output=True)
    assert done.stdout == "True True 1\nFalse\n" and "replica.jax needs JAX" in done.stderr


def test_errors_go_by_their_public_names():
    error = pickle.loads(pickle.dumps(replica.NotFoundError("gone")))
    assert traceback.format_exception_only(error) == ["replica.NotFoundError: gone\n"]


def test_the_names_load_from_an_install_that_has_only_bytecode(tmp_path):
    for package in ("compiler", "transport", "placer", "replica"):
        folder = Path(importlib.import_module(package).__file__).parent
        shutil.copytree(folder, tmp_path / package, ignore=shutil.ignore_patterns("__pycache__"))
    compileall.compile_dir(tmp_path, legacy=True, quiet=1)
    for source in list(tmp_path.rglob("*.py")):
        source.unlink()
    check = "import replica; print(replica.__file__, replica.Shape('f4', (2,)))"
    done = subprocess.run(
        [sys.executable, "-c", check], cwd=tmp_path, capture_output=True, text=True
    )
    assert done.stdout == f"{tmp_path}/replica/__init__.pyc f32[2]\n", done.stderr


@pytest.mark.parametrize("package", ["compiler", "transport", "placer", "replica"])
def test_every_package_is_marked_as_typed(package):
    assert Path(importlib.import_module(package).__file__).with_name("py.typed").exists()


def test_the_reference_is_up_to_date():
    assert reference.PAGE.read_text() == reference.page(), REWRITE
