"""A cluster that computes real values in this process, in virtual time."""
