"""Test hosts: network namespaces on a bridge of their own, with no route out."""

import contextlib
import functools
import os
import secrets
import shutil
import signal
import subprocess
import time
from pathlib import Path


@functools.cache
def why_not():
    """Why this machine cannot have test hosts, or None if it can."""
    if missing := [tool for tool in ("ip", "tc", "nft", "unshare") if not shutil.which(tool)]:
        return f"test hosts need {', '.join(missing)} (iproute2, nftables, util-linux)"
    try:
        with _namespace():
            return None
    except RuntimeError as error:
        return f"test hosts need the right to make network namespaces: {error}"


@contextlib.contextmanager
def hosts(count, rate=None):
    """Connected hosts. `rate`, such as "1gbit", limits each one's link in each direction.

    Whatever runs on them is ended with the block.
    """
    with contextlib.ExitStack() as stack:
        switch = stack.enter_context(_namespace())
        _run(f"ip -n {switch} link add bridge0 up type bridge")
        made = [Host(n, stack.enter_context(_namespace()), switch) for n in range(count)]
        for host in made:
            stack.callback(host.end_processes)
            if rate:
                host.limit(rate)
        yield made


class Host:
    interface = "eth0"

    def __init__(self, number, namespace, switch):
        self.name, self.ip = f"host{number}", f"10.77.0.{number + 1}"
        self._namespace, self._switch, self._port = namespace, switch, f"port{number}"
        self._started = []
        self._enter = f"ip netns exec {namespace}"
        # Put before a command, this runs it on the host, under the host's own name.
        rename = f'echo {self.name} > /proc/sys/kernel/hostname && exec "$@"'
        self.prefix = [*self._enter.split(), "unshare", "--uts", "sh", "-c", rename, "sh"]
        peer = f"peer name {self.interface} netns {namespace}"
        _run(f"ip -n {switch} link add {self._port} up master bridge0 type veth {peer}")
        _run(f"ip -n {namespace} address add {self.ip}/24 dev {self.interface}")
        _run(f"ip -n {namespace} link set {self.interface} up")
        _run(f"ip -n {namespace} link set lo up")

    def start(self, command, **options):
        options = {"stdin": subprocess.DEVNULL, "text": True, **options}
        self._started.append(subprocess.Popen([*self.prefix, *map(str, command)], **options))
        return self._started[-1]

    def run(self, command, timeout=150, **options):
        """The standard output of a command that must succeed."""
        process = self.start(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, **options)
        output, errors = process.communicate(timeout=timeout)
        assert process.returncode == 0, f"status {process.returncode}\n{output}\n{errors}"
        return output

    def limit(self, rate):
        for namespace, device in ((self._namespace, self.interface), (self._switch, self._port)):
            bucket = f"tbf rate {rate} burst 128kb latency 20ms"
            _run(f"tc -n {namespace} qdisc replace dev {device} root {bucket}")

    def sent_bytes(self):
        return int(_run(f"{self._enter} cat /sys/class/net/{self.interface}/statistics/tx_bytes"))

    def cut(self, spared_port=None):
        """Drops all packets to and from other hosts, but for those of one TCP port, if given."""
        spared = f"tcp sport {spared_port} accept; tcp dport {spared_port} accept;"
        rules = f"ip saddr {self.ip} drop; ip daddr {self.ip} drop;"
        chain = f"type filter hook forward priority 0; {spared if spared_port else ''} {rules}"
        table = f"table bridge {self._port} {{ chain cut {{ {chain} }}; }}"
        _run(f"ip netns exec {self._switch} nft -f -", table)

    def heal(self):
        _run(f"ip netns exec {self._switch} nft delete table bridge {self._port}")

    def end_processes(self):
        """The namespace is this object's own, so all that runs in it was started here."""
        deadline = time.monotonic() + 20
        for process in self._started:
            process.kill()
            process.wait()
        while pids := _run(f"ip netns pids {self._namespace}").split():
            assert time.monotonic() < deadline, f"processes {pids} cannot be ended"
            for pid in pids:
                with contextlib.suppress(ProcessLookupError):
                    os.kill(int(pid), signal.SIGKILL)
            time.sleep(0.05)


def has_route_out():
    """Whether this process can reach anything but loopback and test hosts."""
    routes = Path("/proc/net/route").read_text().splitlines()[1:]
    return any(route.split()[1] != "00004D0A" for route in routes)  # 10.77.0.0


@contextlib.contextmanager
def _namespace():
    name = f"replica-{os.getpid()}-{secrets.token_hex(4)}"
    _run(f"ip netns add {name}")
    try:
        yield name
    finally:
        _run(f"ip netns delete {name}")


def _run(command, text=""):
    done = subprocess.run(command.split(), input=text, capture_output=True, text=True)
    if done.returncode:
        raise RuntimeError(f"`{command}` failed: {done.stderr.strip()}")
    return done.stdout
