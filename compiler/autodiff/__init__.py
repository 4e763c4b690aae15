"""Reverse-mode differentiation of computations."""
