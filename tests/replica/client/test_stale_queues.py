"""What a stopped run, a reset and a change of a channel's ends do to the values in queues."""

import numpy as np
import pytest
from clusters import COUNT, VECTOR, built, eventually, repeated

from replica import DeadlineExceededError, FailedPreconditionError, InvalidArgumentError
from replica.client.running.host_queues import HostQueue

SUM = built(lambda b: b.all_reduce(b.infeed(COUNT)))
SUMS = repeated(lambda b, trip: b.outfeed(b.all_reduce(b.infeed(COUNT))))


def feed(client, *by_replica):
    for r, values in enumerate(by_replica):
        client.transfer_many_to_infeed(np.int32(values), r)


def started(client, program, *waits, **options):
    """The run's future, once its replicas wait for these things."""
    run = client.execute_async(program, **options)
    first = 0 if "device" not in options else options["device"].ordinals[0]
    eventually(lambda: tuple(d.waits_for for d in client.status().devices[first:][:2]) == waits)
    return run


def test_a_stopped_runs_inputs_are_not_given_to_the_next(client):
    feed(client, [1, 2], [])
    started(client, SUM, "collective", "infeed").cancel()
    feed(client, [10], [20])
    held = r"the infeed of device handle 0 still holds values \(1 on replica 0\).* was cancelled"
    executable = client.compile(SUM)
    for run in (client.execute, client.execute_async):
        with pytest.raises(FailedPreconditionError, match=held):
            run(executable)
    assert client.execute_and_transfer(built(lambda b: b.replica_id() + 5)) == 5
    client.reset_device()
    feed(client, [10], [20])
    assert client.execute_and_transfer(executable) == 30


@pytest.mark.parametrize("leaves_values", [True, False])
def test_a_run_queued_behind_a_stopped_one_starts_only_if_that_left_nothing(client, leaves_values):
    feed(client, [1, 2] if leaves_values else [1], [])
    stopped, queued = started(client, SUM, "collective", "infeed"), client.execute_async(SUM)
    stopped.cancel()
    if leaves_values:
        assert "still holds values" in str(queued.exception())
    else:
        feed(client, [10], [20])
        assert client.transfer(queued.result()) == 30


def test_the_inputs_of_a_run_that_is_cancelled_before_it_begins_are_stale_too(client):
    endless = client.execute_async(repeated(lambda b, trip: None))
    feed(client, [1], [2])
    client.execute_async(SUM).cancel()
    endless.cancel()
    with pytest.raises(FailedPreconditionError, match="1 on replica 0, 1 on replica 1"):
        client.execute(SUM)


@pytest.mark.parametrize("is_fed", [True, False])
def test_a_cancelled_runs_inputs_are_stale_even_if_an_earlier_run_reads_the_queue(client, is_fed):
    go = client.create_host_to_device_channel_handle()
    gated = built(lambda b: b.all_reduce(b.recv(COUNT, go) + b.infeed(COUNT)))
    first = client.execute_async(gated)
    feed(client, *([[1, 10], [2, 20]] if is_fed else []))
    skipped, behind = client.execute_async(SUM), client.execute_async(SUM)
    skipped.cancel()
    feed(client, *([[100], [200]] if is_fed else [[1, 100], [2, 200]]))
    for r in range(2):
        client.send_to_device(np.int32(0), go, r)
    assert client.transfer(first.result()) == 3
    if not is_fed:
        assert client.transfer(behind.result()) == 300
        return
    for run in behind.result, lambda: client.execute(SUM):
        with pytest.raises(FailedPreconditionError, match="still holds values"):
            run()


def test_a_queued_run_that_times_out_spares_the_outputs_of_the_run_ahead_of_it(client):
    echo = client.compile(built(lambda b: b.outfeed(b.infeed(COUNT))))
    ahead = started(client, echo, "infeed", "infeed")
    behind = client.execute_async(built(lambda b: b.outfeed(b.constant(np.int32(9)))), timeout=0)
    assert isinstance(behind.exception(timeout=20), DeadlineExceededError)
    feed(client, [1], [2])
    ahead.result()
    assert [client.transfer_from_outfeed(replica=r) for r in range(2)] == [1, 2]


def test_a_stopped_runs_outputs_can_be_read_but_do_not_precede_the_next_runs(client):
    feed(client, [1, 2], [10, 20])
    run = client.execute_async(SUMS)
    assert [client.transfer_from_outfeed() for _ in range(2)] == [11, 22]
    eventually(lambda: client.status().devices[1].step == 3)
    run.cancel()
    with pytest.raises(FailedPreconditionError, match=r"outfeed .* \(2 on replica 1\)"):
        client.execute_async(SUMS)
    assert client.transfer_many_from_outfeed(COUNT, 9, replica=1).tolist() == [11, 22]
    feed(client, [3], [30])
    client.execute_async(SUMS)
    assert client.transfer_from_outfeed(replica=1) == 33


def test_a_value_meant_for_a_run_that_has_failed_unnoticed_is_refused(client):
    run = client.execute_async(SUM, timeout=0.05)
    eventually(lambda: client.status() and run.done())  # only a call moves a virtual clock
    with pytest.raises(DeadlineExceededError, match="did not finish"):
        feed(client, [1], [2])
    feed(client, [10], [20])
    assert client.execute_and_transfer(SUM) == 30


def test_a_value_that_is_on_its_way_as_its_run_fails_is_stale(client, monkeypatch):
    run = started(client, SUM, "infeed", "infeed")

    def enqueue_late(end, values, enqueue=HostQueue.enqueue):
        run.cancel()
        client.execute(built(lambda b: None))  # by its end, the queues have been counted
        return enqueue(end, values)

    with monkeypatch.context() as patch:
        patch.setattr(HostQueue, "enqueue", enqueue_late)
        client.transfer_to_infeed(np.int32(1))
    with pytest.raises(FailedPreconditionError, match="still holds values"):
        client.execute_async(SUM)


def test_a_wrong_shape_on_one_replica_does_not_pair_its_value_with_a_later_one(client):
    feed(client, [1], [])
    run = started(client, SUM, "collective", "infeed")
    client.transfer_to_infeed(np.ones(4, np.float32), 1)
    with pytest.raises(InvalidArgumentError, match=r"expected s32\[\]"):
        run.result()
    client.transfer_to_infeed(np.ones(4, np.float32), 0)
    with pytest.raises(FailedPreconditionError, match=r"\(1 on replica 1\)"):
        client.execute(built(lambda b: b.all_reduce(b.infeed(VECTOR))))


@pytest.fixture
def channel(client):
    """It holds 2 and 3, which a receiver on another host has fetched with the 1 that it read."""
    channel, (first, second) = client.create_channel_handle(), client.get_device_handles(2)
    sender = client.compile(built(lambda b, x: b.send(x, channel), COUNT))
    receiver = client.compile(built(lambda b: b.recv(COUNT, channel)))

    class Channel:
        handle, ends, receiving = channel, (first, second), receiver

        def send(value, device=first):
            client.execute(sender, [np.int32(value)], device=device)

        def receive(device=second):
            result = client.execute(receiver, device=device, timeout=20)
            [value] = set(client.transfer_from_replicas(result))
            return value

    for value in (1, 2, 3):
        Channel.send(value)
    assert Channel.receive() == 1
    return Channel


@pytest.mark.parametrize(("end", "following"), [(0, [4]), (1, [2, 3, 4]), (None, [4])])
def test_only_a_reset_of_its_sender_empties_a_channel(client, channel, end, following):
    client.reset_device(None if end is None else channel.ends[end])
    channel.send(4)
    assert [channel.receive() for _ in following] == following


def test_a_reset_of_the_sender_wakes_the_receiver(client, channel):
    assert [channel.receive(), channel.receive()] == [2, 3]
    run = started(client, channel.receiving, "receive", "receive", device=channel.ends[1])
    client.reset_device(channel.ends[0])
    with pytest.raises(FailedPreconditionError, match=r"channel \d+ was reset"):
        run.result(timeout=20)
    channel.send(4)
    assert channel.receive() == 4


def test_a_new_sender_does_not_overtake_the_values_of_the_last(client, channel):
    first, second = channel.ends
    with pytest.raises(FailedPreconditionError, match="never be read if device handle 1 became"):
        channel.send(4, second)
    assert [channel.receive(), channel.receive()] == [2, 3]
    channel.send(4, second)
    assert channel.receive(first) == 4


def test_a_new_receiver_does_not_skip_the_values_that_the_last_has_fetched(client, channel):
    channel.send(4)
    if len({device.host for device in client.devices}) == 1:
        assert channel.receive(channel.ends[0]) == 2
    else:
        with pytest.raises(FailedPreconditionError, match="became its receiver"):
            channel.receive(channel.ends[0])
        assert channel.receive() == 2


def test_a_stopped_receiver_leaves_its_channel_stale(client, channel):
    starved = built(lambda b: b.recv(COUNT, channel.handle) + b.infeed(COUNT))
    started(client, starved, "infeed", "infeed", device=channel.ends[1]).cancel()
    for use in (channel.receive, lambda: channel.send(4)):
        with pytest.raises(FailedPreconditionError, match=r"channel \d+ .* still holds"):
            use()
    client.reset_device(channel.ends[0])
    channel.send(4)
    assert channel.receive() == 4
