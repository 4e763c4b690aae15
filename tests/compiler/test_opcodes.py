"""Every opcode: it has a row, a builder method and a text form, and compiles to its reference."""

import pytest
from compiled import run
from evaluation import evaluate, evaluate_replicas
from opcode_rows import (
    CLUSTER_ROWS,
    CLUSTER_SIZE,
    ROWS,
    TRANSFER_OPCODES,
    assert_close,
    method_name,
)

from compiler.builder import Builder
from compiler.ops.catalogue import OPS
from compiler.text.parser import parse_hlo

PUBLIC = {name for name, op in OPS.items() if not op.internal}


def test_every_opcode_has_a_row():
    assert {*ROWS, *CLUSTER_ROWS, *TRANSFER_OPCODES} == PUBLIC


def test_every_opcode_but_those_of_xlas_own_passes_has_a_builder_method():
    wanted = {name for name in PUBLIC if not name.endswith(("-start", "-done"))}
    missing = {name for name in wanted if not hasattr(Builder, method_name(name))}
    assert missing == {"async-update", "domain"}


def reread(computation, opcode):
    """The computation after a trip through text."""
    parsed = parse_hlo(computation.as_hlo_text())
    assert OPS[opcode] in {i.op for i in parsed.instructions}
    return parsed


@pytest.mark.parametrize("opcode", ROWS)
def test_compiled_text_matches_the_evaluator(opcode):
    computation, [arguments] = ROWS[opcode].case(opcode)
    actual = run(reread(computation, opcode), *arguments)
    assert_close(actual, evaluate(computation, arguments), roundings=16)


@pytest.mark.parametrize("opcode", CLUSTER_ROWS)
def test_replicated_ops_survive_text(opcode):
    computation, arguments = CLUSTER_ROWS[opcode].case(opcode, CLUSTER_SIZE)
    actual = evaluate_replicas(reread(computation, opcode), arguments)
    assert_close(tuple(actual), tuple(evaluate_replicas(computation, arguments)))
