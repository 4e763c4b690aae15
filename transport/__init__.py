"""Bytes between processes. Knows no HLO."""
