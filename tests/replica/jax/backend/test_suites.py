"""Runs the tests of `on_backend/`, each file in a process whose JAX backend is replica."""

import os
import subprocess
import sys
from pathlib import Path

import pytest

pytestmark = pytest.mark.slow

SUITES = sorted(Path(__file__).with_name("on_backend").glob("*.py"))


@pytest.mark.parametrize("suite", SUITES, ids=lambda path: path.stem)
def test_suite(suite):
    command = [sys.executable, "-m", "pytest", "--noconftest", "-p", "no:cacheprovider", suite]
    environment = {**os.environ, "JAX_PLATFORMS": "replica", "JAX_NUM_CPU_DEVICES": "4"}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
