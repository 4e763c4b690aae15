"""The op records: one for each opcode, grouped in families. `catalogue.OPS` lists them all.

A record is called with its HLO attributes: `transpose(x, dimensions=(1, 0))`. Its past participle,
as in `transposed(x, (1, 0))`, is a shorthand that takes plain Python values, and adds no
instruction where none is needed.

A family imports only those below it. The few rules that need an op from above, as the gradient of
broadcast needs reduce, get it from `compiler.hlo.instruction.find_op`.
"""
