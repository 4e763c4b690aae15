"""The files in deploy/: the batch script on a real Slurm of one node, and the manifest's pods."""

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import namespaces
import pytest
import until_terminated
from clusters import eventually
from needs import need

pytestmark = pytest.mark.slow

ROOT = Path(__file__).parents[3]
SLURM_CONF = """
ClusterName=test
SlurmctldHost={host.name}({host.ip})
NodeName={host.name} NodeAddr={host.ip} CPUs=2
PartitionName=all Nodes=ALL Default=YES
SlurmdParameters=config_overrides
SlurmUser=root
AuthType=auth/none
CredType=cred/none
TaskPlugin=task/affinity
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MessageTimeout=60
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
"""


@pytest.fixture
def slurm(tmp_path_factory):
    """A folder, and a function that starts one of Slurm's commands on the node."""
    need(not namespaces.why_not(), namespaces.why_not())
    need(all(map(shutil.which, ("slurmctld", "slurmd", "sbatch"))), "needs Slurm")
    need(importlib.util.find_spec("mpi4py"), "needs mpi4py")
    folder = tmp_path_factory.mktemp("s")  # short, for its sockets
    environment = {
        **os.environ,
        "SLURM_CONF": str(folder / "slurm.conf"),
        "PATH": os.pathsep.join((os.path.dirname(sys.executable), os.environ["PATH"])),
        "CHECKPOINT": str(folder / "checkpoint"),
    }
    with namespaces.hosts(1) as [host]:
        (folder / "slurm.conf").write_text(SLURM_CONF.format(host=host, folder=folder))
        (folder / "cgroup.conf").write_text("CgroupPlugin=cgroup/v1\n")  # v2 would want systemd
        for daemon in ("slurmctld", "slurmd"):
            host.start([daemon, "-D"], env=environment)
        yield folder, lambda *command, cwd=ROOT: host.start(command, env=environment, cwd=cwd)


def test_the_batch_script_trains_under_slurm(slurm):
    folder, start = slurm
    (log := folder / "output").write_text("before it was requeued\n")
    job = start("sbatch", "--nodes=1", "--wait", "--output", log, "deploy/train.sbatch")
    status, output = job.wait(170), log.read_text()
    assert output.startswith("before it was requeued")
    assert status == 0 and "2 replicas on host0" in output, output
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < first / 4


def test_a_job_that_slurm_ends_writes_a_checkpoint(slurm):
    folder, start = slurm
    (folder / "deploy").mkdir()
    shutil.copy(until_terminated.__file__, folder / "deploy/train.py")
    (log := folder / "output").touch()
    options = ["--nodes=1", "--wait", "--output", log]
    job = start("sbatch", *options, ROOT / "deploy/train.sbatch", cwd=folder)
    eventually(lambda: "going" in log.read_text() or job.poll() is not None, 170)
    assert not until_terminated.has_checkpoint(folder / "checkpoint")
    assert start("scancel", 1).wait(60) == 0
    job.wait(170)
    eventually(lambda: until_terminated.has_checkpoint(folder / "checkpoint"))


def test_the_manifests_pods_fit_the_kubernetes_schema_and_keep_the_checkpoint_on_a_volume():
    need(importlib.util.find_spec("kubernetes_validate"), "needs kubernetes-validate")
    import kubernetes_validate
    import yaml

    claim, job = yaml.safe_load_all((ROOT / "deploy/kuberay.yaml").read_text())
    kubernetes_validate.validate(claim, kubernetes_validate.latest_version(), strict=True)
    cluster = job["spec"]["rayClusterSpec"]
    head = cluster["headGroupSpec"]["template"]["spec"]
    [volume], [mount] = head["volumes"], head["containers"][0]["volumeMounts"]
    assert volume["persistentVolumeClaim"]["claimName"] == claim["metadata"]["name"]
    assert mount["name"] == volume["name"]
    assert f"--checkpoint {mount['mountPath']}/" in job["spec"]["entrypoint"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)
