"""Where every value lives during a run."""
