"""Writes a run's checkpoints, and decides whether a call may resume from one."""
