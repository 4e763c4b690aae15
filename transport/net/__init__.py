"""Collectives and channels between hosts."""
