"""Which device runs which replica. No I/O."""
