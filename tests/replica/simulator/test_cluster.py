"""A simulated cluster is an ordinary client, and gives a real cluster's bits."""

import concurrent.futures
import re
import threading
from pathlib import Path

import numpy as np
import pytest
from clusters import COUNT, SCALAR, VECTOR, assert_same, built, on_replica, repeated
from evaluation import evaluate_replicas

import replica
from replica import Topology
from replica.frontend.tracer.tracing import trace

TOPOLOGY = Topology(hosts=2, devices_per_host=2, jitter="10us")


@pytest.fixture
def client():
    with replica.simulated_cluster(TOPOLOGY, replicas=2) as client:
        yield client


def every_collective(small, large):
    count = replica.replica_count()
    halves = [list(range(count))[::-2], list(range(count))[-2::-2]]
    return (
        replica.psum(small),
        replica.psum(large * replica.psum(small)[0]),
        replica.pmax(small, groups=halves),
        replica.all_gather(small),
        replica.reduce_scatter(large[: 7 * count]),
        replica.all_to_all(large[:count], 0, 0),
        replica.ppermute(small, [(0, count - 1), (count - 1, 1)]),
    )


def shards(count):
    normal = np.random.default_rng(0).standard_normal
    return normal((count, 9), np.float32), normal((count, 20_001), np.float32)


@pytest.mark.parametrize(("hosts", "devices_per_host"), [(1, 6), (6, 1), (2, 3)])
def test_collectives_give_the_evaluators_bits_wherever_the_replicas_are(hosts, devices_per_host):
    rows = list(zip(*shards(6)))
    computation = trace(every_collective, *rows[0], replicas=6).computation
    topology = Topology(hosts=hosts, devices_per_host=devices_per_host)
    with replica.simulated_cluster(topology) as client:
        result = client.execute(computation, list(map(client.transfer_to_replicas, shards(6))))
        for r, expected in enumerate(evaluate_replicas(computation, rows)):
            assert_same(client.transfer(result, r), expected)


def test_sums_flush_subnormals_when_the_program_does(client):
    total, tiny = built(lambda b, x: b.all_reduce(x), VECTOR), np.full(4, 1e-40, np.float32)
    flushing = client.compile(total, options=replica.CompileOptions(flush_subnormals=True))
    assert not client.execute_and_transfer(flushing, [tiny]).any()
    assert_same(client.execute_and_transfer(total, [tiny]), tiny + tiny)


def test_devices_and_their_queues_do_not_use_up_the_memory_mappings():
    """Linux allows a process 65,530, which is 16 for each replica of the largest cluster."""

    def mappings():
        return len(Path("/proc/self/maps").read_text().splitlines())

    with replica.simulated_cluster(Topology(hosts=64, devices_per_host=2)) as client:
        channels = [client.create_device_to_host_channel_handle() for _ in range(8)]
        program = client.compile(built(lambda b, x: [b.send(x, c) for c in channels] and x, COUNT))
        before = mappings()
        client.execute(program, [np.int32(7)])
        assert mappings() - before < 4 * client.replicas
        assert client.receive_from_device(channels[-1], replica=127) == 7


def summing():
    return built(lambda b: b.outfeed(b.all_reduce(b.infeed(VECTOR))) and None)


def test_feeds_work_and_a_wrong_shape_loses_nothing(client):
    run = client.execute_async(summing())
    for r in range(2):
        client.transfer_to_infeed(np.full(4, r + 1, np.float32), replica=r)
    with pytest.raises(replica.InvalidArgumentError, match="still there"):
        client.transfer_from_outfeed(SCALAR, replica=1)
    assert client.transfer_from_outfeed(replica=1).tolist() == [3] * 4
    run.result()
    client.transfer_to_infeed(np.float32(1), replica=1)
    with pytest.raises(replica.InvalidArgumentError, match=r"replica 1.*expected f32\[4\]"):
        client.execute(summing())
    client.reset_device()
    client.close_infeed()
    with pytest.raises(replica.FailedPreconditionError, match="closed and empty"):
        client.execute(summing())


def test_a_full_queue_holds_the_client_back_for_virtual_time(client):
    value, start = np.zeros(9 << 20, np.uint8), client.now
    for _ in range(2):  # a queue holds two values of any size
        client.transfer_to_infeed(value)
    with pytest.raises(replica.DeadlineExceededError, match=r"had no room within 0\.05 s"):
        client.transfer_to_infeed(value, timeout=0.05)
    assert client.now - start == pytest.approx(0.05)


def test_a_loop_of_feeds_keeps_their_order_and_counts_its_steps(client):
    pair, values = replica.Shape.tuple_of(COUNT, VECTOR), np.arange(2400, dtype=np.float32)

    def echo(b, trip):
        b.outfeed(b.tuple([trip, b.infeed(VECTOR)]))

    for value in values.reshape(600, 4):  # several batches' worth, each way
        client.transfer_to_infeed(value)
    with pytest.raises(replica.DeadlineExceededError, match=r"replica 0 .* infeed.* step 601\b"):
        client.execute(repeated(echo), timeout=0.05)
    trips, echoed = zip(*(client.transfer_from_outfeed(pair) for _ in range(600)))
    assert list(trips) == list(range(600))
    assert_same(np.concatenate(echoed), values)


def test_each_outfeed_keeps_its_own_shape_and_layout(client):
    x = np.arange(6, dtype=np.float32).reshape(2, 3)
    shapes = [replica.Shape(x.dtype, x.shape, layout) for layout in ((1, 0), (0, 1))]

    def program(b, matrix):
        for shape in shapes * 2:
            b.outfeed(matrix, shape)
        b.outfeed(b.tuple([]))

    client.execute(built(program, shapes[0]), [x])
    taken = [client.transfer_from_outfeed() for _ in range(4)]
    assert [value.flags.f_contiguous for value in taken] == [False, True] * 2
    assert all(np.array_equal(value, x) for value in taken)
    assert client.transfer_from_outfeed() == ()


def test_a_channel_between_hosts_takes_its_bytes_time():
    value = np.arange(250_000, dtype=np.float32)
    topology = Topology(hosts=2, bandwidth="1MB/s")
    with replica.simulated_cluster(topology, replicas=1) as client:
        channel, (first, second) = client.create_channel_handle(), client.get_device_handles(2)
        shape = replica.Shape(np.float32, value.shape)
        sender = built(lambda b, x: b.send(x, channel) and None, shape)
        receiver = built(lambda b: b.recv(shape, channel))
        result = client.execute(
            [
                replica.ComputationInstance(receiver, (), second),
                replica.ComputationInstance(sender, [value], first),
            ]
        )
        framed = 1514 / 1448 / 0.94  # TCP fills 94% of a link
        assert result.profile.nanoseconds / 1e9 == pytest.approx(framed, rel=0.01)
        assert_same(client.transfer(result), value)


def test_a_skipped_collective_is_proved_a_deadlock_and_the_cluster_goes_on(client):
    with pytest.raises(replica.DeadlockError, match=r"replica 0 .* for replica 1 in all-reduce"):
        client.execute(on_replica(0, lambda b, x: b.all_reduce(x), lambda b, x: x))
    assert client.execute_and_transfer(built(lambda b: b.all_reduce(b.constant(np.int32(2))))) == 4


def test_every_replica_at_a_mismatch_names_a_peer_at_the_other_collective():
    program = on_replica(2, lambda b, x: b.all_reduce(x, "maximum"), lambda b, x: b.all_reduce(x))
    with replica.simulated_cluster(Topology(hosts=4)) as client:
        with pytest.raises(replica.DeadlockError, match=r"^replica 0: .*mismatched") as error:
            client.execute(program)
    assert re.findall(r"waits for replica (\d)", str(error.value)) == ["2", "2", "0", "2"]


def test_a_group_that_is_ahead_of_another_is_no_mismatch():
    def function(x):
        return replica.psum(replica.psum(x, groups=[[0, 1], [2, 3]]))

    faults = [replica.SlowReplica(3, factor=1e6)]
    with replica.simulated_cluster(Topology(hosts=4), faults=faults) as client:
        sums = client.pmap(lambda x: function(np.abs(x)))(np.float32([1, 2, 3, 4]))
    assert sums.tolist() == [20] * 4


def test_a_long_loop_is_suspended_to_answer_probes_and_then_goes_on(client):
    run = client.execute_async(repeated(lambda b, trip: None, 5_000_000))
    assert client.status().devices[1].activity == "computing"
    assert client.transfer(run.result(), 1) == 5_000_000


def test_a_loop_that_never_ends_meets_its_timeout(client):
    with pytest.raises(replica.DeadlineExceededError, match=r"replica 1 .* is computing"):
        client.execute(repeated(lambda b, trip: None), timeout=0.001)
    assert client.now < 0.01


def test_other_threads_may_feed_and_wait(client):
    run = client.execute_async(summing())
    feeds = [
        threading.Timer(0.05, client.transfer_to_infeed, [np.ones(4, np.float32), r])
        for r in (0, 1)
    ]
    for feed in feeds:
        feed.start()
    assert concurrent.futures.wait([run], timeout=60).done == {run}
    assert client.transfer_from_outfeed().tolist() == [2] * 4
    for feed in feeds:
        feed.join()


def test_programs_call_back_into_python(client):
    jax = pytest.importorskip("jax")

    def function(x):
        return jax.lax.psum(jax.pure_callback(np.negative, x, x), "i")

    mapped = replica.jax.pmap(function, "i", client=client)
    for _ in range(2):
        assert np.asarray(mapped(np.float32([1, 2]))).tolist() == [-3, -3]


def test_bad_arguments_are_named(tmp_path):
    with pytest.raises(replica.NotFoundError, match=r"absent\.toml"):
        replica.simulated_cluster(tmp_path / "absent.toml")
    with pytest.raises(replica.ResourceExhaustedError, match="5 replicas"):
        replica.simulated_cluster(TOPOLOGY, replicas=5)
    for fault, message in [
        (replica.Crash(4), r"Crash.replica must be an integer in \[0, 4\)"),
        (replica.Pause(at="5"), "Pause.at = '5' has no unit"),
        (replica.SlowLink(factor=0.5), "how many times slower"),
        ("crash", "must be a list of Crash"),
    ]:
        with pytest.raises(replica.InvalidArgumentError, match=message):
            replica.simulated_cluster(TOPOLOGY, faults=[fault])


def test_simulated_workers_log_with_their_device_and_the_virtual_time(caplog):
    b = replica.Builder("one")
    with caplog.at_level("DEBUG", "replica.worker"):
        with replica.simulated_cluster(replica.Topology(hosts=2, latency="1s")) as client:
            client.execute(b.build(b.constant(np.float32(1))))
    said = [text.split(" s: replica 1: ") for text in caplog.messages if "s: replica 1" in text]
    expected = ["loaded one into slot 0", "starting run 1", "the run has ended: OK after 1 ns"]
    assert [text for _, text in said][:3] == expected
    assert float(said[1][0].removeprefix("at ")) >= float(said[0][0].removeprefix("at ")) + 2
