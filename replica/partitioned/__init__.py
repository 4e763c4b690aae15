"""Dumps of pmap, shard_map and sharded jit programs, run with one partition on each replica."""
