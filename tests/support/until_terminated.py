"""A user's script that trains until it is told to end, and only then writes a checkpoint.

It prints "going" and its workers' pids once it is under way. Its last argument is the folder.
"""

import os
import sys
import time
from pathlib import Path

import numpy as np

import replica


def has_checkpoint(folder):
    return any(Path(folder).glob("*/manifest.json"))


def main():
    os.fsync = lambda descriptor: time.sleep(0.3)  # a slow disk, which an early SIGKILL would beat
    with replica.connect() as client:
        pids = [device.pid for device in client.devices]
        client.run_steps(
            lambda state, batch, mask: (state + replica.psum(np.int64(1)), None),
            np.int64(0),
            10**9,
            callback=lambda step, _: print("going", *pids, flush=True) if step == 3 else None,
            checkpoint=sys.argv[-1],
            checkpoint_every=10**9,
        )


if __name__ == "__main__":
    main()
