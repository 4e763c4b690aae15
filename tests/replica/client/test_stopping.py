"""Runs that would never end, on workers that are healthy."""

import concurrent.futures
import itertools
import re

import numpy as np
import pytest
from clusters import SCALAR, built, eventually, on_replica, repeated

import replica
from replica import ComputationInstance, DeadlineExceededError, DeadlockError

ENDLESS = repeated(lambda b, trip: None)
PLACE = r"all-reduce\.\d+ \(test_stopping\.py:\d+\), step"


@pytest.fixture(autouse=True)
def the_same_workers_go_on(client):
    devices = client.devices
    yield
    assert client.execute_and_transfer(built(lambda b: b.all_reduce(b.replica_id() + 1))) == 3
    assert client.devices == devices


def total(b, x):
    return b.all_reduce(x)


def test_cancel_stops_an_endless_loop_and_a_run_that_waits_its_turn(client):
    running, queued = client.execute_async(ENDLESS), client.execute_async(ENDLESS)
    eventually(lambda: client.status().devices[0].activity == "computing")
    assert queued.cancel() and running.cancel() and running.cancel()
    assert not concurrent.futures.wait([running, queued], timeout=5).not_done
    with pytest.raises(concurrent.futures.CancelledError):
        running.result()


@pytest.mark.parametrize("timeout", [0, 0.02])
def test_a_short_timeout_stops_an_endless_loop(client, timeout):
    with pytest.raises(DeadlineExceededError, match=f"did not finish within {timeout} s"):
        client.execute(ENDLESS, timeout=timeout)


def test_a_replica_that_is_stopped_before_it_begins_is_not_said_to_have_finished(client):
    executable = client.compile(ENDLESS)
    for _ in range(20):
        with pytest.raises(DeadlineExceededError) as caught:
            client.execute(executable, timeout=0)
        assert "finished" not in str(caught.value)


def test_a_timeout_and_the_status_say_who_waits_for_what(client):
    program = on_replica(1, lambda b, x: total(b, b.infeed(SCALAR)), total)
    run = client.execute_async(executable := client.compile(program))

    def settled_status():
        status = client.status()
        activities = [device.activity for device in status.devices]
        return activities == ["waiting"] * 2 + ["idle"] * 2 and status

    status = eventually(settled_status)
    assert (status.devices[0].peer, status.devices[1].waits_for) == (1, "infeed")
    run.cancel()
    timeouts = (0.2 * 2**n for n in itertools.count())

    def message_once_both_wait():  # a busy machine may not get that far within the timeout
        with pytest.raises(DeadlineExceededError) as error:
            client.execute(executable, timeout=next(timeouts))
        return str(error.value).count(" waits for ") == 2 and str(error.value)

    message = eventually(message_once_both_wait)
    assert re.search(f"replica 0 .* for replica 1 in {PLACE} 1", message)
    assert "replica 1 of device handle 0 waits for its infeed queue in infeed" in message
    lines = zip(str(status).splitlines(), status.devices[:2])
    without_hosts = [line.replace(f" on {device.host} ", " ") for line, device in lines]
    assert [line.strip() for line in message.splitlines()[1:]] == without_hosts


def test_a_replica_that_has_finished_is_a_deadlock(client):
    with pytest.raises(DeadlockError, match=f"replica 1 .* for replica 0 in {PLACE} 1") as error:
        client.execute(on_replica(1, total, lambda b, x: x))
    assert "replica 0 of device handle 0 has finished" in str(error.value)


def test_mismatched_collectives_of_equal_shape_are_a_deadlock(client):
    with pytest.raises(DeadlockError, match="mismatched collectives") as error:
        client.execute(on_replica(1, total, lambda b, x: b.all_reduce(x, "maximum")))
    places = {line.rpartition(" in ")[2] for line in str(error.value).splitlines()[1:]}
    assert len(places) == 2 and all("test_stopping.py:" in place for place in places)


@pytest.mark.parametrize(("other", "name"), [(replica.pmax, "maximum"), (replica.psum, "add")])
def test_mismatched_collectives_on_one_line_are_told_apart(client, other, name):
    def diverge(x):
        return replica.cond(replica.replica_id() == 0, replica.psum, lambda x: other(x + 1), x)

    with pytest.raises(DeadlockError, match="mismatched collectives") as error:
        client.pmap(diverge)(np.ones((2, 4), np.float32))
    headline, *rows = str(error.value).splitlines()
    details = r"all-reduce \(test_stopping\.py:\d+\) \[collective (\d): (\w+) of f32\[4\]\]"
    (first, reducer), (second, other_reducer) = re.findall(details, headline)
    assert first != second and {reducer, other_reducer} == {"add", name}
    assert len({row.rpartition(" in ")[2] for row in rows}) == 2


def test_a_cycle_of_channels_is_a_deadlock(client):
    there, back = client.create_channel_handle(), client.create_channel_handle()

    def relay(source, target):
        return built(lambda b: b.send(b.recv(SCALAR, source), target))

    programs = (relay(there, back), relay(back, there))
    instances = list(map(ComputationInstance, programs, [()] * 2, client.get_device_handles(2)))
    with pytest.raises(DeadlockError) as error:
        client.execute_parallel(instances)
    assert str(error.value).count("waits for a value from channel") == 4


def test_a_replica_that_is_merely_late_is_left_alone(client):
    run = client.execute_async(built(lambda b: total(b, b.infeed(SCALAR))))
    client.transfer_to_infeed(np.float32(1), 0)
    with pytest.raises(TimeoutError):
        run.result(timeout=1.5)
    client.transfer_to_infeed(np.float32(2), 1)
    assert client.transfer(run.result()) == 3
