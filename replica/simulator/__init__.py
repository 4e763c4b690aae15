"""Clusters in virtual time: `cluster` runs one with real values, and `prediction` without them."""
