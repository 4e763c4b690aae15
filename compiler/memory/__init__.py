"""Memory planning (XLA's buffer assignment): where every value lives during a run."""
