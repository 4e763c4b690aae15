"""Kernels and the control function that calls them."""
