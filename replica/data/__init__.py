"""Sources of batches for `run_steps`, and the digits on which the demo and the examples run."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray


def digits() -> tuple[NDArray[np.float32], NDArray[np.int32]]:
    """Loads the 1,797 UCI handwritten digits: rows of 64 pixels from 0 to 1, and their labels.

    README.md in this folder gives their credit.
    """
    table = np.loadtxt(Path(__file__).with_name("digits.csv.gz"), np.float32, delimiter=",")
    return table[:, :-1] / np.float32(16), table[:, -1].astype(np.int32)
