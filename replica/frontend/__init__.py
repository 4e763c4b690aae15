"""Traces plain NumPy functions into computations."""

from replica.frontend import functions as functions  # loading them is what implements NumPy
