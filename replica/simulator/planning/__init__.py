"""`plan`: the time, memory and cost of a `run_steps` job on each number of hosts."""
