"""Sharded JAX scripts on a simulated cluster, each in a process of its own."""

import re
import runpy
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

EXAMPLE = Path(__file__).parents[3] / "examples" / "sharding_layouts.py"


@pytest.mark.slow
def test_three_layouts_on_256_devices_give_numpys_loss_and_their_own_collectives(tmp_path):
    example = runpy.run_path(str(EXAMPLE))
    x, (first, second) = example["problem"]()
    for _ in range(example["STEPS"]):
        hidden = np.tanh(x @ first)
        error = hidden @ second - x
        slope = 2 * error / error.size
        first, second = (
            first - x.T @ (slope @ second.T * (1 - hidden**2)),
            second - hidden.T @ slope,
        )
    output = subprocess.check_output([sys.executable, EXAMPLE], cwd=tmp_path, text=True)
    rows = re.findall(r"(\S+) +loss (\S+) +(\S+) ms a step +(.*)", output)
    assert [float(row[1]) for row in rows] == pytest.approx([np.mean(error**2)] * 3, abs=2e-5)
    kinds = {name: set(re.findall(r"\d+ ([a-z-]+)", counts)) for name, *_, counts in rows}
    assert kinds["data-parallel"] == {"all-reduce"} and "all-gather" in kinds["fsdp"]
    assert (tmp_path / "tensor-parallel.json").read_text().count('"thread_name"') == 256
