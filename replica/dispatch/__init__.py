"""Compiles functions, places their arguments, and calls them in process or on a cluster."""
