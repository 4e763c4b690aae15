"""Starts Ray's nodes, and trains on them through the loss of a worker and of a node."""

import functools
import json
import os
import runpy
import signal
import sys
from pathlib import Path

import jax_devices
import migrating
import namespaces
import travelling
from clusters import eventually

import replica
from replica.api import core_of


def check_isolation():
    """Ray may start only where it can reach nothing, and has no reason to try."""
    assert not namespaces.has_route_out()
    assert (Path.home() / "ray_bootstrap_config.yaml").read_text() == "{}"
    assert os.environ["RAY_USAGE_STATS_ENABLED"] == "0"
    assert os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] == "0"


def refusal(*arguments, **options):
    try:
        replica.ray_cluster(*arguments, **options).close()
    except replica.ReplicaError as error:
        return str(error)


def main():
    check_isolation()
    import ray
    from ray.cluster_utils import Cluster

    seen = {"without Ray": refusal(1), "hosts": [], "rosters": []}
    small = {"object_store_memory": 80 << 20}
    watchful = {"health_check_initial_delay_ms": 0, "health_check_period_ms": 300}
    head = {"num_cpus": 2, "include_dashboard": False, "_system_config": watchful, **small}
    nodes = Cluster(initialize_head=True, head_node_args=head)
    doomed = nodes.add_node(num_cpus=1, **small)
    ray.init(address=nodes.address)
    seen["too large"] = refusal(9, timeout=0.2)

    changes = [lambda: nodes.remove_node(doomed), lambda: nodes.add_node(num_cpus=1, **small)]

    def change_nodes(hosts):
        seen["hosts"].append(hosts)
        if changes:
            changes.pop(0)()

    with replica.ray_cluster(3, timeout=150) as client:
        pid = client.devices[0].pid
        seen["rosters"].append([(device.host, device.pid) for device in client.devices])
        kill = functools.partial(os.kill, pid, signal.SIGKILL)
        seen["digest"] = travelling.trained(client, Path.home() / "killed", kill)
        seen["rosters"].append([(device.host, device.pid) for device in client.devices])
        seen["shards"] = travelling.doubles_shards(client)
        watch = migrating.Watch(client, change_nodes, lambda: len(seen["hosts"]) == 3)
        seen["moved"] = migrating.trained(client, watch, Path.home() / "moved"), watch.step
        seen["jax"] = jax_devices.run(client)
        pid = client.devices[0].pid
        for actor in list(core_of(client).session.link._launcher._actors.values()):
            ray.kill(actor)  # which Ray itself does not start again
        eventually(lambda: client.devices[0].pid != pid, 150)
    sys.argv[1:] = ["--ray", "2"]
    runpy.run_path(Path(__file__).parents[2] / "deploy" / "train.py", run_name="__main__")
    eventually(lambda: ray.available_resources().get("CPU") == 3)
    seen["groups"] = [group["state"] for group in ray.util.placement_group_table().values()]
    (Path.home() / "seen.json").write_text(json.dumps(seen))
    ray.shutdown()
    nodes.shutdown()


if __name__ == "__main__":
    main()
