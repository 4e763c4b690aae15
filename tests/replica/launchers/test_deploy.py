"""The files in deploy/: the batch script on a real Slurm of one node, and the manifest's pods."""

import importlib.util
import os
import re
import shutil
import sys
from pathlib import Path

import namespaces
from needs import need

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
ProctrackType=proctrack/linuxproc
MailProg=/bin/true
MessageTimeout=60
SchedulerParameters=sched_interval=1,batch_sched_delay=0
StateSaveLocation={folder}/state
SlurmdSpoolDir={folder}/spool
SlurmctldPidFile={folder}/slurmctld.pid
SlurmdPidFile={folder}/slurmd.pid
"""


def test_the_batch_script_trains_under_slurm(tmp_path_factory):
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
        options = ["--nodes=1", "--wait", "--output", folder / "output"]
        job = host.start(["sbatch", *options, "deploy/train.sbatch"], env=environment, cwd=ROOT)
        status, output = job.wait(170), (folder / "output").read_text()
    assert status == 0 and "2 replicas on host0" in output, output
    first, last = map(float, re.search(r"loss (\S+) -> (\S+)", output).groups())
    assert last < first / 4


def test_the_manifests_pods_fit_the_kubernetes_schema():
    need(importlib.util.find_spec("kubernetes_validate"), "needs kubernetes-validate")
    import kubernetes_validate
    import yaml

    cluster = yaml.safe_load((ROOT / "deploy/kuberay.yaml").read_text())["spec"]["rayClusterSpec"]
    for group in (cluster["headGroupSpec"], *cluster["workerGroupSpecs"]):
        pod = {"apiVersion": "v1", "kind": "Pod", "metadata": {"name": "pod"}, **group["template"]}
        kubernetes_validate.validate(pod, kubernetes_validate.latest_version(), strict=True)
