"""Finds what a Python function depends on, to tell when its trace has gone stale."""
