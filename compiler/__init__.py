"""Computation in, object code out. Knows no processes."""
