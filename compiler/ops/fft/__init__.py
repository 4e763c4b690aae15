"""The discrete Fourier transform."""

from compiler.ops.fft.record import fft

__all__ = ["fft"]
