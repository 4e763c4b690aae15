"""Compensated summation, whose error does not grow with the length of a sum.

A loop adds a run of terms with plain additions, and then calls `carry`. That adds the run to the
total, and the rounding error of this addition starts the next run.
"""

from __future__ import annotations

from compiler.lir.maths.floats import is_finite
from compiler.lir.value import Value

RUN_TERMS = 256
MAX_PLAIN_TERMS = 2 * RUN_TERMS  # a sum up to this long is not cut into runs


def carry(total: Value, run: Value) -> tuple[Value, Value]:
    """The new total and its rounding error, by Dekker's two-sum. For real or complex floats."""
    if total.parts:
        real, imag = map(carry, total.parts, run.parts)
        return Value.complex(real[0], imag[0]), Value.complex(real[1], imag[1])
    new = total + run
    error = run - (new - total)
    return new, is_finite(error).select(error, 0)
