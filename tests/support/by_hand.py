"""Starts the commands of a cluster by hand, on loopback or on test hosts."""

import contextlib
import os
import socket
import subprocess
import sys
from pathlib import Path

from transport.messages.keys import Keys

REPLICA = [sys.executable, "-P", "-m", "replica"]


class Commands(contextlib.ExitStack):
    """Everything that they print is in `log`. Leaving the block ends them."""

    def __init__(self, folder, address=None, **environment):
        super().__init__()
        self.keys, self.log = Path(folder, "keys"), Path(folder, "log")
        self.address = address or free_address()
        self.environment = {**os.environ, **environment}
        Keys.generate().save(self.keys)

    def serve(self, *options, host=None):
        return self._start(["serve", "--listen", self.address, *options], host)

    def worker(self, host, *options, program=REPLICA):
        """`host` is a test host, or a name to go by on this one."""
        return self._start(["worker", "--connect", self.address, *options], host, program)

    def _start(self, arguments, host, program=REPLICA):
        command = [*program, *map(str, arguments), "--keys", str(self.keys)]
        with self.log.open("a") as log:
            options = {"stdout": log, "stderr": log, "env": self.environment}
            if hasattr(host, "start"):
                return host.start(command, **options)
            options["env"] = {**self.environment, "REPLICA_HOST": host or ""}
            process = self.enter_context(subprocess.Popen(command, **options))
        self.callback(process.kill)
        return process


def free_address():
    """On a loopback address of this process's own, where no other test can take the port."""
    ip = ".".join(map(str, (127, *(os.getpid() + (1 << 16)).to_bytes(3))))
    with socket.create_server((ip, 0)) as probe:
        return f"tcp://{ip}:{probe.getsockname()[1]}"
