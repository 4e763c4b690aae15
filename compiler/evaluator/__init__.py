"""Runs computations in NumPy, as the reference for compiled code and to fold constants."""
