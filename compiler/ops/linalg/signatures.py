"""The shapes and options of the LAPACK routines, as JAX calls them.

An array is spelled as a type and then its dimensions after the batch, so `Tmn` is an m by n
matrix. T is the routine's type, R its real counterpart, C its complex one, and I is s32. The
operands fix the letters, but for k, which is min(m, n), and e, which is n - 1.
"""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeAlias

from compiler.errors import InvalidArgumentError, ResourceExhaustedError
from compiler.hlo.shape import Shape
from compiler.hlo.types import C64, C128, F32, F64, S32, ElementType, complex_type
from compiler.ops.checks import listed, one_or_tuple

Options: TypeAlias = Mapping[str, Any]

TYPE_LETTERS = {F32: "s", F64: "d", C64: "c", C128: "z"}
COMPLEX_NAMES = {"orgqr": "ungqr", "ormqr": "unmqr", "syevd": "heevd", "sytrd": "hetrd"}

# LAPACK counts in 32 bits, and wants work arrays of several times a matrix's size.
MAX_MATRIX_ELEMENTS = 1 << 28


@dataclass(frozen=True)
class Signature:
    """A routine's operands, results and options. An option lists its letters, or is a number."""

    operands: str
    results: str | Callable[[Options, bool], str]  # from the options, and whether T is complex
    options: Mapping[str, str] = field(default_factory=dict)
    requirement: str = ""
    holds: Callable[..., bool] = lambda **_: True  # of the dimensions and options, by name


def _svd_results(options: Options, is_complex: bool) -> str:
    return "Tmn Rk Tmm Tnn I" if options["mode"] == "A" else "Tmn Rk Tmk Tkn I"


SIGNATURES = {
    "getrf": Signature("Tmn", "Tmn Ik I"),
    "potrf": Signature("Tnn", "Tnn I", {"uplo": "LU"}),
    "trsm": Signature(
        "Trr Tmn",
        "Tmn",
        {"side": "LR", "uplo": "LU", "trans_x": "NTC", "diag": "NU"},
        "the triangle to match the side of the other matrix that it stands on",
        lambda r, m, n, side, **_: r == (m if side == "L" else n),
    ),
    "gtsv": Signature("Tn Tn Tn Tnr", "Tn Tn Tn Tnr I"),
    "geqrf": Signature("Tmn", "Tmn Tk"),
    "geqp3": Signature("Tmn In", "Tmn In Tk"),
    "orgqr": Signature(
        "Tmn Tr", "Tmn", {}, "rows >= columns >= reflectors", lambda m, n, r, **_: m >= n >= r
    ),
    "ormqr": Signature(
        "Tmn Tr Tpq",
        "Tpq",
        {"left": "", "transpose": ""},
        "reflectors that fit their matrix and the side that they stand on",
        lambda m, k, r, p, q, left, **_: r <= k and m == (p if left else q),
    ),
    "syevd": Signature("Tnn", "Tnn Rn I", {"mode": "NV", "uplo": "LU"}),
    "gesdd": Signature("Tmn", _svd_results, {"mode": "ASN"}),
    "gesvd": Signature("Tmn", _svd_results, {"mode": "ASN"}),
    "geev": Signature(
        "Tnn",
        lambda _, is_complex: "Tn Tnn Tnn I" if is_complex else "Tn Tn Cnn Cnn I",
        {"compute_left": "NV", "compute_right": "NV"},
    ),
    "gees": Signature(
        "Tnn",
        lambda _, is_complex: "Tnn Tnn Tn I I" if is_complex else "Tnn Tnn Tn Tn I I",
        {"mode": "NV", "sort": "N"},
    ),
    "gehrd": Signature(
        "Tnn",
        "Tnn Te I",
        {"low": "", "high": ""},
        "1 <= low <= high <= n",
        lambda n, low, high, **_: 1 <= low <= high <= n or n == 0,
    ),
    "sytrd": Signature("Tnn", "Tnn Rn Re Te I", {"uplo": "LU"}),
}


def typed_name(routine: str, type: ElementType) -> str:
    """LAPACK's own name for a routine of this type, such as "zheevd" for "syevd"."""
    name = COMPLEX_NAMES.get(routine, routine) if type.is_complex else routine
    return TYPE_LETTERS[type] + name


def batch_dims(routine: str, first_operand: Shape) -> tuple[int, ...]:
    own_rank = len(SIGNATURES[routine].operands.split()[0]) - 1
    return first_operand.dims[:-own_rank]


def result_shape(routine: str, operands: Sequence[Shape], options: Options) -> Shape:
    """Verifies a call, and returns the shape of its result."""
    signature = SIGNATURES[routine]
    _check_options(routine, options)
    sizes = _bind_sizes(routine, operands)
    if not signature.holds(**sizes, **options):
        raise InvalidArgumentError(
            f"{routine}: needs {signature.requirement}, got {listed(operands)} and {dict(options)}"
        )
    results, is_complex = signature.results, operands[0].type.is_complex
    spelling = results if isinstance(results, str) else results(options, is_complex)
    shapes = _parse_shapes(routine, spelling, operands[0], sizes)
    own_rank = slice(len(batch_dims(routine, operands[0])), None)
    for shape in (*operands, *shapes):
        if shape.with_dims(shape.dims[own_rank]).size > MAX_MATRIX_ELEMENTS:
            raise ResourceExhaustedError(f"{routine}: {shape} passes the limit of 2**28 a matrix")
    return one_or_tuple(shapes)


def _check_options(routine: str, options: Options) -> None:
    known = SIGNATURES[routine].options
    if options.keys() != known.keys():
        raise InvalidArgumentError(f"{routine}: takes the options {[*known]}, got {[*options]}")
    for name, letters in known.items():
        if letters and options[name] not in [*letters]:
            raise InvalidArgumentError(
                f"{routine}: {name} must be one of {[*letters]}, got {options[name]!r}"
            )


def _bind_sizes(routine: str, operands: Sequence[Shape]) -> dict[str, int]:
    spelling = SIGNATURES[routine].operands
    if not operands or operands[0].type not in TYPE_LETTERS:
        raise InvalidArgumentError(
            f"{routine}: takes f32, f64, c64 or c128, got {listed(operands)}"
        )
    sizes = dict.fromkeys(spelling, 0)
    for word, operand in zip(spelling.split(), operands):
        sizes.update(zip(word[:0:-1], operand.dims[::-1]))
    if list(operands) != _parse_shapes(routine, spelling, operands[0], sizes):
        wanted = " and ".join(f"[..., {', '.join(word[1:])}]" for word in spelling.split())
        raise InvalidArgumentError(
            f"{routine}: takes {wanted} of one type and batch, got {listed(operands)}"
        )
    return sizes | {"k": min(sizes.get("m", 0), sizes["n"]), "e": max(sizes["n"] - 1, 0)}


def _parse_shapes(
    routine: str, spelling: str, first: Shape, sizes: Mapping[str, int]
) -> list[Shape]:
    type, batch = first.type, batch_dims(routine, first)
    types = {"T": type, "R": type.real, "C": complex_type(type.real), "I": S32}
    return [
        Shape(types[word[0]], (*batch, *(sizes[letter] for letter in word[1:])))
        for word in spelling.split()
    ]
