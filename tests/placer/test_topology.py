"""Topology files, as people write them and get them wrong."""

import math
import tomllib

import pytest

from compiler.errors import InvalidArgumentError, ResourceExhaustedError
from placer.placement import place
from placer.topology import Topology

TEXT = """hosts = 8
devices_per_host = 1

[link]  # each host's connection, full duplex
latency = "50us"
bandwidth = "10Gbit/s"
"""
EXPECTED = Topology(hosts=8, latency=50e-6, bandwidth=1.25e9)


@pytest.mark.parametrize(
    "rate",
    [
        *("10 Gbps", "1.25GB/s", "10Gb/s", "10gbit", "10000 Mbit/sec", "10GbE", "1e10bps"),
        *("1250MBps", "10 Gigabit/s", "1.25 gigabytes per second"),
    ],
)
def test_rates_have_many_spellings(rate):
    assert Topology.parse(TEXT.replace("10Gbit/s", rate)) == EXPECTED


@pytest.mark.parametrize(
    "time", ["50 \u00b5s", "50\u03bcs", "0.05ms", "50\u00a0usec", "50000 ns", "5e-5 seconds"]
)
def test_times_have_many_spellings(time):
    assert Topology.parse(TEXT.replace("50us", time)).latency == pytest.approx(50e-6)


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16"])
def test_a_file_saved_on_windows_means_the_same(encoding):
    text = TEXT.replace("\n", "\r\n").replace("us", "\u00b5s")
    assert Topology.parse(text.encode(encoding)) == EXPECTED


@pytest.mark.parametrize("text", ["50\u00b5s", '50us" # B\u00fcro "'])
def test_a_file_in_a_legacy_encoding_is_refused_by_line(text):
    with pytest.raises(InvalidArgumentError, match=r"line 5: the byte 0x.* save the file as UTF-8"):
        Topology.parse(TEXT.replace("50us", text).encode("cp1252"))


@pytest.mark.parametrize(
    ("hosts", "names"),
    [
        ('["node[08-11]"]', "node08 node09 node10 node11"),
        ('"n[9-10,3],login"', "n9 n10 n3 login"),
        ('["r[1-2]n[1,2].lab", "x"]', "r1n1.lab r1n2.lab r2n1.lab r2n2.lab x"),
        ('["a, b"]', "a b"),
        # As `scontrol show hostnames` prints them.
        ('"a[1-2] b,,c\\nd,"', "a1 a2 b c d"),
        ('"10.0.0.[8-010]"', "10.0.0.8 10.0.0.9 10.0.0.10"),
        ('"node7"', "node7"),
        ('"a[1-2]b[1-2]c[1-2]"', "a1b1c1 a1b1c2 a2b1c1 a2b1c2 a1b2c1 a1b2c2 a2b2c1 a2b2c2"),
    ],
)
def test_node_lists_are_expanded(hosts, names):
    topology = Topology.parse(TEXT.replace("hosts = 8", f"hosts = {hosts}"))
    assert topology.host_names == tuple(names.split())
    assert topology == Topology(hosts=tomllib.loads(f"x = {hosts}")["x"])
    assert Topology.parse(topology.as_toml()) == topology


@pytest.mark.parametrize(
    "entry", ["n[1-", "n[4-1]", "n[a-c]", "n[1-8:2]", "n{1..4}", "n*", "n[1, 2]", "a;b"]
)
def test_other_ways_to_write_several_hosts_are_refused(entry):
    with pytest.raises(InvalidArgumentError, match="neither one name nor a node list"):
        Topology(hosts=[entry])


def test_a_huge_node_list_is_refused_before_it_is_expanded():
    with pytest.raises(ResourceExhaustedError, match="give their count"):
        Topology(hosts=["n[1-999999999999]"])


def test_quoted_counts_and_pasted_spaces_are_accepted():
    assert Topology.parse(TEXT.replace("hosts = 8", 'hosts =\u00a0"8"')) == EXPECTED


def test_every_section_is_read():
    topology = Topology.parse(
        TEXT + 'jitter = "2us"\n[rack]\nhosts = 4\noversubscription = "5:2"\nlatency = "1us"\n'
        '[device]\nspeed = 2\nencryption = "none"\nmemory_bandwidth = "1GiB/s"\nmessage_time = 0'
    )
    assert (topology.jitter, topology.rack_latency, topology.message_time) == (2e-6, 1e-6, 0)
    assert (topology.speed, topology.encryption, topology.memory_bandwidth) == (2, math.inf, 2**30)
    assert topology.uplink_bandwidth == 2e9
    assert [topology.rack_of(host) for host in (3, 4)] == [0, 1]


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"50us"', "50", r'link.latency = 50 has no unit; write, say, "50us"'),
        ("10Gbit/s", "10", r'link.bandwidth .* has no unit; write, say, "10Gbit/s"'),
        ("10Gbit/s", "10GB", "link.bandwidth .* not in bits or bytes per second"),
        ("10Gbit/s", "10gb/s", "could be bits or bytes"),
        ("10Gbit/s", "10GBPS", "could be bits or bytes"),
        ("10Gbit/s", "1,25GB/s", "no comma"),
        ("10Gbit/s", "0Gbit/s", "link.bandwidth must be above 0"),
        ("50us", "-50us", "link.latency must be a number, not negative"),
        ("50us", "1e999s", "link.latency must be finite"),
        ('"50us"', "50us", "line 5.*latency = 50us.*quotes"),
        (
            "bandwidth",
            "bandwith",
            r"unknown key link.bandwith; did you mean bandwidth = .*\[link\]",
        ),
        ("[link]", "", r"unknown key latency; did you mean latency = .* under \[link\]"),
        ("[link]", "[racks]\nhosts = 4\n[link]", r"did you mean hosts = 16 under \[rack\]"),
        ("[link]", '[rack]\nuplink = "1Gbps"\n[link]', "the keys are .*rack.oversubscription"),
        ("[link]", '[rack]\nhosts = 4\noversubscription = "1:4"\n[link]', "write 4 or 0.25"),
        ("[link]", "hosts = 4\n[link]", "line 4.*Give each key and each section once"),
        ('"10Gbit/s"', "1e9", r'has no unit; write, say, "1e\+09bit/s"'),
        ("10Gbit/s", "1 000 Mbps", "no comma or space"),
        ("hosts = 8", "", "hosts is missing; add"),
        ("hosts = 8", "hosts = 2.5", "hosts must be an integer"),
        ('latency = "50us"', "", "link.latency is missing"),
        ("[link]", "[rack]\noversubscription = 4\n[link]", "rack.hosts is missing"),
    ],
)
def test_an_error_names_the_field_and_the_fix(old, new, message):
    with pytest.raises(InvalidArgumentError, match=message):
        Topology.parse(TEXT.replace(old, new))


def test_more_replicas_than_devices_says_how_many_hosts_would_do():
    with pytest.raises(ResourceExhaustedError, match=r"9 replicas .* has 4 .* set hosts = 5"):
        Topology(hosts=2, devices_per_host=2).check_room("replicas", 9)


def test_the_placer_keeps_a_computation_on_one_host_and_racks_in_order():
    assert Topology(hosts=2, devices_per_host=4).place(3, 8)[:6] == [0, 0, 0, 1, 1, 1]
    assert Topology(hosts=24, hosts_per_rack=2).place(24, 24) == list(range(24))


def test_real_hosts_fill_racks_as_listed_or_else_by_name():
    def seated(hosts_line, arrivals):
        text = f'{hosts_line}\nrack.hosts = 2\nlink.latency = "1ms"\nlink.bandwidth = "1Gbps"'
        locations = Topology.parse(text).locate(arrivals)
        return [(locations[w].host, locations[w].rack) for w in place(locations, len(arrivals))]

    by_name = [("n1", "rack0"), ("n2", "rack0"), ("n10", "rack1")]
    assert seated("hosts = 3", ["n10", "n2", "n1"]) == by_name
    listed = [("a", "rack0"), ("c", "rack0"), ("b", "rack1"), ("0", "unlisted 0")]
    assert seated('hosts = ["c", "a", "b"]', ["0", "a", "b", "c"]) == listed
    assert Topology(hosts=["c", "a"]) == Topology(hosts=2, host_names=("c", "a"))
    with pytest.raises(InvalidArgumentError, match="hosts lists 'a' 2 times"):
        seated('hosts = ["a", "b", "a"]', [])
    with pytest.raises(InvalidArgumentError, match="a count, or names"):
        seated("hosts = [1, 2]", [])


@pytest.mark.parametrize(
    ("text", "nbytes"), [("64GiB", 64 << 30), ("1.5 TB", 15e11), ("8Gi", 8 << 30)]
)
def test_a_hosts_memory_is_read_and_written(text, nbytes):
    topology = Topology.parse(f'{TEXT}[host]\nmemory = "{text}"\ndisk_bandwidth = "1GB/s"')
    assert (topology.host_memory, topology.disk_bandwidth) == (nbytes, 1e9)
    assert Topology.parse(topology.as_toml()) == topology


@pytest.mark.parametrize("text", ["64", '"64G"', '"64Gb"', '"64GB/s"'])
def test_a_size_that_is_not_plainly_bytes_is_refused(text):
    with pytest.raises(InvalidArgumentError, match='"64GB" or "64GiB"'):
        Topology.parse(f"{TEXT}[host]\nmemory = {text}")
