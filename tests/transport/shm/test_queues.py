"""The contract of feeds and channels, from the host and from a device."""

import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import ml_dtypes
import numpy as np
import pytest
from clusters import eventually
from scripted_devices import Rig, queue_site, resident_bytes

from compiler.errors import (
    DeadlineExceededError,
    FailedPreconditionError,
    InvalidArgumentError,
    ResourceExhaustedError,
)
from compiler.hlo.shape import Shape
from compiler.hlo.values import flatten, shape_of
from compiler.runtime.abi import Entry
from transport.native.rings import MIN_STREAMED_BYTES
from transport.shm.device_memory import DeviceMemory
from transport.status import Code, ExecutorState

CAPACITY = 4096
NUMBER = Shape(np.int64)


@pytest.fixture
def memory():
    return DeviceMemory.create(CAPACITY)


@pytest.fixture
def queue(memory):
    return memory.infeed


def put(queue, value, timeout=None):
    queue.put(shape_of(value), list(flatten(value)), timeout)


def fill(queue):
    return queue.put_many(NUMBER, [np.arange(10_000)], timeout=0)


def test_nested_empty_and_strided_values_arrive_whole(queue):
    grid = np.arange(12, dtype=np.float32).reshape(3, 4)
    value = (grid.T, ((), np.zeros((0, 3), np.int8), None), np.ones(3, ml_dtypes.bfloat16))
    put(queue, value)
    put(queue, ())
    shape, leaves = queue.get()
    assert shape == shape_of(value)
    assert [leaf.tobytes() for leaf in leaves] == [leaf.tobytes() for leaf in flatten(value)]
    assert (len(queue), queue.get(), queue.peek()) == (1, (Shape.tuple_of(), []), None)


def test_the_producers_layout_is_reported_and_does_not_affect_the_check(queue):
    laid_out = Shape(np.int8, (2, 3), (0, 1))
    queue.put(laid_out, [np.ones((2, 3), np.int8)])
    assert queue.get(Shape(np.int8, (2, 3)))[0] == laid_out


def test_a_wrong_shape_of_equal_length_loses_nothing(queue):
    put(queue, np.ones((2, 3), np.float32))
    for take in (queue.get, lambda shape: queue.get_many(shape, 2)):
        with pytest.raises(InvalidArgumentError, match=r"expected f32\[3,2\].* is f32\[2,3\]"):
            take(Shape(np.float32, (3, 2)))
    assert queue.get()[1][0].sum() == 6


def test_leaves_that_do_not_fit_their_shape_are_refused(queue):
    with pytest.raises(InvalidArgumentError, match="expected arrays"):
        queue.put(Shape(np.int8, (100,)), [np.zeros(1, np.int8)])
    with pytest.raises(ResourceExhaustedError, match="too large for the infeed"):
        queue.put(Shape(np.int8, (1 << 46,)), [])


def test_a_full_queue_holds_the_producer_back(queue):
    assert fill(queue) == CAPACITY // 64
    with pytest.raises(DeadlineExceededError, match="infeed stayed full"):
        put(queue, np.int64(1), timeout=0.03)
    queue.get()
    put(queue, np.int64(1), timeout=0)


def test_an_empty_queue_times_out(queue):
    with pytest.raises(DeadlineExceededError, match="nothing came from the infeed"):
        queue.get(timeout=0.03)
    assert queue.get_many(NUMBER, 5, timeout=0)[0].shape == (0,)


def test_a_value_larger_than_the_ring_needs_no_reader(queue):
    put(queue, np.int64(1))
    put(queue, np.arange(100_000), timeout=0)
    queue.get()
    assert (queue.get()[1][0] == np.arange(100_000)).all()


@pytest.mark.parametrize("lead", [0, 1, 23, 63])
def test_large_leaves_arrive_whole_at_any_alignment(queue, lead):
    noise = np.random.default_rng(lead).integers(1, 256, MIN_STREAMED_BYTES + 100, np.uint8)
    value = noise[:lead], noise[3:], noise[:MIN_STREAMED_BYTES], noise[: MIN_STREAMED_BYTES - 1]
    put(queue, value)
    assert [leaf.tobytes() for leaf in queue.get()[1]] == [leaf.tobytes() for leaf in value]


def test_two_values_of_any_size_fit_so_that_writing_overlaps_with_reading(queue):
    put(queue, np.full(100_000, 0), timeout=0)
    for number in range(1, 5):
        put(queue, np.full(100_000, number), timeout=0)
        with pytest.raises(DeadlineExceededError):
            put(queue, np.int8(0), timeout=0)
        assert (queue.get()[1][0] == number - 1).all()


def test_a_batch_ends_before_another_shape_or_a_failed_check(queue):
    def fail():
        raise ConnectionError

    queue.put_many(NUMBER, [np.arange(3)])
    put(queue, np.float32(1))
    assert queue.get_many(NUMBER, 9)[0].tolist() == [0, 1, 2]
    assert queue.get_many(Shape(np.float32), 9, check=fail)[0].tolist() == [1]
    with pytest.raises(ConnectionError):
        queue.get_many(NUMBER, 9, check=fail)


def test_a_closed_queue_drains_and_then_refuses(queue):
    put(queue, np.int64(7))
    queue.close()
    with pytest.raises(FailedPreconditionError, match="infeed is closed"):
        put(queue, np.int64(8))
    assert queue.get_many(NUMBER, 9)[0].tolist() == [7]
    with pytest.raises(FailedPreconditionError, match="infeed is closed"):
        queue.get()
    queue.reset()
    put(queue, np.int64(8))


def test_a_reset_wakes_every_waiter_and_empties_the_queues(memory):
    fill(memory.infeed)
    blocked = threading.Barrier(5)

    def check(seen=threading.local()):  # noqa: B008
        if not hasattr(seen, "before"):
            seen.before = blocked.wait(10)

    with ThreadPoolExecutor(4) as threads:
        calls = [threads.submit(memory.outfeed.get, check=check) for _ in range(2)]
        calls += [threads.submit(memory.infeed.put, NUMBER, [1], check=check) for _ in range(2)]
        blocked.wait(10)
        memory.reset()
        for call in calls:
            with pytest.raises(FailedPreconditionError, match="was reset"):
                call.result(10)
    assert (len(memory.infeed), memory.infeed.peek()) == (0, None)
    assert fill(memory.infeed) == CAPACITY // 64


def test_tuples_from_many_threads_never_interleave(queue):
    def produce(n):
        for step in range(50):
            put(queue, (np.full(n * 97, n), np.full(3, step), np.full(700, n)))

    with ThreadPoolExecutor(8) as threads:
        producing = threads.map(produce, range(8))
        steps = {n: [] for n in range(8)}
        for _ in range(400):
            first, step, last = queue.get(timeout=30)[1]
            assert first.tolist() == [last[0]] * 97 * last[0]
            steps[last[0]].append(step[0])
        list(producing)
    assert all(seen == list(range(50)) for seen in steps.values())


ECHO = """
import sys
from transport.shm.device_memory import DeviceMemory
memory = DeviceMemory.attach(sys.argv[1])
for _ in range(int(sys.argv[2])):
    memory.outfeed.put(*memory.infeed.get(timeout=60), timeout=60)
"""


def test_values_of_any_size_survive_another_process_and_trimming(memory):
    random = np.random.default_rng(0)
    sizes = random.choice([0, 1, 25, 40, 41, 2000, 4000, 4072, 4096, 4097, 30_000], 1500)
    values = [random.integers(1, 256, size, np.uint8) for size in sizes]

    def produce():
        for number, value in enumerate(values):
            put(memory.infeed, value, timeout=60)
            time.sleep(1e-3 * (number % 50 == 0))

    with subprocess.Popen([sys.executable, "-c", ECHO, memory.locator, str(len(values))]):
        with ThreadPoolExecutor(1) as thread:
            producing = thread.submit(produce)
            for value in values:
                assert memory.outfeed.get(timeout=60)[1][0].tobytes() == value.tobytes()
                for _ in range(2):
                    memory.trim_queues()
            producing.result()


def test_an_unused_queue_gives_its_pages_back(memory, queue):
    put(queue, np.ones(1 << 20))
    memory.trim_queues(), memory.trim_queues()
    assert queue.get()[1][0].all()
    assert resident_bytes(memory) > 8 << 20
    memory.trim_queues()
    assert resident_bytes(memory) < 1 << 20


def test_processes_find_the_same_channel_and_a_dropped_one_starts_empty(memory):
    other = DeviceMemory.attach(memory.locator)
    for channel in (5, 0, 1 << 40):
        put(memory.channel(channel), np.int64(channel))
    assert other.channel(0).get()[1] == [0]
    other.drop_channel(5)
    assert other.channel(6).peek() is None
    assert memory.channel(5).peek() is None
    assert other.channel(1 << 40).get()[1] == [1 << 40]


def test_a_device_streams_batches_through_small_rings():
    def double(run):
        while True:
            run.call(1, run.call(0)[0] * 2)

    with Rig(1, queue_bytes=CAPACITY) as rig, ThreadPoolExecutor(1) as thread:
        [memory] = rig.memories
        rig.start([queue_site(Entry.INFEED, NUMBER), queue_site(Entry.OUTFEED, NUMBER)], double)
        doubled = thread.submit(memory.outfeed.get_many, NUMBER, 1000, 30)
        assert memory.infeed.put_many(NUMBER, [np.arange(1000)], 30) == 1000
        memory.infeed.close()
        assert doubled.result()[0].tolist() == list(range(0, 2000, 2))
        assert rig.finish() == [Code.CLOSED]
        assert (memory.status().site, memory.status().visits) == (0, 1001)


def test_a_device_leaves_a_value_of_the_wrong_shape_for_the_next_run():
    seen = []
    with Rig(1) as rig:
        put(rig.memories[0].infeed, np.float64(3))
        rig.start([queue_site(Entry.INFEED, NUMBER)], lambda run: run.call(0))
        assert rig.finish() == [Code.WRONG_SHAPE]
        sites = [queue_site(Entry.INFEED, Shape(np.float64))]
        watch = lambda site, leaves: seen.append((site, leaves[0].item()))  # noqa: E731
        assert rig.run(sites, lambda run: run.call(0), on_receive=watch) == [[3]]
    assert seen == [(0, 3)]


def test_a_receive_waits_for_its_route_and_host_channels_need_none():
    sites = [
        queue_site(Entry.RECEIVE, NUMBER, channel=1, with_host=True),
        queue_site(Entry.SEND, NUMBER, channel=2),
        queue_site(Entry.RECEIVE, NUMBER, channel=2),
        queue_site(Entry.SEND, NUMBER, channel=3, with_host=True),
    ]

    def relay(run):
        run.call(2 * run.replica + 1, run.call(2 * run.replica)[0] + 1)

    with Rig(2) as rig:
        first, second = rig.memories
        put(first.channel(1), np.int64(40))
        rig.start(sites, relay)
        eventually(lambda: second.status().state is ExecutorState.WAITING)
        rig.devices[1].route(2, first)
        assert second.channel(3).get(timeout=30)[1] == [42]


def test_the_pages_of_taken_values_are_given_back_and_no_others():
    memory, rng = DeviceMemory.create(1 << 20), np.random.default_rng(0)
    queue, held = memory.infeed, []
    for _ in range(600):
        value = rng.integers(1, 256, rng.choice([100, 40_000, 300_000]), np.uint8)
        if rng.random() < 0.55:
            held += [value] * queue.put_many(Shape(np.uint8, value.shape), [value[None]], 0)
        elif held:
            assert np.array_equal(queue.get()[1][0], held.pop(0))
        queue.release_taken()
    while held:
        assert np.array_equal(queue.get()[1][0], held.pop(0))
    before = resident_bytes(memory)
    for _ in range(100):  # four times round the ring
        queue.put(Shape(np.uint8, (40_000,)), [np.ones(40_000, np.uint8)])
        queue.get()
        queue.release_taken()
    assert resident_bytes(memory) < min(before + 1, 1 << 17)


def test_a_ring_that_often_runs_empty_keeps_to_its_first_pages_and_loses_no_room():
    memory, shape = DeviceMemory.create(), Shape(np.int64, (100,))
    queue, values = memory.infeed, np.arange(150_000).reshape(-1, 100)  # 1.2 MB
    with ThreadPoolExecutor(1) as pool:
        for turn in range(12):
            taken = pool.submit(queue.get_many, shape, len(values), 60)
            eventually(lambda: queue._ring.tail.asleep)
            queue.put_many(shape, [values + turn])
            assert (taken.result()[0] == values + turn).all()
    assert resident_bytes(memory) < 10 << 20  # of 16 MiB that a whole lap would touch
    assert queue.put_many(shape, [np.tile(values, (12, 1))], 0) == 12 * len(values)
