"""Compiled programs, the launch of their runs, and the host's end of their queues."""
