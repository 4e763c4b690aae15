"""Fourier transforms by NumPy, which is single-threaded."""

import numpy as np

from compiler.hlo.types import Array


def transform(operand: Array, result: Array, *, fft_type: str) -> None:
    """Transforms the middle dimension of three."""
    with np.errstate(all="ignore"):
        if fft_type == "IRFFT":
            np.fft.irfft(operand, result.shape[1], axis=1, out=result)
        else:
            getattr(np.fft, fft_type.lower())(operand, axis=1, out=result)
