"""One record per opcode, one file per family. `catalogue.OPS` lists them all."""
