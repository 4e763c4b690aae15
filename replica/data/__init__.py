"""The real data on which the demo and the examples run. README.md here gives its credit."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def digits() -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """The 1,797 UCI handwritten digits: rows of 64 pixels from 0 to 1, and their labels."""
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.float32, delimiter=",")
    return table[:, :-1] / np.float32(16), table[:, -1].astype(np.int32)
