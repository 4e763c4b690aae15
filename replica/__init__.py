"""Compile an array program once and run it on many worker processes."""
