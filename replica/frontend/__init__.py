"""Traces plain NumPy functions into computations."""

from replica.frontend import numpy as numpy  # loading it is what implements NumPy
