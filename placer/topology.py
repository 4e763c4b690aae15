"""A cluster's hosts, links and racks, and the TOML text that describes them."""

from __future__ import annotations

import difflib
import json
import math
import numbers
import re
import tomllib
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from compiler.errors import InvalidArgumentError, ResourceExhaustedError
from compiler.text.decoding import decode_text
from compiler.validation import check_count
from placer import units
from placer.host_lists import host_names
from placer.placement import WorkerLocation, natural_order, place

MAX_TEXT_BYTES = 1 << 20
_OPTIONAL = "host_memory", "hosts_per_rack"


@dataclass(frozen=True, kw_only=True)
class Topology:
    """A model of a cluster: identical hosts, their links, and their racks.

    Times are seconds and rates are bytes per second, or either is text with a unit: "50us".

    Attributes:
        hosts: The number of hosts. Given a list of names, it also sets `host_names`.
        devices_per_host: The workers on each host.
        host_names: The names of real hosts, rack by rack.
        latency: The one-way latency between two hosts of a rack.
        bandwidth: The line rate of each host's link, in each direction.
        jitter: The most that is added at random to a message's latency.
        speed: The speed of a device's kernels, as a multiple of this machine's.
        memory_bandwidth: The bytes that a device reads and writes in a second.
        encryption: The bytes that a device encrypts and decrypts in a second, or "none".
        message_time: The time that a device takes to send or receive one message.
        host_memory: The bytes of memory in each host. `plan` checks that a job fits in them.
        host_memory_bandwidth: The bytes that all of a host's devices read and write in a second.
        disk_bandwidth: The rate at which a checkpoint is written.
        hosts_per_rack: The hosts that share an uplink. By default there is one rack.
        oversubscription: The bandwidth of a rack's hosts over that of its uplink.
        rack_latency: The latency that is added between racks.
    """

    hosts: int
    devices_per_host: int = 1
    latency: float = 50e-6
    bandwidth: float = 1.25e9
    jitter: float = 0.0
    speed: float = 1.0
    memory_bandwidth: float = 20e9
    encryption: float = 530e6
    message_time: float = 190e-6
    host_memory: float | None = None
    host_memory_bandwidth: float = 100e9
    disk_bandwidth: float = 500e6
    hosts_per_rack: int | None = None
    oversubscription: float = 1.0
    rack_latency: float = 0.0
    host_names: tuple[str, ...] = ()

    def __post_init__(self) -> None:
        given: object = self.hosts
        if names := _host_list(given):
            object.__setattr__(self, "host_names", names)
            object.__setattr__(self, "hosts", len(names))
        for field in _FIELDS.values():
            if (value := getattr(self, field.name)) is not None or field.name not in _OPTIONAL:
                object.__setattr__(self, field.name, field.check(field.name, value))
        if self.host_names:
            object.__setattr__(self, "host_names", names := host_names(self.host_names))
            if len(names) != self.hosts:
                raise InvalidArgumentError(
                    f"hosts is {self.hosts}, but host_names has {len(names)}; give hosts the names"
                )

    @staticmethod
    def parse(contents: str | bytes) -> Topology:
        """Parses the contents of a topology file."""
        given = dict(_flatten(_read_toml(contents)))
        for key in given:
            if key not in _FIELDS:
                raise InvalidArgumentError(f"unknown key {key}; {_advice_on(key)}")
        if names := _host_list(given.get("hosts")):
            given["hosts"] = len(names)
        required = ["hosts"]
        if _count("hosts", given.get("hosts", 1)) > 1:
            required += ["link.latency", "link.bandwidth"]
        if any(key.startswith("rack.") for key in given):
            required.append("rack.hosts")
        for key in required:
            if key not in given:
                raise InvalidArgumentError(f"{key} is missing; add, say, {_example_line(key)}")
        fields = {_FIELDS[key].name: _FIELDS[key].from_file(key, v) for key, v in given.items()}
        return Topology(**fields, host_names=names)

    def as_toml(self) -> str:
        """The text of its topology file, with figures to six digits."""
        lines = []
        for key, field in _FIELDS.items():
            value = getattr(self, field.name)
            if value is not None and (not key.startswith("rack.") or self.hosts_per_rack):
                lines.append(f"{key} = {field.format(value)}\n")
        if self.host_names:
            lines[0] = f"hosts = {json.dumps(self.host_names, ensure_ascii=False)}\n"
        return "".join(lines)

    @property
    def devices(self) -> int:
        """The number of devices on all hosts together."""
        return self.hosts * self.devices_per_host

    @property
    def uplink_bandwidth(self) -> float:
        """The bandwidth of each rack's uplink, in each direction."""
        return self.bandwidth * (self.hosts_per_rack or self.hosts) / self.oversubscription

    def rack_of(self, host: int) -> int:
        """The number of a host's rack. Both count from 0."""
        return host // (self.hosts_per_rack or self.hosts)

    def check_room(self, what: str, count: int) -> int:
        """Checks that there is a device for each of `count` replicas or workers."""
        if check_count(what, count) > self.devices:
            raise ResourceExhaustedError(
                f"{count:,} {what} need as many devices, but the topology has {self.devices:,} "
                f"(hosts = {self.hosts}, devices_per_host = {self.devices_per_host}); "
                f"set hosts = {-(-count // self.devices_per_host)}, or ask for fewer {what}"
            )
        return int(count)

    def locate(self, hosts: Sequence[str]) -> list[WorkerLocation]:
        """The location of each host. Hosts fill racks as listed, or else in order of name."""
        names = self.host_names or sorted(set(hosts), key=natural_order)
        racks = {name: f"rack{self.rack_of(number)}" for number, name in enumerate(names)}
        return [WorkerLocation(host, racks.get(host, f"unlisted {host}")) for host in hosts]

    def place(self, replicas: int, devices: int) -> list[int]:
        """The host of each device ordinal, as real workers on the first hosts would be placed."""
        hosts = [n // self.devices_per_host for n in range(self.check_room("devices", devices))]
        locations = [WorkerLocation(f"host{host}", f"rack{self.rack_of(host)}") for host in hosts]
        return [hosts[worker] for worker in place(locations, replicas)]


def _host_list(hosts: object) -> tuple[str, ...]:
    """The names that a value of `hosts` gives; none if it is a count."""
    if isinstance(hosts, str) and re.search(r"\[|^\s*[^\W\d].*[\d,]", hosts):
        return host_names([hosts])
    return host_names(hosts) if isinstance(hosts, list | tuple) else ()


def _count(field: str, value: object) -> int:
    is_quoted = isinstance(value, str) and re.fullmatch(r"\s*\d{1,18}\s*", value)
    return check_count(field, int(str(value)) if is_quoted else value)


def _ratio(field: str, value: object) -> float:
    if not (match := re.fullmatch(r"\s*(\d+\.?\d*)\s*(?::\s*(0*[1-9]\d*)|x)?\s*", str(value))):
        raise InvalidArgumentError(f'{field} must be a ratio such as 4 or "4:1", got {value!r}')
    if match[2] and float(match[1]) == 1 < float(match[2]):  # it is written both ways round
        raise InvalidArgumentError(
            f"{field} = {value!r} could mean either; write {match[2]} or {1 / int(match[2]):g}"
        )
    return float(match[1]) / float(match[2] or 1)


def _encryption(field: str, value: object) -> float:
    is_off = value is False or str(value).strip().lower() in ("none", "off")
    return math.inf if is_off else units.bytes_per_second(field, value)


class _Field(NamedTuple):
    """One key of a topology file: how its value is read, checked and written."""

    name: str  # in `Topology`
    read: Callable[[str, object], float]
    example: str

    def check(self, label: str, value: object) -> float:
        if self.read is _count:
            return _count(label, value)
        is_number = isinstance(value, numbers.Real) and not isinstance(value, bool)
        number = float(value) if is_number else self.read(label, value)  # type: ignore[arg-type]
        is_time = self.read is units.seconds
        if not (number >= 0 if is_time else number > 0):
            least = "at least" if is_time else "above"
            raise InvalidArgumentError(f"{label} must be {least} 0, got {value!r}")
        if number == math.inf and self.read is not _encryption:
            raise InvalidArgumentError(f"{label} must be finite, got {value!r}")
        return number

    def format(self, value: float) -> str:
        if self.read in (_count, _ratio):
            return f"{value:.6f}".rstrip("0").rstrip(".")
        if self.read is units.seconds:
            return f'"{value * 1e6:g}us"'
        if self.read is units.size:
            return f'"{value:.0f}B"'
        return '"none"' if value == math.inf else f'"{value / 1e6:g}MB/s"'

    def from_file(self, key: str, value: object) -> Any:
        """Reads a file's value, which must have the unit that Python may leave out."""
        return self.check(key, value if self.read is _ratio else self.read(key, value))


_FIELDS = {
    "hosts": _Field("hosts", _count, "8"),
    "devices_per_host": _Field("devices_per_host", _count, "1"),
    "link.latency": _Field("latency", units.seconds, '"50us"'),
    "link.bandwidth": _Field("bandwidth", units.bytes_per_second, '"10Gbit/s"'),
    "link.jitter": _Field("jitter", units.seconds, '"5us"'),
    "device.speed": _Field("speed", _ratio, "1.5"),
    "device.memory_bandwidth": _Field("memory_bandwidth", units.bytes_per_second, '"20GB/s"'),
    "device.encryption": _Field("encryption", _encryption, '"530MB/s"'),
    "device.message_time": _Field("message_time", units.seconds, '"190us"'),
    "host.memory": _Field("host_memory", units.size, '"64GiB"'),
    "host.memory_bandwidth": _Field("host_memory_bandwidth", units.bytes_per_second, '"100GB/s"'),
    "host.disk_bandwidth": _Field("disk_bandwidth", units.bytes_per_second, '"500MB/s"'),
    "rack.hosts": _Field("hosts_per_rack", _count, "16"),
    "rack.oversubscription": _Field("oversubscription", _ratio, "4"),
    "rack.latency": _Field("rack_latency", units.seconds, '"10us"'),
}


def _read_toml(contents: str | bytes) -> dict[str, Any]:
    if len(contents) > MAX_TEXT_BYTES:
        raise ResourceExhaustedError(f"a topology has {MAX_TEXT_BYTES:,} bytes at most")
    lines = decode_text(contents).replace("\xa0", " ").split("\n")
    try:
        return tomllib.loads("\n".join([*lines, ""]))
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        where = re.search(r"line (\d+)", str(error))
        line = f", in {lines[int(where[1]) - 1].strip():.80}" if where else ""
        if "overwrite" in str(error) or "twice" in str(error):
            advice = "Give each key and each section once"
        elif "=" in line or not where:
            advice = 'A value with a unit goes in plain quotes: "50us"'
        else:
            advice = "A line is key = value, [section] or # comment"
        raise InvalidArgumentError(f"not valid TOML: {error}{line}. {advice}") from None


def _flatten(table: Mapping[str, Any]) -> Iterator[tuple[str, Any]]:
    for key, value in table.items():
        if isinstance(value, dict):
            yield from ((f"{key}.{inner}", each) for inner, each in value.items())
        else:
            yield key, value


def _example_line(key: str) -> str:
    section, _, name = key.rpartition(".")
    place = f"under [{section}]" if section else "before the first section"
    return f"{name} = {_FIELDS[key].example} {place}"


def _advice_on(key: str) -> str:
    """Names a key that is spelled much like it, or the same in another section."""
    key, name = key.lower(), key.rpartition(".")[2].lower()
    misplaced = [k for k, field in _FIELDS.items() if name in (k.rpartition(".")[2], field.name)]
    near = difflib.get_close_matches(key, misplaced or _FIELDS, 1, 0.8) or misplaced
    return (
        f"did you mean {_example_line(near[0])}?" if near else f"the keys are {', '.join(_FIELDS)}"
    )
