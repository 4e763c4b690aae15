"""Compiled programs, and the launch of their runs."""
