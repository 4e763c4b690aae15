"""The textbook algorithms in NumPy, for one matrix each, with LAPACK's conventions."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from compiler.hlo.types import Array


def getrf(given: Array) -> tuple[Any, ...]:
    a, pivots, info = given.copy(), [], 0
    for j in range(min(a.shape)):
        pivot = j + int(np.argmax(abs(a[j:, j].real) + abs(a[j:, j].imag)))
        pivots.append(pivot + 1)
        a[[j, pivot]] = a[[pivot, j]]
        if a[j, j] == 0:
            info = info or j + 1
        else:
            a[j + 1 :, j] /= a[j, j]
        a[j + 1 :, j + 1 :] -= np.outer(a[j + 1 :, j], a[j, j + 1 :])
    return a, pivots, info


def potrf(given: Array, *, uplo: str) -> tuple[Any, ...]:
    """The other triangle keeps its contents."""
    result = given.copy()
    a = result if uplo == "L" else result.T
    for j in range(len(a)):
        a[j:, j] -= a[j:, :j] @ a[j, :j].conj()
        if not a[j, j].real > 0:
            return result, j + 1
        a[j, j] = np.sqrt(a[j, j].real)
        a[j + 1 :, j] /= a[j, j].real
    return result, 0


def trsm(a: Array, b: Array, *, side: str, uplo: str, trans_x: str, diag: str) -> tuple[Any, ...]:
    result = b.copy()
    a, x = a.conj() if trans_x == "C" else a, result if side == "L" else result.T
    flipped = (trans_x != "N") != (side == "R")
    a = a.T if flipped else a
    if (uplo == "L") == flipped:
        a, x = a[::-1, ::-1], x[::-1]
    for i in range(len(a)):
        x[i] -= a[i, :i] @ x[:i]
        if diag == "N":
            x[i] /= a[i, i]
    return (result,)


REFERENCES: dict[str, Callable[..., tuple[Any, ...]]] = {
    "getrf": getrf,
    "potrf": potrf,
    "trsm": trsm,
}
