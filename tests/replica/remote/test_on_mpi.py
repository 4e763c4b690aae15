"""`replica launch` under a real mpirun, on two test hosts."""

import importlib.util
import os
import shlex
import shutil
import signal
import subprocess

import namespaces
import pytest
import travelling
from by_hand import REPLICA
from needs import need

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)


@pytest.fixture
def hosts():
    need(not namespaces.why_not(), namespaces.why_not())
    need(shutil.which("mpirun"), "needs Open MPI's mpirun")
    need(importlib.util.find_spec("mpi4py"), "needs mpi4py")
    with namespaces.hosts(2) as made:
        yield made


def mpirun(hosts, folder, *arguments):
    """Ranks alternate between the hosts. A script stands in for ssh."""
    near, far = hosts
    agent = folder / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(far.prefix)} sh -c "$*"\n')
    agent.chmod(0o700)
    options = ["--allow-run-as-root", "--oversubscribe", "--bind-to", "none", "--map-by", "node"]
    options += ["--host", f"{near.ip}:2,{far.ip}:2", "--mca", "plm_rsh_agent", agent]
    options += ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "rtc", "^hwloc"]
    return near.start(["mpirun", *options, "-n", 4, *REPLICA, "launch", *arguments], **PIPES)


def test_a_lost_rank_ends_the_job_and_running_it_again_gives_the_same_bits(hosts, tmp_path):
    job = mpirun(hosts, tmp_path, travelling.__file__, tmp_path / "checkpoint")
    assert job.stdout.readline().split() == ["host0", "host0", "host1", "host1"], job.stderr.read()
    paused, *pids = job.stdout.readline().split()
    assert paused == "paused", job.stderr.read()
    os.kill(int(pids[3]), signal.SIGKILL)
    job.communicate(timeout=60)
    assert job.returncode != 0
    assert list((tmp_path / "checkpoint").glob("*/*.json"))

    job = mpirun(hosts, tmp_path, travelling.__file__, tmp_path / "checkpoint")
    output, errors = job.communicate("\n", timeout=150)
    assert (job.returncode, errors) == (0, "")
    assert output.split()[-1] == travelling.trained_on_one_host(4)


def test_a_rank_that_falls_silent_is_named_and_ends_the_job(hosts, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLICA_HEARTBEAT_SECONDS", "4")
    script = tmp_path / "freezes.py"
    script.write_text(
        "import os, signal, replica\n"
        "client = replica.connect()\n"
        "os.kill(client.devices[3].pid, signal.SIGSTOP)\n"
        "client.transfer_from_outfeed()\n"
    )
    job = mpirun(hosts, tmp_path, script)
    errors = job.communicate(timeout=150)[1]
    assert job.returncode == 1
    assert "on host1) answered no heartbeat" in errors and "run it again" in errors


def test_the_script_has_its_own_arguments_and_gives_the_exit_status(hosts, tmp_path):
    script = tmp_path / "fails.py"
    script.write_text("import sys; print(sys.argv[1:], __name__); sys.exit(3)")
    job = mpirun(hosts, tmp_path, script, "--threads", "a b")
    output, errors = job.communicate(timeout=150)
    assert job.returncode == 3, errors
    assert output.splitlines()[0] == "['--threads', 'a b'] __main__"


def test_tasks_that_mpi_does_not_see_together_are_refused(hosts):
    environment = {**os.environ, "SLURM_STEP_NUM_TASKS": "4"}
    job = hosts[0].start([*REPLICA, "launch", "unused.py"], env=environment, **PIPES)
    assert "--mpi=pmix" in job.communicate(timeout=150)[1]
    assert job.returncode == 1
