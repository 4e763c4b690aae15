"""Runs another target's code on this machine, with its intrinsics defined in portable LLVM text.

The definitions follow the pseudo-code in Intel's and Arm's manuals.
"""

import re
from dataclasses import replace

from compiler.lir import llvm
from compiler.lir.target import native_target, target_named

_CALL = re.compile(r"@llvm\.((?:x86|aarch64)\.[\w.]*(?:dp|pmadd|dot|bf16)[\w.]*)\(")


def emulated(name, monkeypatch):
    """A target with the vectors, tiles and instructions of the named one, which runs here."""
    optimize, native = llvm._optimize, native_target()

    def with_definitions(machine, part):
        definitions = [_define(symbol) for symbol in sorted(set(_CALL.findall(part.text)))]
        text = _CALL.sub(r"@emulated.\1(", part.text) + "\n".join(definitions)
        return optimize(machine, part._replace(text=text))

    monkeypatch.setattr(llvm, "_optimize", with_definitions)
    host = {key: getattr(native, key) for key in ("name", "architecture", "cpu", "extensions")}
    return replace(target_named(name), **host, blas_core=name)  # which keeps it apart in the cache


def _define(symbol):
    lanes = {"512": 16, "256": 8}.get(symbol[-3:], 8 if "avx2" in symbol else 4)
    if "cvtne2ps2bf16" in symbol:
        return _nearest_bfloats(symbol)
    if "bfdot" in symbol:
        return _bfloat_pairs_rounded_to_odd(symbol)
    if "bf16" in symbol:
        return _bfloat_pairs(symbol, lanes)
    if "pmadd" in symbol or "vpdpwssd" in symbol:
        return _integers(symbol, lanes, 16, ("sext", "sext"), accumulates="vpdp" in symbol)
    signs = {"vpdpbusd": ("zext", "sext"), "sdot": ("sext", "sext"), "udot": ("zext", "zext")}
    return _integers(symbol, lanes, 8, signs[symbol.split(".")[2]], accumulates=True)


def _every(lanes, first, step):
    return f"<{lanes} x i32> <{', '.join(f'i32 {first + n * step}' for n in range(lanes))}>"


def _integers(symbol, lanes, bits, extensions, accumulates):
    terms = 32 // bits
    narrow, wide = f"<{lanes * terms} x i{bits}>", f"<{lanes * terms} x i32>"
    total = f"<{lanes} x i32>"
    first = f"{total} %sum0, " if accumulates else ""
    lines = [f"define internal {total} @emulated.{symbol}({first}{narrow} %a, {narrow} %b) {{"]
    lines += [] if accumulates else [f"%sum0 = freeze {total} zeroinitializer"]
    lines += [f"%{x}.wide = {how} {narrow} %{x} to {wide}" for x, how in zip("ab", extensions)]
    lines.append(f"%products = mul {wide} %a.wide, %b.wide")
    for n in range(terms):
        lines.append(
            f"%p{n} = shufflevector {wide} %products, {wide} poison, {_every(lanes, n, terms)}"
        )
        lines.append(f"%sum{n + 1} = add {total} %sum{n}, %p{n}")
    return "\n".join([*lines, f"ret {total} %sum{terms}", "}"])


def _bfloat_pairs(symbol, lanes):
    """Two fused multiply-adds, the odd term first, with subnormal inputs and results as zeros."""
    floats, ints, pairs = f"<{lanes} x float>", f"<{lanes} x i32>", f"<{2 * lanes} x bfloat>"
    lines = [
        f"define internal {floats} @emulated.{symbol}({floats} %sum, {pairs} %a, {pairs} %b) {{"
    ]

    def flush(name, bits):
        lines.append(f"%{name}.exponent = and {ints} {bits}, splat (i32 {0x7F800000})")
        lines.append(f"%{name}.tiny = icmp eq {ints} %{name}.exponent, zeroinitializer")
        lines.append(f"%{name}.sign = and {ints} {bits}, splat (i32 {-(1 << 31)})")
        choices = f"{ints} %{name}.sign, {ints} {bits}"
        lines.append(f"%{name}.kept = select <{lanes} x i1> %{name}.tiny, {choices}")
        lines.append(f"%{name} = bitcast {ints} %{name}.kept to {floats}")

    def flush_float(name, value):
        lines.append(f"%{name}.bits = bitcast {floats} {value} to {ints}")
        flush(name, f"%{name}.bits")

    flush_float("sum2", "%sum")
    for x in "ab":
        lines.append(f"%{x}.words = bitcast {pairs} %{x} to {ints}")
        lines.append(f"%{x}1.bits = and {ints} %{x}.words, splat (i32 {-(1 << 16)})")
        lines.append(f"%{x}0.bits = shl {ints} %{x}.words, splat (i32 16)")
        flush(f"{x}0", f"%{x}0.bits")
        flush(f"{x}1", f"%{x}1.bits")
    for n in 1, 0:
        operands = f"{floats} %a{n}, {floats} %b{n}, {floats} %sum{n + 1}"
        lines.append(f"%raw{n} = call {floats} @llvm.fma.v{lanes}f32({operands})")
        flush_float(f"sum{n}", f"%raw{n}")
    return "\n".join([*lines, f"ret {floats} %sum0", "}"])


def _bfloat_pairs_rounded_to_odd(symbol):
    """Adds two products, and then their sum. Each step rounds to odd, with subnormals as zeros."""
    floats, ints, flags = "<4 x float>", "<4 x i32>", "<4 x i1>"
    halves = "".join(
        f"""
%{x}.words = bitcast <8 x bfloat> %{x} to {ints}
%{x}0.bits = shl {ints} %{x}.words, splat (i32 16)
%{x}1.bits = and {ints} %{x}.words, splat (i32 {-(1 << 16)})
%{x}0 = call {floats} @emulated.flush({ints} %{x}0.bits)
%{x}1 = call {floats} @emulated.flush({ints} %{x}1.bits)"""
        for x in "ab"
    )
    return f"""
define internal {floats} @emulated.flush({ints} %bits) {{
%exponent = and {ints} %bits, splat (i32 {0x7F800000})
%tiny = icmp eq {ints} %exponent, zeroinitializer
%sign = and {ints} %bits, splat (i32 {-(1 << 31)})
%kept = select {flags} %tiny, {ints} %sign, {ints} %bits
%result = bitcast {ints} %kept to {floats}
ret {floats} %result
}}
define internal {floats} @emulated.add_to_odd({floats} %first, {floats} %second) {{
%a.bits = bitcast {floats} %first to {ints}
%b.bits = bitcast {floats} %second to {ints}
%a = call {floats} @emulated.flush({ints} %a.bits)
%b = call {floats} @emulated.flush({ints} %b.bits)
%sum = fadd {floats} %a, %b
%b.taken = fsub {floats} %sum, %a
%a.taken = fsub {floats} %sum, %b.taken
%a.lost = fsub {floats} %a, %a.taken
%b.lost = fsub {floats} %b, %b.taken
%lost = fadd {floats} %a.lost, %b.lost
%inexact = fcmp one {floats} %lost, zeroinitializer
%bits = bitcast {floats} %sum to {ints}
%lost.bits = bitcast {floats} %lost to {ints}
%signs = xor {ints} %bits, %lost.bits
%overshoot = lshr {ints} %signs, splat (i32 31)
%truncated = sub {ints} %bits, %overshoot
%odd = or {ints} %truncated, splat (i32 1)
%rounded = select {flags} %inexact, {ints} %odd, {ints} %bits
%result = call {floats} @emulated.flush({ints} %rounded)
ret {floats} %result
}}
define internal {floats} @emulated.{symbol}({floats} %sum, <8 x bfloat> %a, <8 x bfloat> %b) {{
{halves}
%even = fmul {floats} %a0, %b0
%odd = fmul {floats} %a1, %b1
%pair = call {floats} @emulated.add_to_odd({floats} %even, {floats} %odd)
%result = call {floats} @emulated.add_to_odd({floats} %sum, {floats} %pair)
ret {floats} %result
}}"""


def _nearest_bfloats(symbol):
    """Rounds the second vector and then the first to nearest even, with subnormals as zeros."""
    ints, flags = "<32 x i32>", "<32 x i1>"
    return f"""
define internal <32 x bfloat> @emulated.{symbol}(<16 x float> %a, <16 x float> %b) {{
%x = shufflevector <16 x float> %b, <16 x float> %a, {_every(32, 0, 1)}
%bits = bitcast <32 x float> %x to {ints}
%high = lshr {ints} %bits, splat (i32 16)
%odd = and {ints} %high, splat (i32 1)
%bias = add {ints} %odd, splat (i32 {0x7FFF})
%sum = add {ints} %bits, %bias
%nearest = lshr {ints} %sum, splat (i32 16)
%exponent = and {ints} %high, splat (i32 {0x7F80})
%tiny = icmp eq {ints} %exponent, zeroinitializer
%sign = and {ints} %high, splat (i32 {0x8000})
%number = select {flags} %tiny, {ints} %sign, {ints} %nearest
%nan = fcmp uno <32 x float> %x, %x
%quiet = or {ints} %high, splat (i32 {0x40})
%wide = select {flags} %nan, {ints} %quiet, {ints} %number
%halves = trunc {ints} %wide to <32 x i16>
%result = bitcast <32 x i16> %halves to <32 x bfloat>
ret <32 x bfloat> %result
}}"""
