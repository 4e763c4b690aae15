"""The ways to start a cluster's workers: as child processes, by hand, under MPI, or on Ray."""
