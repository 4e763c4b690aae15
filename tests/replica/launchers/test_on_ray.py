"""`ray_cluster` on a real Ray of two nodes, which starts only on a test host."""

import importlib.util
import json
import os
import sys
import tempfile
from pathlib import Path

import jax_devices
import migrating
import namespaces
import pytest
import travelling
from needs import need

import replica

pytestmark = pytest.mark.slow


def test_a_strategy_for_a_group_that_exists_is_refused():
    with pytest.raises(replica.InvalidArgumentError, match="whose own strategy holds"):
        replica.ray_cluster(2, placement_group=object(), strategy="SPREAD")


@pytest.mark.timeout(600)
def test_training_keeps_its_bits_as_a_worker_is_killed_a_node_is_lost_and_another_comes():
    need(not namespaces.why_not(), namespaces.why_not())
    need(importlib.util.find_spec("ray"), "needs Ray")
    script = Path(travelling.__file__).with_name("ray_nodes.py")
    # Ray's sockets lie in this folder, so its path must be short.
    with tempfile.TemporaryDirectory(dir="/tmp") as home, namespaces.hosts(1) as [host]:
        # Without this file, a head node asks cloud metadata services where it is.
        Path(home, "ray_bootstrap_config.yaml").write_text("{}")
        environment = {
            **os.environ,
            "HOME": home,
            "REPLICA_SPARE_SECONDS": "1",
            "RAY_TMPDIR": home,
            "RAY_USAGE_STATS_ENABLED": "0",
            "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
            "RAY_ENABLE_AUTO_CONNECT": "0",
            "RAY_worker_niceness": "0",  # or other tests would starve its actors
        }
        environment.pop("RAY_ADDRESS", None)
        output = host.run([sys.executable, script], timeout=540, env=environment)
        seen = json.loads(Path(home, "seen.json").read_text())
    assert "no running Ray" in seen["without Ray"]
    assert "did not place 9 workers" in seen["too large"]
    first, second = seen["rosters"]
    assert first[0][0] == first[1][0] != first[2][0]  # neighbours share a node
    assert [a == b for a, b in zip(first, second)] == [False, True, True]
    assert seen["digest"] == travelling.trained_on_one_host(3)
    assert seen["shards"]
    (head, _, doomed), crowded, (*kept, new) = seen["hosts"]
    assert crowded == [head] * 3 and kept == [head] * 2 and new not in (head, doomed)
    digest, last_step = seen["moved"]
    assert digest == migrating.undisturbed(3, last_step)
    assert seen["jax"] == jax_devices.EXPECTED
    assert seen["groups"] == ["REMOVED"] * 3
    assert "2 replicas on host0/" in output and "loss " in output  # from deploy/train.py
