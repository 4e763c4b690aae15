"""A worker's main loop."""

import subprocess
import sys

import numpy as np
import pytest
from by_hand import Commands

import replica

SLOW_LOADS = """
import sys, time, replica.cli, replica.worker.native as native
def load_slowly(program, load=native.LoadedProgram):
    time.sleep(6)
    return load(program)
native.LoadedProgram = load_slowly
sys.exit(replica.cli.main())
"""


@pytest.mark.slow
def test_a_worker_that_takes_longer_to_load_than_the_heartbeat_allows_is_not_lost(
    tmp_path, monkeypatch
):
    monkeypatch.setenv("REPLICA_HEARTBEAT_SECONDS", "4")
    with Commands(tmp_path) as commands:
        commands.serve("--replicas", 1)
        options = ["worker", "--connect", commands.address, "--keys", commands.keys]
        worker = subprocess.Popen([sys.executable, "-c", SLOW_LOADS, *options])
        commands.callback(worker.wait)
        commands.callback(worker.kill)
        with replica.connect(commands.address, keys=commands.keys) as client:
            assert client.pmap(lambda x: x + 1)(np.arange(1)).tolist() == [1]
