"""`replica launch` under a real mpirun, on two test hosts."""

import importlib.util
import os
import shlex
import shutil
import signal
import subprocess
import sys

import jax_devices
import namespaces
import pytest
import travelling
import until_terminated
from by_hand import REPLICA
from needs import need

pytestmark = pytest.mark.slow

PIPES = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
MPIRUN = ["mpirun", "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"]
MPIRUN += ["--mca", "pml", "ob1", "--mca", "btl", "self,tcp", "--mca", "rtc", "^hwloc"]
ONE_CLIENT_AFTER_ANOTHER = """
import pathlib, numpy as np, replica, travelling
for turn in range(3):
    with replica.connect() as client:
        total = client.pmap(replica.psum)
        print(*(total(np.arange(2) + n + turn)[1] for n in range(3)))
with replica.connect() as client:
    print("memfd:replica" in pathlib.Path("/proc/self/maps").read_text())
    print(travelling.trained(client))
"""
# The script leaves its pid in a file, and this rank's worker starts only once that process is gone.
LATE_RANK = """
import glob, os, sys, time, replica.cli, replica.launchers.remote.on_mpi as on_mpi
def serve_late(*arguments, serve=on_mpi.serve):
    while not (pids := glob.glob("[0-9]*")) or os.path.exists(f"/proc/{{pids[0]}}"):
        time.sleep(0.05)
    time.sleep({seconds})
    return serve(*arguments)
on_mpi.serve = serve_late
sys.exit(replica.cli.main())
"""
# The sender makes no call to MPI until the receiver has everything.
BUSY_SENDER = """
import os, time
from mpi4py import MPI
from transport.messages.wire import Packet
from transport.net.backend import MpiBackend
backend = MpiBackend(MPI.COMM_WORLD)
if MPI.COMM_WORLD.rank == 0:
    backend.send("mpi://1", Packet({}, [bytes(1 << 20)]))
    while not os.path.exists("received"):
        time.sleep(0.01)
else:
    print(len(backend.receive(60).frames[0]))
    open("received", "w").close()
backend.close()
"""
CPUS = """
import os, replica
with replica.connect() as client:
    print(*(len(os.sched_getaffinity(pid)) for pid in (0, *(d.pid for d in client.devices))))
"""


@pytest.fixture
def hosts():
    need(not namespaces.why_not(), namespaces.why_not())
    need(shutil.which("mpirun"), "needs Open MPI's mpirun")
    need(importlib.util.find_spec("mpi4py"), "needs mpi4py")
    with namespaces.hosts(2) as made:
        yield made


def mpirun(hosts, folder, *arguments, options=()):
    """Ranks alternate between the hosts. A script stands in for ssh."""
    near, far = hosts
    agent = folder / "agent"
    agent.write_text(f'#!/bin/sh\nshift\nexec {shlex.join(far.prefix)} sh -c "$*"\n')
    agent.chmod(0o700)
    options = [*options, "--host", f"{near.ip}:2,{far.ip}:2", "--map-by", "node"]
    options += ["--mca", "plm_rsh_agent", agent]
    return near.start([*MPIRUN, *options, "-n", 4, *REPLICA, "launch", *arguments], **PIPES)


def with_a_late_rank(host, folder, seconds, *arguments):
    """Two ranks on one host, whose script ends with status 3 before the second has spoken."""
    (folder / "fails.py").write_text(
        "import os, sys; print(sys.argv[1:], __name__); open(str(os.getpid()), 'w'); sys.exit(3)"
    )
    late = [sys.executable, "-c", LATE_RANK.format(seconds=seconds)]
    launch = ["launch", "fails.py", *arguments]
    ranks = ["-n", 1, *REPLICA, *launch, ":", "-n", 1, *late, *launch]
    return host.start([*MPIRUN, *ranks], cwd=folder, **PIPES)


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


def test_on_one_host_each_client_shares_memory_with_the_workers(hosts, tmp_path):
    script = tmp_path / "turns.py"
    script.write_text(ONE_CLIENT_AFTER_ANOTHER)
    shutil.copy(travelling.__file__, tmp_path)
    *sums, shares, digest = (
        hosts[0].run([*MPIRUN, "-n", 2, *REPLICA, "launch", script]).splitlines()
    )
    assert sums == ["1 3 5", "3 5 7", "5 7 9"]
    assert (shares, digest) == ("True", travelling.trained_on_one_host(2))


def test_ranks_read_their_own_rows_of_shards(hosts, tmp_path):
    script = tmp_path / "shards.py"
    script.write_text(
        "import replica, travelling\nprint(travelling.doubles_shards(replica.connect()))"
    )
    shutil.copy(travelling.__file__, tmp_path)
    assert mpirun(hosts, tmp_path, script).communicate(timeout=150) == ("True\n", "")


def test_the_ranks_are_jaxs_devices(hosts):
    output = hosts[0].run([*MPIRUN, "-n", 3, *REPLICA, "launch", jax_devices.__file__])
    assert output.strip() == jax_devices.EXPECTED


def test_the_scripts_status_ends_the_job_even_before_every_rank_has_spoken(hosts, tmp_path):
    job = with_a_late_rank(hosts[0], tmp_path, 0.5, "--threads", "a b")
    output, errors = job.communicate(timeout=150)
    assert job.returncode == 3, errors
    assert output.splitlines()[0] == "['--threads', 'a b'] __main__"


def test_a_rank_that_never_speaks_does_not_hold_the_job(hosts, tmp_path, monkeypatch):
    monkeypatch.setenv("REPLICA_JOIN_SECONDS", "0.5")
    job = with_a_late_rank(hosts[0], tmp_path, 1000)
    assert "did not start within 0.5 s" in job.communicate(timeout=150)[1]
    assert job.returncode == 1


@pytest.mark.parametrize("variable", ["SLURM_STEP_NUM_TASKS", "PMI_SIZE", "OMPI_COMM_WORLD_SIZE"])
def test_ranks_that_mpi_does_not_see_together_are_refused(hosts, variable):
    job = hosts[0].start([*REPLICA, "launch", "x.py"], env={**os.environ, variable: "4"}, **PIPES)
    errors = job.communicate(timeout=150)[1]
    assert f"4 ranks were started ({variable})" in errors and "--mpi=pmix" in errors
    assert job.returncode == 1


def test_a_large_send_arrives_while_its_sender_computes(hosts, tmp_path):
    command = [*MPIRUN, "-n", 2, sys.executable, "-m", "mpi4py", "-c", BUSY_SENDER]
    assert hosts[0].run(command, cwd=tmp_path) == "1048576\n"


def test_the_script_of_a_bound_rank_may_use_the_cores_of_all_on_its_host(hosts, tmp_path):
    if len(cpus := sorted(os.sched_getaffinity(0))) < 2:
        pytest.skip("needs two cores")
    (script := tmp_path / "cpus.py").write_text(CPUS)
    first, second = (["-n", 1, "taskset", "-c", n, *REPLICA, "launch", script] for n in cpus[:2])
    assert hosts[0].run([*MPIRUN, *first, ":", *second]) == "2 1 1\n"


@pytest.mark.parametrize("target", ["mpirun", "a spare rank"])
def test_sigterm_ends_the_job_with_a_checkpoint(hosts, tmp_path, target):
    folder, grace = tmp_path / "checkpoint", ["--mca", "odls_base_sigkill_timeout", 10]
    job = mpirun(hosts, tmp_path, "--replicas", 2, until_terminated.__file__, folder, options=grace)
    going, *pids = job.stdout.readline().split()
    assert going == "going" and not until_terminated.has_checkpoint(folder)
    os.kill(job.pid if target == "mpirun" else int(pids[3]), signal.SIGTERM)
    errors = job.communicate(timeout=150)[1]
    assert job.returncode != 0 and until_terminated.has_checkpoint(folder), errors
