"""A seeded model of devices on several hosts, which run the real peer protocol on real queues.

The model is the network, the clock, the programs and the coordinator. A seed decides the order of
all events, and which faults happen. Every program would finish on a sound network.
"""

import functools
import itertools
import random
from collections import Counter, deque
from dataclasses import dataclass, field

import numpy as np
import pytest

from compiler.hlo.shape import Shape
from transport.messages import wire
from transport.net import flow_control, remote_channels
from transport.net.peer_messages import DataChunk, FetchReply, PeerMessage
from transport.net.peer_protocol import (
    EarlySends,
    OnArrival,
    OperationStopped,
    PeerProtocol,
    UnreachableError,
)
from transport.shm.device_memory import DeviceMemory
from transport.status import Code, ExecutorState, is_stuck

CHUNK, WINDOW = 1024, 8192
SILENCE_SECONDS, MAX_DELAY_SECONDS = 12, 3
MAX_EVENTS = 100_000  # in one run, several times what the slowest links need
NUMBER = Shape(np.int64)


@pytest.fixture(autouse=True)
def small_limits(monkeypatch):
    monkeypatch.setattr(flow_control, "CHUNK_BYTES", CHUNK)
    monkeypatch.setattr(flow_control, "WINDOW_BYTES", WINDOW)
    monkeypatch.setattr(flow_control, "MAX_LEAD_BYTES", WINDOW // 2 - CHUNK)
    monkeypatch.setattr(flow_control, "MAX_CHUNK_BYTES", 2 * CHUNK)
    monkeypatch.setattr(remote_channels, "MAX_REPLY_VALUES", 2)


def payload(nbytes, *key):
    """Bytes that depend on the key, and are never 0, so that those received can be counted."""
    return np.random.default_rng(key).integers(1, 256, nbytes, np.uint8)


@dataclass(eq=False)
class Connection:
    """Packets in flight, in order, each with the time that it was sent."""

    target: "Device"
    speed: float
    packets: deque = field(default_factory=deque)
    held_until: float = 0


@dataclass(eq=False)
class Channel:
    """It carries 0, 1, 2 and so on."""

    number: int
    source: "Device"
    receiver: "Device"
    sent: int = 0
    expected: int = 0
    dropped: set = field(default_factory=set)  # by the network
    may_skip: bool = False  # the receiver was given an error
    resetting: list = field(default_factory=list)  # the ends that are still to be reset

    def check_received(self, value):
        skipped = set(range(self.expected, value))
        assert value >= self.expected, "a value came twice, or from before a reset"
        assert skipped <= self.dropped, "a value vanished on a sound link"
        assert self.may_skip or not skipped, "a value was lost without an error"
        self.expected, self.may_skip = value + 1, False


class Device:
    """A device's memory and protocol, its program, and its `NetBackend`."""

    def __init__(self, world, number):
        self.world, self.number, self.address = world, number, f"device {number}"
        self.memory, self.connections = DeviceMemory.create(1 << 16), {}
        self.status, self.program, self.code = self.memory.control.status, None, Code.OK
        self.restart()

    def restart(self):
        self.protocol = PeerProtocol(
            self.memory, self, lambda: self.world.now, lambda: SILENCE_SECONDS
        )

    def send(self, address, packet):
        world, target = self.world, self.world.by_address[address]
        if isinstance(chunk := wire.from_packet(packet, PeerMessage), DataChunk):
            world.sent_bytes[self, target] += len(chunk.data)
            consumed = sum(map(np.count_nonzero, world.buffers.get((self, target), ())))
            assert world.sent_bytes[self, target] - consumed < WINDOW + 2 * CHUNK, (
                "beyond its credit"
            )
        packet = wire.decode([bytes(part) for part in wire.encode(packet)])
        if (self, target) in world.cut:
            return world.drop(packet)
        if address not in self.connections:
            self.connections[address] = Connection(target, world.chance.choice(world.speeds))
            world.connections.append(self.connections[address])
        self.connections[address].packets.append((world.now, packet))

    def disconnect(self, address):
        """The oldest packets have left, and may be overtaken by those of the next connection."""
        if connection := self.connections.pop(address, None):
            connection.speed = min(self.world.speeds)
            self.world.breaks += 1
            for _ in range(self.world.chance.randint(0, len(connection.packets))):
                self.world.drop(connection.packets.pop()[1])

    def start(self, run, operations):
        self.memory.control.abort, self.code = 0, None
        self.program = self.execute(run, operations)

    def execute(self, run, operations):
        self.status.run, self.status.state = run, ExecutorState.COMPUTING
        for (operation, *arguments), following in itertools.zip_longest(operations, operations[1:]):
            self.status.progress += 1
            if operation is Device.exchange and following and following[0] is operation:
                arguments.append(functools.partial(self.peek, *following[1:]))
            yield from operation(self, *arguments)
            yield

    def step(self):
        try:
            return next(self.program)
        except StopIteration:
            self.code = Code.OK
        except OperationStopped as stopped:
            self.code = stopped.code
        except UnreachableError:
            assert self.world.breaks, "a sound link was called broken"
            self.code = Code.UNREACHABLE
        self.program, self.status.state = None, ExecutorState.IDLE
        self.status.progress += 1

    def sends(self, step, sizes):
        return {
            target.number: np.split(
                payload(n, self.status.run, step, self.number, target.number), [n // 3]
            )
            for (source, target), n in sizes.items()
            if source is self
        }

    def peek(self, step, sizes):
        return EarlySends(0, self.sends(step, sizes)) if self.world.chance.random() < 0.3 else None

    def exchange(self, step, sizes, peek=None):
        """One round of a collective. `sizes` has the bytes that go from one device to another."""
        sends, receives, stages = self.sends(step, sizes), {}, []
        for (source, target), nbytes in sizes.items():
            data = payload(nbytes, self.status.run, step, source.number, target.number)
            if target is self:
                self.world.buffers.setdefault((source, self), []).append(got := np.zeros_like(data))
                receives[source.number] = np.split(got, [nbytes // 2])
                for due in (nbytes // 2, nbytes):

                    def check(got=got[:due], data=data[:due]):
                        assert np.array_equal(got, data), "wrong bytes, or not yet there"

                    stages.append(OnArrival({source.number: due}, check))
        addresses = {device.number: device.address for device in self.world.devices}
        yield from self.protocol.send_recv(0, addresses, sends, receives, stages, peek)

    def put(self, channel):
        while channel.resetting:
            yield
        self.memory.channel(channel.number).put(NUMBER, [np.int64(channel.sent)], timeout=0)
        channel.sent += 1

    def take(self, channel):
        try:
            yield from self.protocol.fetch(channel.number, channel.source.address)
        except UnreachableError:
            channel.may_skip = True
            raise
        channel.check_received(int(self.memory.channel(channel.number).get(timeout=0)[1][0]))

    def drain(self, channel):
        yield from channel.source.put(channel)
        while channel.expected < channel.sent:
            yield from self.take(channel)


class World:
    """Devices 0 to 2 run collectives together. Device 3 has run numbers of its own."""

    def __init__(self, seed, faults):
        self.chance, self.faults = random.Random(seed), faults
        self.now, self.runs, self.breaks = 0.0, itertools.count(1), 0
        self.speeds = self.chance.choice([[1], [0.1, 1], [0.04, 0.3, 3]])
        self.tick_seconds = self.chance.choice([0.02, 0.1, 0.3])
        self.fault_rate = self.chance.choice([0.01, 0.05])
        self.connections, self.cut = [], set()
        self.devices = [Device(self, number) for number in range(4)]
        self.by_address = {device.address: device for device in self.devices}
        a, b, _, d = self.devices
        ends = (a, b), (a, d), (a, d), (d, a)
        self.channels = [Channel(number, *pair) for number, pair in enumerate(ends)]

    def drop(self, packet):
        self.breaks += 1
        if isinstance(reply := wire.from_packet(packet, PeerMessage), FetchReply):
            values = (int(np.frombuffer(leaf, np.int64)[0]) for leaf in reply.leaves)
            self.channels[reply.channel].dropped.update(values)

    def random_programs(self):
        """Each device's part of one sequence of operations, which therefore cannot deadlock."""
        chance, programs = self.chance, {device: [] for device in self.devices}
        for step in range(chance.randint(1, 6)):
            if chance.random() < 0.35:
                pairs = chance.sample(list(itertools.permutations(self.devices[:3], 2)), 3)
                sizes = {p: chance.choice([1, CHUNK, CHUNK + 1, WINDOW, 3 * WINDOW]) for p in pairs}
                for device in self.devices[:3]:
                    programs[device].append((Device.exchange, step, sizes))
            else:
                channel, count = chance.choice(self.channels), chance.randint(1, 4)
                programs[channel.source] += [(Device.put, channel)] * count
                programs[channel.receiver] += [(Device.take, channel)] * chance.randint(1, count)
        return programs

    def run(self, programs, faults=()):
        """Runs the programs to their end, or until the coordinator has stopped them all."""
        self.sent_bytes, self.buffers, self.is_doomed = Counter(), {}, False
        self.snapshot, self.proofs, self.breaks_at_start = None, 0, self.breaks
        numbers = [next(self.runs), next(self.runs)]
        self.chance.shuffle(numbers)
        for device in self.devices:
            device.start(numbers[device.number // 3], programs.get(device, []))
        for _ in range(MAX_EVENTS):
            if not any(device.program for device in self.devices):
                break
            self.is_doomed |= any(device.code for device in self.devices)
            self.do_one_event(faults)
        codes = [device.code for device in self.devices]
        assert None not in codes, "a run stalled"
        assert Code.MISMATCH not in codes
        assert self.is_doomed or set(codes) <= {Code.OK, Code.UNREACHABLE}
        self.cut.clear()
        return codes

    def do_one_event(self, faults=()):
        """Each choice is a weight, a function and its arguments."""
        busy = [c for c in self.connections if c.packets and c.held_until <= self.now]
        running = [device for device in self.devices if device.program]
        choices = [(connection.speed, self.deliver, connection) for connection in busy]
        choices += [(1, device.step) for device in running]
        choices += [(0.3, device.protocol.serve_channels) for device in self.devices]
        choices += [(0.05, device.protocol.receiver.deliver_all) for device in self.devices]
        choices += [(0.2, self.reset_end, c) for c in self.channels if c.resetting]
        choices += [(0.1, device.memory.abort) for device in running if self.is_doomed]
        choices += [(self.fault_rate, getattr(self, fault)) for fault in faults]
        if self.tick_seconds and all(self.now - c.packets[0][0] < MAX_DELAY_SECONDS for c in busy):
            choices.append((0.5, self.tick))
        [(_, event, *arguments)] = self.chance.choices(choices, [c[0] for c in choices])
        event(*arguments)

    def deliver(self, connection):
        connection.target.protocol.handle(connection.packets.popleft()[1])

    def tick(self):
        """Also looks for a deadlock as the coordinator does, of which there must be none."""
        self.now += 0.3 if self.cut else self.tick_seconds
        now = [device.memory.status() for device in self.devices]
        if not self.snapshot or [s.progress for s in now] != [s.progress for s in self.snapshot]:
            self.snapshot, self.proofs = now, 0
        pairs = [pair for d, pair in zip(self.devices, zip(self.snapshot, now)) if d.program]
        if pairs and all(is_stuck(*pair) for pair in pairs):
            self.snapshot, self.proofs = now, self.proofs + 1
        is_sound = not self.is_doomed and self.breaks == self.breaks_at_start
        assert self.proofs < 2 or not is_sound, "a slow link was taken for a deadlock"

    # Faults.

    def abort(self):
        self.is_doomed = True

    def lose(self):
        """A connection breaks with some packets in flight, and is made again."""
        if busy := [connection for connection in self.connections if connection.packets]:
            packets = self.chance.choice(busy).packets
            for _ in range(self.chance.randint(1, len(packets))):
                self.drop(packets.pop()[1])

    def delay(self):
        """Holds up a connection for longer than a stopped run waits for what is in flight."""
        if busy := [c for c in self.connections if c.packets and c.held_until <= self.now]:
            connection = self.chance.choice(busy)
            connection.held_until = connection.packets[0][0] + MAX_DELAY_SECONDS

    def partition(self):
        self.cut.add(tuple(self.chance.sample(self.devices, 2)))

    def reset(self):
        """Empties a channel. Only a receiver that is at rest may be reset before its source."""
        if not (channel := self.chance.choice(self.channels)).resetting:
            channel.resetting, self.is_doomed = [channel.receiver, channel.source], True
            if not any(device.program for device in self.devices):
                self.chance.shuffle(channel.resetting)

    def reset_end(self, channel):
        channel.resetting.pop().memory.channel(channel.number).reset()
        if not channel.resetting:
            channel.expected = channel.sent

    def finish_resets(self):
        while any(channel.resetting for channel in self.channels):
            self.do_one_event()

    def empty(self, channel):
        channel.resetting = [channel.receiver, channel.source]
        while channel.resetting:
            self.reset_end(channel)

    def restart(self):
        """A new client comes: every channel is emptied, and every protocol starts afresh."""
        for channel in self.channels:
            self.empty(channel)
        for device in self.devices:
            device.restart()

    def play(self):
        for _ in range(6):
            codes = self.run(self.random_programs(), self.faults)
            assert self.faults or codes == [Code.OK] * 4
            self.finish_resets()
            if "reset" in self.faults and self.chance.random() < 0.5:
                self.chance.choice([self.reset, self.reset, self.restart])()
                self.finish_resets()
        for channel in self.channels:  # at most one loss is still to be reported
            programs = {channel.receiver: [(Device.drain, channel)]}
            assert not any(self.run(programs)) or not any(self.run(programs))


FAULTS = [(), ("lose",), ("partition",), ("abort", "delay"), ("abort", "delay", "reset")]
FAULTS += [("abort", "delay", "lose", "partition", "reset")]


@pytest.mark.parametrize("faults", FAULTS, ids=lambda faults: "-".join(faults) or "none")
def test_each_value_comes_once_and_in_order_or_its_loss_is_an_error(faults):
    for seed in range(16):
        World(seed, faults).play()


def test_a_sound_network_needs_no_timer_to_make_progress():
    for seed in range(10):
        world = World(seed, ())
        world.tick_seconds = 0
        world.play()


class Scenario(World):
    """One channel, with an order of events that seeds seldom find."""

    def __init__(self):
        super().__init__(0, ())
        self.channel = self.channels[0]
        self.source, self.receiver = self.channel.source, self.channel.receiver
        self.run({})

    def request(self):
        """The receiver asks, and is stopped. Its request stays in flight."""
        self.receiver.start(next(self.runs), [(Device.take, self.channel)])
        self.receiver.step()
        self.receiver.program = None

    def put(self):
        list(self.source.put(self.channel))

    def answer(self):
        """The source takes in the request. Any reply stays in flight."""
        self.deliver(self.receiver.connections[self.source.address])
        self.source.protocol.serve_channels()

    def check_next_value_arrives(self):
        assert not any(self.run({self.receiver: [(Device.drain, self.channel)]}))


def test_a_value_that_is_sent_after_the_receivers_reset_is_kept():
    world = Scenario()
    world.request()
    world.receiver.memory.channel(0).reset()
    world.put()
    world.answer()
    world.check_next_value_arrives()


def test_a_value_that_came_after_its_run_was_stopped_is_dropped_by_a_reset():
    world = Scenario()
    world.request()
    world.put()
    world.answer()
    world.deliver(world.source.connections[world.receiver.address])
    world.empty(world.channel)
    world.check_next_value_arrives()


def before_next_call(queue, method, event):
    """Has `event` happen once, just as a method of the queue is called, as on another thread."""

    def call(*arguments, **options):
        delattr(queue, method)
        event()
        return getattr(queue, method)(*arguments, **options)

    setattr(queue, method, call)


def test_a_fetched_value_does_not_outlast_a_reset_that_comes_while_it_is_enqueued():
    world = Scenario()
    world.request()
    world.put()
    world.put()
    world.answer()
    world.deliver(world.source.connections[world.receiver.address])
    before_next_call(world.receiver.memory.channel(0), "put", lambda: world.empty(world.channel))
    world.receiver.protocol.receiver.deliver_all()
    world.check_next_value_arrives()


def test_a_value_that_follows_a_reset_is_not_taken_for_a_request_from_before_it():
    world = Scenario()
    world.request()
    world.put()
    queue = world.source.memory.channel(0)
    before_next_call(queue, "get", lambda: (world.empty(world.channel), world.put()))
    world.answer()
    world.check_next_value_arrives()


@pytest.mark.parametrize("is_answered", [True, False])
def test_what_was_in_flight_for_an_earlier_client_neither_gives_nor_takes_a_value(is_answered):
    world = Scenario()
    world.request()
    if is_answered:
        world.put()
        world.answer()
    world.restart()
    world.put()
    if is_answered:
        world.request()
    else:
        world.answer()
    world.check_next_value_arrives()


def test_a_receiver_that_died_while_it_waited_is_sent_no_later_value():
    world = Scenario()
    world.request()
    world.answer()
    world.receiver.restart()
    world.now += 1.01 * remote_channels.LEASE_SECONDS
    world.put()
    world.source.protocol.serve_channels()
    world.check_next_value_arrives()
