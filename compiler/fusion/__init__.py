"""Fusion and scheduling: which instructions share a kernel, and in what order kernels run.

Fusion works at three levels, from one fact about each read (`Access.rows`): with reader and operand
each cut into n equal contiguous parts, does part i read only part i?

1. `materialization` decides which values are stored. The rest are recomputed where they are read.
2. Stored values of equal size that read each other only in place share a `LoopNest`.
3. A `FusionGroup` runs several nests on one block of rows before it goes on to the next.
"""
