"""Layers, optimisers and random numbers, for traced functions and plain NumPy alike."""
