"""Profiles, timelines, snapshots and the status of a cluster."""
