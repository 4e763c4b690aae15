"""Structural hashes: stable where they are stored, and exact where they key the compile cache."""

from compiler.hlo.fingerprint import fingerprint, structural_key
from compiler.hlo.instruction import Computation
from compiler.hlo.types import F32
from compiler.ops.control import call
from compiler.ops.structure import scalar, tuple_
from compiler.text.parser import parse_hlo

TEXT = """
sum {
  a = f32[] parameter(0)
  b = f32[] parameter(1)
  ROOT c = f32[] add(a, b)
}
ENTRY main {
  x = f32[4,6] parameter(0)
  start = f32[] constant(2)
  ROOT y = f32[2,6] reduce-window(x, start), window={size=2x1 stride=2x1}, to_apply=sum
}
"""


def test_the_fingerprint_is_the_one_that_checkpoints_hold():
    stored = "8ddcf19ee5c8e9278e860ec7f46769c8f2b6b877151ac49ccfaf2df4a7774305"
    assert fingerprint(parse_hlo(TEXT)) == stored


def test_names_and_constants_count_only_when_asked():
    given, renamed = parse_hlo(TEXT), parse_hlo(TEXT.replace("start", "first"))
    changed = parse_hlo(TEXT.replace("constant(2)", "constant(3)"))
    assert fingerprint(renamed) == fingerprint(given) != fingerprint(changed)
    assert fingerprint(renamed, with_labels=True) != fingerprint(given, with_labels=True)
    assert fingerprint(changed, with_constants=False) == fingerprint(given, with_constants=False)


def test_an_instruction_shared_with_a_callee_is_told_from_its_neighbour():
    shared, own = scalar(F32, 1), scalar(F32, 2)
    called = call(to_apply=Computation("callee", [], shared))
    a, b = (Computation("f", [], tuple_(x), [called, shared, own]) for x in (shared, own))
    assert fingerprint(a, with_labels=True) != fingerprint(b, with_labels=True)
    assert structural_key(a) != structural_key(b)
