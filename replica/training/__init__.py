"""Runs a step over a dataset as one native loop, and survives crashes with the same bits."""
