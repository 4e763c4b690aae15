import logging
import re
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from clusters import COUNT, SCALAR, VECTOR, assert_same, built, eventually, repeated

import replica
from replica import DeadlineExceededError, FailedPreconditionError, InvalidArgumentError, Shape
from transport.messages import wire

ONES = np.ones(4, np.float32)


def echo(shape, times):
    return repeated(lambda b, trip: b.outfeed(b.infeed(shape)), times)


def test_each_replica_is_fed_its_own_shard(client):
    b = replica.Builder("sum_of_shards")
    total = b.all_reduce(b.infeed(replica.Shape(np.float32, (4,))))
    b.outfeed(total)
    run = client.execute_async(client.compile(b.build(total)))
    for r in range(2):
        client.transfer_to_infeed(np.full(4, r + 1, np.float32), replica=r)
    assert_same(client.transfer_from_outfeed(replica=1), 3 * ONES)
    assert_same(client.transfer(run.result()), 3 * ONES)


def test_leftovers_stay_for_the_next_run(client):
    take = client.compile(built(lambda b: b.infeed(COUNT)))
    for r in range(2):
        assert client.transfer_many_to_infeed(np.int32([1, 2, 3]) * (r + 1), r) == 3
    assert [client.transfer(client.execute(take), 1) for _ in range(3)] == [2, 4, 6]


def test_nested_tuples_empty_arrays_and_values_larger_than_the_ring_pass(client):
    value = (np.arange(5 << 20, dtype=np.int32), ((), np.zeros((0, 2), np.float16)), np.True_)
    shape = client.transfer_to_server(value).shape
    for r in range(2):
        client.transfer_to_infeed(value, r, timeout=10)
    client.execute(echo(shape, 1), timeout=20)
    assert_same(client.transfer_from_outfeed(shape, 1), value)


def test_an_output_of_several_fragments_arrives_whole(client):
    shape = Shape(np.int32, ((wire.MAX_PART_BYTES >> 2) + 3,))
    client.execute(built(lambda b: b.outfeed(b.tuple(b.iota(shape, 0), b.replica_id()))))
    counted, number = client.transfer_from_outfeed(replica=1)
    assert number == 1 and np.array_equal(counted, np.arange(shape.dims[0]))


def test_producers_never_interleave_within_a_tuple(client):
    pair = Shape.tuple_of(COUNT, Shape(np.int32, (33,)))
    run = client.execute_async(echo(pair, 40))

    def produce(first):
        for n in range(first, first + 10):
            for r in range(2):
                client.transfer_to_infeed((np.int32(n), np.full(33, n, np.int32)), r)

    with ThreadPoolExecutor(4) as pool:
        list(pool.map(produce, range(0, 40, 10)))
    numbers, rows = client.transfer_many_from_outfeed(pair, 40, at_least=40)
    assert sorted(numbers) == list(range(40))
    assert (rows == numbers[:, None]).all()
    run.result()


def test_a_full_queue_holds_the_producer_back(client):
    rows = np.zeros((40, 1 << 18), np.float32)
    taken = client.transfer_many_to_infeed(rows, timeout=0)
    assert 0 < taken < len(rows)
    with pytest.raises(
        DeadlineExceededError, match=r"infeed of replica 0 had no room within 0.05 s"
    ):
        client.transfer_to_infeed(rows[0], timeout=0.05)


def test_an_empty_outfeed_times_out(client):
    with pytest.raises(DeadlineExceededError, match="from the outfeed of replica 1 within 0 s"):
        client.transfer_from_outfeed(replica=1, timeout=0)
    assert client.transfer_many_from_outfeed(VECTOR, 5, timeout=0.01).shape == (0, 4)


def test_a_wrong_shape_loses_nothing(client):
    same_bytes = Shape(np.float32, (2, 2))
    for r in range(2):
        client.transfer_to_infeed(ONES, r)
    with pytest.raises(InvalidArgumentError, match=r"expected f32\[2,2\] from .*, got f32\[4\]"):
        client.execute(echo(same_bytes, 1))
    client.execute(echo(VECTOR, 1))
    with pytest.raises(InvalidArgumentError, match=r"replica 0: expected f32\[2,2\].* is f32\[4\]"):
        client.transfer_from_outfeed(same_bytes)
    assert_same(client.transfer_from_outfeed(VECTOR), ONES)


def test_a_closed_infeed_gives_what_it_holds_and_then_an_error(client):
    take = client.compile(built(lambda b: b.infeed(SCALAR)))
    for r in range(2):
        client.transfer_to_infeed(np.float32(7), r)
    client.close_infeed()
    with pytest.raises(FailedPreconditionError, match="replica 1: the infeed is closed"):
        client.transfer_to_infeed(np.float32(8), 1)
    assert client.execute_and_transfer(take) == 7
    with pytest.raises(FailedPreconditionError, match=r"infeed\.\d+ \(.*is closed and empty"):
        client.execute(take)


def test_an_outfeed_has_the_layout_of_the_program_or_of_the_reader(client):
    cube = np.arange(24, dtype=np.int8).reshape(2, 3, 4)
    shape = Shape(np.int8, cube.shape)
    client.execute(built(lambda b, x: b.outfeed(x, shape.with_layout((0, 1, 2))), shape), [cube])
    as_written = client.transfer_from_outfeed()
    as_asked = client.transfer_from_outfeed(shape.with_layout((1, 0, 2)), replica=1)
    assert (as_written.strides, as_asked.strides) == ((1, 2, 6), (3, 1, 6))
    assert_same((as_written, as_asked), (cube, cube))


def test_stacked_outputs_each_have_the_layout_of_the_reader(client):
    cube = np.arange(24, dtype=np.int8).reshape(2, 3, 4)
    shape = Shape(np.int8, cube.shape)
    client.execute(repeated(lambda b, trip: b.outfeed(b.constant(cube)), 2))
    stacked = client.transfer_many_from_outfeed(shape.with_layout((1, 0, 2)), 5)
    assert stacked.strides == (24, 3, 1, 6)
    assert_same(stacked, np.stack([cube, cube]))


def test_reset_cancels_runs_empties_queues_and_wakes_waiters(client, caplog):
    caplog.set_level(logging.DEBUG, "replica.queues")
    client.transfer_to_infeed(np.float32(1), 0)
    client.transfer_to_infeed(np.float32(1), 0)
    take = client.compile(built(lambda b: b.infeed(SCALAR)))
    runs = [client.execute_async(take) for _ in range(2)]
    with ThreadPoolExecutor(1) as pool:
        waiter = pool.submit(client.transfer_from_outfeed)
        eventually(lambda: "the outfeed of replica 0: waiting" in caplog.text)
        eventually(lambda: client.status().devices[1].waits_for == "infeed")
        client.reset_device()
        for outcome in (waiter, *runs):
            with pytest.raises(FailedPreconditionError, match="reset"):
                outcome.result()
    for r in range(2):
        client.transfer_to_infeed(np.float32(2), r)
    assert client.execute_and_transfer(take) == 2


def test_a_reader_hears_that_the_run_it_waits_for_has_failed(client):
    client.close_infeed(1)
    run = client.execute_async(echo(SCALAR, 1))
    for _ in range(2):  # while it runs, and afterwards
        with pytest.raises(FailedPreconditionError, match=r"replica 1.* closed and empty"):
            client.transfer_from_outfeed(replica=1)
    assert run.exception()
    with pytest.raises(DeadlineExceededError, match="; no program is running there"):
        client.transfer_from_outfeed(replica=1, timeout=0.6)


def test_a_timeout_on_a_queue_says_what_the_replicas_are_doing(client):
    client.execute_async(echo(SCALAR, 1))

    def says_so():  # on a busy machine a worker may miss a probe, and is then called silent
        with pytest.raises(DeadlineExceededError) as error:
            client.transfer_from_outfeed(timeout=0.1)
        return re.search(r"\n  replica 1 .* waits for its infeed queue", str(error.value))

    eventually(says_so)


def test_the_host_talks_to_each_replica_over_channels(client):
    down = client.create_host_to_device_channel_handle()
    up = client.create_device_to_host_channel_handle()
    client.send_to_device(ONES, down, 0)
    run = client.execute_async(built(lambda b: b.send(-b.recv(VECTOR, down), up)))
    client.send_to_device(2 * ONES, down, 1)
    assert_same(client.receive_from_device(up, replica=1), -2 * ONES)
    assert_same(client.receive_from_device(up, VECTOR), -ONES)
    run.result()
    with pytest.raises(InvalidArgumentError, match="host-to-device channel, got device-to-host"):
        client.send_to_device(ONES, up)
    with pytest.raises(InvalidArgumentError, match="device-to-host channel, got device-to-device"):
        client.receive_from_device(client.create_channel_handle())


def test_a_wrong_shape_from_the_host_is_named_though_a_device_once_had_that_channel(client):
    first, second = client.get_device_handles(2)
    between = client.create_channel_handle()
    sender = client.compile(built(lambda b: b.send(b.constant(ONES), between) and None))
    receiver = client.compile(built(lambda b: b.recv(VECTOR, between)))
    client.execute(sender, device=second)
    client.execute(receiver, device=first)
    kind = client.create_host_to_device_channel_handle().kind
    down = replica.ChannelHandle(between.number, kind)  # as HLO text may number its channels
    client.send_to_device(np.int32(1), down)
    with pytest.raises(InvalidArgumentError, match=r"expected f32\[4\] from .*, got s32\[\]"):
        client.execute(built(lambda b: b.recv(VECTOR, down)))


def test_misuse_names_what_was_expected(client):
    take_many = client.transfer_many_from_outfeed
    misuses = {
        r"in \[0, 2\), got 2": lambda: client.transfer_to_infeed(ONES, 2),
        r"in \[0, 2\), got -1": lambda: client.transfer_from_outfeed(replica=-1),
        r"in \[0, 2\), got 5": lambda: client.close_infeed(5),
        "expected a Shape or None, got 1": lambda: client.transfer_from_outfeed(1),
        r"member \[1\]: .* got 'x'": lambda: client.transfer_to_infeed((ONES, "x")),
        "timeout must be .* got nan": lambda: client.transfer_from_outfeed(timeout=float("nan")),
        "share a leading axis": lambda: client.transfer_many_to_infeed((ONES, ONES[:2])),
        r"at_least .* \[0, 2\), got 2": lambda: take_many(VECTOR, 1, at_least=2),
        "at_least must be an integer .* got 0.5": lambda: take_many(VECTOR, 1, at_least=0.5),
    }
    for message, misuse in misuses.items():
        with pytest.raises(InvalidArgumentError, match=message):
            misuse()
