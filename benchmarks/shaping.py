"""Makes test hosts' links behave like real ones: steadily rate-limited, and delayed."""

import contextlib
import subprocess
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path


def limit(host, mbits: int) -> None:
    _limit(host._namespace, host.interface, mbits)
    _limit(host._switch, host._port, mbits)


def choose_tcp(host, congestion_control: str) -> None:
    host.run(["sh", "-c", f"echo {congestion_control} > /proc/sys/net/ipv4/tcp_congestion_control"])


def rack(hosts, mbits: int) -> None:
    """Moves some hosts to a switch of their own, with an uplink of that rate."""
    switch = hosts[0]._switch
    bridge, near, far = (hosts[0]._port + end for end in ("rack", "up", "down"))
    for change in (
        f"link add {bridge} up type bridge",
        f"link add {near} up master {bridge} type veth peer name {far}",
        f"link set {far} up master bridge0",
        *(f"link set {host._port} master {bridge}" for host in hosts),
    ):
        _run(f"ip -n {switch} {change}")
    _limit(switch, near, mbits)
    _limit(switch, far, mbits)


def _limit(namespace: str, device: str, mbits: int) -> None:
    """With a bucket of a third of a millisecond, as a larger one lets whole messages through."""
    bucket = f"tbf rate {mbits}mbit burst {max(1600, 40 * mbits)} latency 1s"
    _run(f"tc -n {namespace} qdisc replace dev {device} root {bucket}")


@contextlib.contextmanager
def delayed(host, milliseconds: int) -> Iterator[None]:
    """Passes both directions through VDE's wirefilter, which needs no netem in the kernel."""
    near, far, bridge = (host._port + end for end in ("near", "far", "bridge"))
    for change in (
        f"link add {bridge} up type bridge",
        f"tuntap add {near} mode tap",
        f"tuntap add {far} mode tap",
        f"link set {near} up master {bridge} txqueuelen 10000",
        f"link set {far} up master bridge0 txqueuelen 10000",
        f"link set {host._port} master {bridge}",
    ):
        _run(f"ip -n {host._switch} {change}")
    with contextlib.ExitStack() as stack:
        hub = Path(stack.enter_context(tempfile.TemporaryDirectory()), "hub")
        for command in (
            f"vde_switch --hub --tap {near} --sock {hub}",
            f"wirefilter -v {hub}:tap://{far} -d {milliseconds}",
        ):
            words = f"ip netns exec {host._switch} {command}".split()
            quiet = dict.fromkeys(("stdout", "stderr"), subprocess.DEVNULL)
            process = subprocess.Popen(words, stdin=subprocess.PIPE, **quiet)
            stack.enter_context(process)
            stack.callback(process.kill)
            while not (hub / "ctl").exists():
                if process.poll() is not None:
                    raise SystemExit(f"`{command}` failed; install vde-switch and vde-wirefilter")
                time.sleep(0.01)
        yield


def _run(command: str) -> None:
    subprocess.run(command.split(), check=True)
