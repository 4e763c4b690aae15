"""SIGTERM writes a checkpoint, whichever processes get it."""

import json
import multiprocessing
import os
import signal
import subprocess
import sys
import time

import numpy as np
import pytest
from by_hand import Commands
from clusters import eventually, is_running

import replica

SCRIPT = """
import itertools, signal, sys, threading
import numpy as np
import replica

folder, case, *cluster = sys.argv[1:]
client = replica.connect(cluster[0], keys=cluster[1]) if cluster else replica.local_cluster(2)
pids = [device.pid for device in client.devices]

def announce():
    print(*pids, flush=True)

def block(*_):
    if case == "another thread":  # is given the signal, as this one blocks it
        signal.pthread_sigmask(signal.SIG_BLOCK, [signal.SIGTERM])
    try:
        announce()
        threading.Event().wait()
    finally:
        signal.pthread_sigmask(signal.SIG_UNBLOCK, [signal.SIGTERM])

def batches():
    yield from [np.ones(2, int)] * 7
    if case != "on_epoch":
        block()

if case == "own handler":
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(3))
options = {"on_epoch": block} if case == "on_epoch" else {}
data = replica.Dataset(batches, epochs=2)
if case == "running":
    data = replica.Dataset(np.ones(14, int), 2, epochs=None)
    options = {"callback": lambda step, _: step == 7 and announce()}
step = lambda n, rows, mask: (n + replica.psum(rows.sum()), None)
client.run_steps(step, 0, data, checkpoint=folder, **options)
"""


def saved_steps(folder):
    """Those of the latest checkpoint, whose state must be the one for that many."""
    from safetensors.numpy import load_file

    steps = {json.loads(x.read_text())["position"]["step"]: x for x in folder.glob("*/*.json")}
    assert load_file(steps[max(steps)].with_name("state.safetensors"))["state"] == 2 * max(steps)
    return max(steps)


def terminated(folder, case, *cluster, with_workers=False, others=()):
    command = [sys.executable, "-c", SCRIPT, folder, case, *cluster]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as script:
        try:
            workers = list(map(int, script.stdout.readline().split()))
            script.send_signal(signal.SIGSTOP)  # so that all have it by the time that it acts
            for pid in *others, *workers * with_workers, script.pid:
                os.kill(pid, signal.SIGTERM)
            script.send_signal(signal.SIGCONT)
            status = script.wait(60)
        finally:
            script.kill()
    eventually(lambda: not any(map(is_running, workers)))
    return status


@pytest.mark.parametrize("with_workers", [False, True])
def test_a_run_is_saved_and_the_process_ends_as_terminated(tmp_path, with_workers):
    assert terminated(tmp_path, "running", with_workers=with_workers) == -signal.SIGTERM
    assert saved_steps(tmp_path) > 7


@pytest.mark.parametrize(
    ("case", "status"),
    [
        *((case, -signal.SIGTERM) for case in ("source", "on_epoch", "another thread")),
        ("own handler", 3),
    ],
)
def test_the_users_code_is_not_waited_for(tmp_path, case, status):
    assert terminated(tmp_path, case) == status
    assert saved_steps(tmp_path) in ([7] if case == "on_epoch" else range(1, 8))  # of those sent


def test_a_forked_child_does_not_hold_the_signal_back(tmp_path):
    context, codes = multiprocessing.get_context("fork"), []

    def callback(step, _):
        is_ready = context.Event()
        (child := context.Process(target=lambda: (is_ready.set(), time.sleep(99)))).start()
        is_ready.wait(60)
        child.terminate()
        child.join(60)
        codes.append(child.exitcode)

    with replica.local_cluster(1) as client:
        client.run_steps(lambda n, *_: (n + 1, None), 0, 1, callback=callback, checkpoint=tmp_path)
    assert codes == [-signal.SIGTERM]


@pytest.mark.slow
def test_a_cluster_started_by_hand_outlives_the_checkpoint(tmp_path):
    with Commands(tmp_path) as commands:
        server = commands.serve("--replicas", 2)
        workers = [commands.worker(host) for host in "ab"]
        cluster, run = (commands.address, commands.keys), tmp_path / "run"
        status = terminated(run, "running", *cluster, with_workers=True, others=[server.pid])
        assert (status, server.wait(60)) == (-signal.SIGTERM, 0)
        assert [worker.wait(60) for worker in workers] == [-signal.SIGTERM] * 2
    assert saved_steps(run) > 7


def test_a_run_goes_on_if_only_a_worker_ends_or_the_programs_handler_returns(tmp_path):
    seen = []
    with replica.local_cluster(2) as client:
        worker = client.devices[1].pid

        def callback(step, _):
            if step == 3:
                os.kill(os.getpid(), signal.SIGTERM)
            elif len(seen) == 1:
                os.kill(worker, signal.SIGTERM)
                seen.append(step)
            return not is_running(worker)

        def handler(*_):
            seen.append(saved_steps(tmp_path))

        previous = signal.signal(signal.SIGTERM, handler)
        try:
            data = replica.Dataset(np.ones(14, int), 2, epochs=None)
            step = lambda n, rows, mask: (n + replica.psum(rows.sum()), None)  # noqa: E731
            total, _ = client.run_steps(step, 0, data, callback=callback, checkpoint=tmp_path)
        finally:
            assert signal.signal(signal.SIGTERM, previous) is handler
    assert 3 < seen[0] <= seen[1] < saved_steps(tmp_path) == total // 2
