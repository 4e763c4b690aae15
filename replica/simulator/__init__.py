"""Clusters in virtual time: `cluster` runs one with real values, and `predict` without them."""
