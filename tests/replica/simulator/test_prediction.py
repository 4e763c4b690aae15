"""Predictions against hand arithmetic and the simulated cluster, from Python and the command."""

import json
from dataclasses import replace

import numpy as np
import pytest

import replica
from replica import Topology
from replica.cli import main

WIRE = Topology(hosts=64, latency=0, bandwidth="1MB/s", encryption="none", message_time=0)
MEGABYTE = np.ones(250_000, np.float32)
# Headers and acknowledgements add 7% to the payload, and TCP leaves some of a link unused.
ALONE, SHARED = (pytest.approx(1.07 / use, abs=0.02) for use in (0.94, 0.87))

HLO = """HloModule sums
add { a = f32[] parameter(0)  b = f32[] parameter(1)  ROOT c = f32[] add(a, b) }
ENTRY main {
  x = f32[1000] parameter(0)
  ROOT y = f32[1000] all-reduce(x), replica_groups={}, to_apply=add
}
"""


def seconds(function, topology, replicas, *arguments):
    [prediction] = replica.simulate(function, *arguments, topology=topology, replicas=replicas)
    return prediction.communication_seconds


def test_a_large_all_reduce_is_bound_by_each_link_or_by_the_uplink_or_by_encryption():
    assert seconds(replica.psum, WIRE, 2, MEGABYTE) == ALONE
    assert seconds(replica.psum, WIRE, 8, MEGABYTE) / (2 * 7 / 8) == SHARED
    racked = replace(WIRE, hosts_per_rack=4, oversubscription=4)  # 16 eighths cross, twice
    assert seconds(replica.psum, racked, 8, MEGABYTE) / 4 == SHARED
    encrypted = replace(WIRE, bandwidth="1TB/s", encryption="1MB/s")  # it sends and receives
    assert seconds(replica.psum, encrypted, 2, MEGABYTE) == pytest.approx(2, rel=0.01)


def test_groups_that_cross_one_uplink_share_it():
    def in_pairs(x):
        return replica.psum(x, groups=[[0, 2], [1, 3]])

    racked = replace(WIRE, hosts_per_rack=2, oversubscription=2)
    assert seconds(in_pairs, racked, 4, MEGABYTE) / 2 == ALONE


def test_loops_count_by_their_trips():
    def function(limit):
        return replica.while_loop(
            lambda n: n < limit, lambda n: n + replica.psum(n * 0 + 1), limit * 0
        )

    far = replace(WIRE, latency="1s")
    assert seconds(function, far, 3, np.int32(21)) == pytest.approx(7, rel=0.01)


@pytest.mark.parametrize(
    "count",
    [
        lambda one: replica.all_gather(one).sum(),
        lambda one: replica.reduce_scatter(one * np.ones(7, np.int32)).sum(),
        lambda one: replica.all_to_all(one * np.ones(7, np.int32)).sum(),
        lambda one: 7 * replica.ppermute(one, [(1, 0)]),
    ],
)
def test_peers_are_taken_to_hold_the_same_data(count):
    def function(one):
        total = count(one)
        return replica.while_loop(lambda n: n < total, lambda n: replica.pmax(n + 1), one * 0)

    far = replace(WIRE, latency="1s")
    assert seconds(function, far, 7, np.int32(1)) == pytest.approx(1 + 7, rel=0.01)


def test_streamed_arguments_can_starve_the_replicas():
    one, five = replica.simulate(np.sum, MEGABYTE, topology=WIRE, replicas=[1, 5], fed=[0])
    assert (five.bound, five.seconds) == ("input", pytest.approx(4 * 1514 / 1448 / 0.87, 0.01))
    assert five.efficiency < 0.01 and one.communication_seconds == 0


def test_input_and_collectives_take_turns_on_the_clients_link():
    def step(w, x, mask):
        return replica.psum(w + x[0, 0]), None

    arguments = step, MEGABYTE, MEGABYTE.reshape(500, 500), np.ones(500, bool)
    [resident] = replica.simulate(*arguments, topology=WIRE, replicas=8, fed=[])
    [streamed] = forecast = replica.simulate(*arguments, topology=WIRE, replicas=8)
    assert (resident.bound, resident.input_wait_seconds) == ("bandwidth", 0)
    assert (streamed.bound, "batch and mask" in forecast.notes[-1]) == ("input", True)
    assert streamed.seconds - resident.seconds == pytest.approx(7 * 1514 / 1448 / 0.87, 0.01)


def test_arguments_that_may_be_input_are_not_left_out_in_silence():
    def notes(function):
        return " ".join(replica.simulate(function, MEGABYTE, topology=WIRE, replicas=5).notes)

    assert "976.6 KiB that a call does not return are streamed, it takes 4.8" in notes(np.sum)
    assert "streamed" not in notes(replica.psum)


def test_the_bound_is_the_resource_that_is_slow():
    def predicted(function, topology):
        return replica.simulate(function, MEGABYTE, topology=topology, replicas=4)[0]

    fast = replace(WIRE, bandwidth="1TB/s")
    assert predicted(replica.psum, replace(fast, message_time="1s")).bound == "messages"
    assert predicted(replica.psum, replace(fast, latency="1s")).bound == "latency"
    assert predicted(replica.psum, replace(fast, memory_bandwidth="1MB/s")).bound == "memory"


def test_replicas_on_a_host_share_its_memory_bandwidth():
    x = np.ones(10_000_000, np.float32)  # 80 MB to move, less what a cache holds
    rates = {"memory_bandwidth": "1TB/s", "host_memory_bandwidth": "8MB/s"}
    host = Topology(hosts=1, devices_per_host=8, **rates)
    two, eight = replica.simulate(np.negative, x, topology=host, replicas=[2, 8])
    assert (eight.bound, eight.seconds) == ("memory", pytest.approx(80, rel=0.1))
    assert two.seconds == pytest.approx(eight.seconds / 4, rel=0.05)


def test_every_figure_lies_in_its_range():
    [prediction] = replica.simulate(replica.psum, MEGABYTE, topology=WIRE, replicas=4, fed=[0])
    assert len(prediction.ranges) == 5
    for name, (low, high) in prediction.ranges.items():
        assert low <= getattr(prediction, name) <= high and low < high


def test_a_prediction_agrees_with_the_simulated_cluster():
    topology = Topology(hosts=3, devices_per_host=2, hosts_per_rack=2, oversubscription=8)
    module, x = replica.parse_hlo(HLO.replace("1000", "250000")), MEGABYTE
    with replica.simulated_cluster(topology) as client:
        simulated = client.execute(module, [x]).profile.nanoseconds / 1e9
    assert seconds(module, topology, 6, x) == pytest.approx(simulated, rel=0.02)


def test_jax_functions_are_predicted_like_numpy_ones():
    jax = pytest.importorskip("jax")
    [prediction] = replica.simulate(
        lambda p: jax.lax.psum(p["w"], "i"),
        {"w": MEGABYTE},
        topology=WIRE,
        replicas=8,
        axis_name="i",
    )
    assert prediction.communication_seconds == seconds(replica.psum, WIRE, 8, MEGABYTE)
    with pytest.raises(replica.InvalidArgumentError, match="only with the name of its axis"):
        seconds(lambda x: jax.lax.psum(x, "i"), WIRE, 2, MEGABYTE)


@pytest.fixture
def command(tmp_path, capsys):
    def run(text, *options):
        (tmp_path / "f.hlo").write_text(text)
        (tmp_path / "t.toml").write_text('hosts = 8\n[link]\nlatency = "9s"\nbandwidth = "1 Gbps"')
        files = str(tmp_path / "f.hlo"), "--topology", str(tmp_path / "t.toml")
        return main(["simulate", *files, *options]), *capsys.readouterr()

    return run


def test_the_command_prints_a_table_json_and_a_plot(command, tmp_path):
    status, out, _ = command(HLO, "--replicas", "2,8", "--json")
    two, eight = json.loads(out)
    assert (status, two["replicas"], eight["replicas"], two["bound"]) == (0, 2, 8, "latency")
    assert two["seconds"] == pytest.approx(two["compute_seconds"] + two["communication_seconds"])
    assert 9 < two["communication_seconds"] < eight["communication_seconds"] < 45
    _, out, _ = command(HLO, "--plot", str(tmp_path / "plot.svg"))
    assert [line.split()[0] for line in out.splitlines()] == ["replicas", "1", "2", "4", "8"]
    assert "predicted step time" in (tmp_path / "plot.svg").read_text()


def test_the_command_says_when_the_count_is_fixed_or_too_large(command):
    fixed = HLO.replace("groups={}", "groups={{0,1}}")
    status, out, err = command(fixed, "--json")
    assert (status, len(json.loads(out))) == (0, 1) and "fix the replica count at 2" in err
    status, _, err = command(fixed, "--replicas", "2,8")
    assert status == 1 and "fix the replica count at 2, so it cannot run on 8" in err
    assert "write replica_groups={}" in err
    status, _, err = command(HLO, "--replicas", "16")
    assert status == 1 and "set hosts = 16" in err


def test_a_file_from_jax_is_not_said_to_be_freed_by_its_groups_alone(command):
    sharded = HLO.replace("sums", "sums, is_scheduled=true, num_partitions=2")
    status, _, err = command(sharded, "--replicas", "8")
    assert status == 1 and "lower it again on each number of devices" in err


def test_a_comma_between_thousands_is_not_read_as_two_counts(command, capsys):
    with pytest.raises(SystemExit):
        command(HLO, "--replicas", "1,004")
    assert "such as 2,8,1024, got '1,004'" in capsys.readouterr().err
