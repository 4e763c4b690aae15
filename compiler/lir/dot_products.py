"""The instructions that add a short dot product to each 32-bit lane of a vector.

Each takes *words*: 32 bits that hold two or four neighbouring terms of one factor.
"""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import dataclass

from compiler.hlo.types import BF16, F32, S8, S16, U8, U16, U32, ElementType, integer_type
from compiler.lir.target import Target
from compiler.lir.value import Value, concatenate, interleave, spell_type


@dataclass(frozen=True)
class DotProduct:
    """One instruction, by the types of its factors."""

    left: ElementType
    right: ElementType
    feature: str  # that the target needs, or else its architecture
    vector_bytes: int
    intrinsic: str
    accumulates: bool = True  # whether it takes the total too
    is_swapped: bool = False  # whether it takes the right factor first

    @property
    def terms(self) -> int:
        """How many elements a word holds."""
        return 4 // self.left.bytes

    def add(self, total: Value, left: Value, right: Value) -> Value:
        """`total` plus the products of two vectors of words, of any length."""
        lanes, sums = self.vector_bytes // 4, []
        for first in range(0, total.lanes, lanes):
            picks = [min(n, total.lanes) for n in range(first, first + lanes)]
            parts = (x.splat(lanes) if x.lanes == 1 else x.shuffle(picks) for x in (left, right))
            before = total.splat(lanes) if total.lanes == 1 else total.shuffle(picks)
            sums.append(self._add_register(before, *parts))
        return concatenate(sums).shuffle(range(total.lanes))

    def _add_register(self, total: Value, left: Value, right: Value) -> Value:
        f, lanes = total.f, total.lanes
        spelled = (
            f"<{lanes * self.terms} x {'bfloat' if self.left is BF16 else spell_type(self.left)}>"
        )
        words = (right, left) if self.is_swapped else (left, right)
        factors = [f.emit(U32, lanes, f"bitcast {x} to {spelled}", x) for x in words]
        arguments = [str(total)] * self.accumulates + [f"{spelled} {x.text}" for x in factors]
        text = f"call {total.spelled_type} @llvm.{self.intrinsic}({', '.join(arguments)})"
        result = f.emit(total.type, lanes, text, total, *factors)
        return result if self.accumulates else total + result


# The fastest come first. The integer ones wrap and never saturate, so all are exact.
DOT_PRODUCTS = (
    DotProduct(BF16, BF16, "avx512bf16", 64, "x86.avx512bf16.dpbf16ps.512"),
    DotProduct(U8, S8, "avx512vnni", 64, "x86.avx512.vpdpbusd.512"),
    DotProduct(S8, U8, "avx512vnni", 64, "x86.avx512.vpdpbusd.512", is_swapped=True),
    DotProduct(S16, S16, "avx512vnni", 64, "x86.avx512.vpdpwssd.512"),
    DotProduct(S16, S16, "avx512bw", 64, "x86.avx512.pmaddw.d.512", accumulates=False),
    DotProduct(U8, S8, "avxvnni", 32, "x86.avx512.vpdpbusd.256"),
    DotProduct(S8, U8, "avxvnni", 32, "x86.avx512.vpdpbusd.256", is_swapped=True),
    DotProduct(S16, S16, "avxvnni", 32, "x86.avx512.vpdpwssd.256"),
    DotProduct(S16, S16, "avx2", 32, "x86.avx2.pmadd.wd", accumulates=False),
    DotProduct(S16, S16, "x86_64", 16, "x86.sse2.pmadd.wd", accumulates=False),
    DotProduct(BF16, BF16, "bf16", 16, "aarch64.neon.bfdot.v4f32.v8bf16"),
    DotProduct(S8, S8, "dotprod", 16, "aarch64.neon.sdot.v4i32.v16i8"),
    DotProduct(U8, U8, "dotprod", 16, "aarch64.neon.udot.v4i32.v16i8"),
)


def dot_products(target: Target) -> list[DotProduct]:
    features = target.needs | {target.architecture}
    return [x for x in DOT_PRODUCTS if x.feature in features]


def dot_product_for(left: ElementType, total: ElementType, target: Target) -> DotProduct | None:
    """The instruction for a left factor of this type; None if it has the type of the total."""
    return None if left is total else next(x for x in dot_products(target) if x.left is left)


def term_bits(x: Value, type: ElementType) -> Value:
    """The bits that a word holds for elements of this type."""
    if type is BF16 and x.type is F32:
        return x.bitcast(U16).shuffle(range(1, 2 * x.lanes, 2))
    return x.bitcast(integer_type(type.bits, signed=False))


def nearest_bf16_bits(x: Value) -> Value:
    """`term_bits` of f32 that are not rounded yet, with AVX-512 BF16. Subnormals become zero."""
    f, halves = x.f, []
    for first in range(0, x.lanes, 32):
        low, high = (
            x.shuffle([min(n + k, x.lanes - 1) for k in range(16)]) for n in (first, first + 16)
        )
        text = f"call <32 x bfloat> @llvm.x86.avx512bf16.cvtne2ps2bf16.512({high}, {low})"
        both = f.emit(U16, 32, text, high, low)
        halves.append(f.emit(U16, 32, f"bitcast <32 x bfloat> {both.text} to <32 x i16>", both))
    return concatenate(halves).shuffle(range(x.lanes))


def join_words(terms: Sequence[Value]) -> Value:
    """The words whose n-th terms have the bits in the n-th of these vectors."""
    lanes, register = max(x.lanes for x in terms), terms[0].f.target.vector_bytes
    terms = [x.splat(lanes) for x in terms]
    if terms[0].type is U8 and register > 16 and lanes % register == 0:
        spans = (range(first, first + register) for first in range(0, lanes, register))
        return concatenate([_join_in_blocks([x.shuffle(span) for x in terms]) for span in spans])
    while len(terms) > 1:
        wider = U16 if terms[0].type is U8 else U32
        terms = [interleave(pair).bitcast(wider) for pair in zip(terms[::2], terms[1::2])]
    return terms[0]


def _join_in_blocks(rows: Sequence[Value]) -> Value:
    """`join_words` for four registers of bytes, of which x86 interleaves only 16-byte blocks.

    Each register's words are first put in the order that makes up for this.
    """

    def unpack(a: Value, b: Value, half: int) -> Value:
        block = 16 // a.type.bytes
        kept = (n for n in range(a.lanes) if n % block // (block // 2) == half)
        return a.shuffle([n + side for n in kept for side in (0, a.lanes)], b)

    blocks = rows[0].lanes // 16
    order = [part * blocks + block for block in range(blocks) for part in range(4)]
    a, b, c, d = (row.bitcast(U32).shuffle(order).bitcast(U8) for row in rows)
    pairs = [[unpack(*two, half).bitcast(U16) for two in ((a, b), (c, d))] for half in (0, 1)]
    return concatenate([unpack(x, y, half).bitcast(U32) for x, y in pairs for half in (0, 1)])
