"""Profiles, timelines and snapshots."""
