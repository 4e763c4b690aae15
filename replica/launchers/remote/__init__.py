"""Clusters of several hosts: started by hand, under MPI or Slurm, or on Ray."""
