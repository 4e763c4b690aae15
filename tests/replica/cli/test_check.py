import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

pytest.importorskip("jax")

DUMPS = Path(__file__).parents[2] / "compiler" / "text" / "dumps"


def check(*arguments):
    command = [sys.executable, "-m", "replica", "check", *arguments]
    return subprocess.run(command, capture_output=True, text=True)


@pytest.mark.parametrize("name", ["qr", "power_iteration-pmap-after_optimizations"])
def test_it_reports_agreement_and_both_times(name):
    done = check(DUMPS / f"{name}.hlo")
    assert done.returncode == 0, done.stderr
    assert "largest error" in done.stdout and "The results agree" in done.stdout
    assert "\nXLA:CPU " in done.stdout and "\nreplica " in done.stdout


def test_a_difference_is_located_and_fails(tmp_path):
    """XLA:CPU flushes subnormal numbers to zero, and replica keeps them."""
    text = "HloModule m\ne { x = f32[2] parameter(0)\n ROOT y = f32[2] multiply(x, x) }"
    (tmp_path / "f.hlo").write_text(text)
    np.savez(tmp_path / "in.npz", arg0=np.float32([0, 1e-20]))
    done = check(tmp_path / "f.hlo", "--args", tmp_path / "in.npz", "--tolerance", "0")
    assert done.returncode == 1
    assert "DIFFERS in 1 of 2; first at [1] on replica 0" in done.stdout
