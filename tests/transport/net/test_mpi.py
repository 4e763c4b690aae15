"""The network path, carried by a real MPI."""

import importlib.util
import os
import shutil
import subprocess
import sys
from pathlib import Path

import scripted_devices
from needs import need

import transport


def test_ranks_give_the_same_bits_as_one_host():
    has_mpi = shutil.which("mpirun") and importlib.util.find_spec("mpi4py")
    need(has_mpi, "needs Open MPI's mpirun and mpi4py")
    mpirun = ["mpirun", "--allow-run-as-root", "--oversubscribe", "-n", "3"]
    local_only = ["--mca", "btl", "self,vader", "--mca", "oob_tcp_if_include", "lo"]
    script = Path(scripted_devices.__file__).with_name("mpi_replica.py")
    command = [*mpirun, *local_only, sys.executable, "-m", "mpi4py", script]
    paths = os.pathsep.join(map(str, (script.parent, Path(transport.__file__).parents[1])))
    environment = {**os.environ, "PYTHONPATH": paths}
    done = subprocess.run(command, capture_output=True, text=True, timeout=150, env=environment)
    assert (done.returncode, done.stdout.count("agreed")) == (0, 3), done.stderr
