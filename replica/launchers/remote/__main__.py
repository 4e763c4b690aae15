"""How a Ray actor starts its worker. The keys come on standard input, whose end ends the worker."""

import os
import sys
import threading
import traceback

from replica.launchers.remote.worker import work_for
from transport.messages.keys import Keys


def end_with_parent() -> None:
    os.read(sys.stdin.fileno(), 1)
    os._exit(0)


coordinator, listen, name, threads = sys.argv[1:]
keys = Keys.from_bytes(sys.stdin.buffer.readline().rstrip(b"\n"))
threading.Thread(target=end_with_parent, daemon=True).start()
try:
    work_for(coordinator, keys, int(threads), listen=listen, name=name, outlives_coordinator=False)
except BaseException:
    traceback.print_exc()
    os._exit(1)
os._exit(0)  # a program may still be running, and there is nothing to flush
