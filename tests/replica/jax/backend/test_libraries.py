"""The short forms of the benchmark's scripts print on replica what they print on XLA."""

import json
import os
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path

import numpy as np
import pytest

pytestmark = pytest.mark.slow

SCRIPTS = Path(__file__).parents[4] / "benchmarks" / "jax_scripts"
# Scripts share a process, and so its imports. Diffrax's is last, as it turns on 64-bit types.
GROUPS = {
    "flax": ["flax_data_parallel", "flax_fsdp", "flax_tensor_parallel"],
    "samplers": ["blackjax_nuts", "numpyro_nuts", "numpyro_svi"],
    "equinox": ["equinox_rnn", "diffrax_solves"],
}
SPANNING_DEVICES = {*GROUPS["flax"], "numpyro_nuts"}
# A last bit sends a chain elsewhere. This is four standard errors of the difference of two means.
MONTE_CARLO_ERROR = {"blackjax_nuts": 0.03, "numpyro_nuts": 0.04}
COMPILING_QUICKLY = "--xla_backend_optimization_level=0"
if version("jaxlib").startswith("0.10."):
    COMPILING_QUICKLY += " --xla_cpu_use_fusion_emitters=false"
RUNNER = """
import contextlib, io, json, runpy, sys
import replica.jax

for script in sys.argv[2:]:
    before = replica.jax.stats()
    with contextlib.redirect_stdout(io.StringIO()) as output:
        runpy.run_path(script)
    after = replica.jax.stats()
    runs = [getattr(after, n) - getattr(before, n) for n in ("runs_in_process", "runs_on_workers")]
    print(json.dumps([dict(line.split(":") for line in output.getvalue().splitlines()), runs]))
"""


def outcomes(names, **variables):
    """What each script prints, by label, and how often replica ran here and on the workers."""
    command = [sys.executable, "-c", RUNNER, "--short", *(SCRIPTS / f"{n}.py" for n in names)]
    environment = {**os.environ, "JAX_NUM_CPU_DEVICES": "2", **variables}
    run = subprocess.run(command, env=environment, capture_output=True, text=True)
    assert run.returncode == 0, run.stdout + run.stderr
    return dict(zip(names, map(json.loads, run.stdout.splitlines()), strict=True))


def test_every_script_is_in_a_group():
    grouped = {name for names in GROUPS.values() for name in names}
    assert grouped == {path.stem for path in SCRIPTS.glob("*.py")}


@pytest.mark.timeout(600)
@pytest.mark.parametrize("names", GROUPS.values(), ids=GROUPS)
def test_scripts_give_the_results_of_xla(names):
    if names is GROUPS["flax"]:  # NNX 0.12.12 imports a private name that JAX 0.12.2 has dropped
        pytest.importorskip("flax.nnx", exc_type=ImportError)
    with ThreadPoolExecutor() as pool:
        on_xla = pool.submit(outcomes, names, JAX_PLATFORMS="cpu", XLA_FLAGS=COMPILING_QUICKLY)
        ours, theirs = outcomes(names, JAX_PLATFORMS="replica"), on_xla.result()

    for name in names:
        (actual, (in_process, on_workers)), (expected, runs_under_xla) = ours[name], theirs[name]
        assert on_workers if name in SPANNING_DEVICES else in_process
        assert runs_under_xla == [0, 0]
        assert expected and actual.keys() == expected.keys()
        for label in expected:
            np.testing.assert_allclose(
                *(np.array(printed[label].split(), float) for printed in (actual, expected)),
                rtol=1e-4,
                atol=MONTE_CARLO_ERROR.get(name, 0),
                equal_nan=False,
                err_msg=f"{name}: {label}",
            )
