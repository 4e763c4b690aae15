import random
from pathlib import Path

import numpy as np
import pytest
from compiled import run_in_pieces
from evaluation import evaluate
from mutation import mutated

from compiler.errors import ReplicaError
from compiler.hlo.values import flatten
from compiler.pipeline import compile_program
from compiler.text.parser import parse_hlo

DUMPS = sorted((Path(__file__).parent / "dumps").glob("*.hlo"))


def accepted_mutants(path, attempts):
    text, rng = path.read_text(), random.Random(path.name)
    for _ in range(attempts):
        try:
            yield parse_hlo(mutated(text, rng))
        except ReplicaError:
            continue


@pytest.mark.parametrize("path", DUMPS, ids=lambda path: path.stem)
def test_damaged_text_is_refused_with_our_error_or_prints_back(path):
    attempts = 400_000 // (path.stat().st_size + 1000)
    accepted = list(accepted_mutants(path, attempts))
    assert len(accepted) < attempts
    for computation in accepted:
        assert parse_hlo(computation.as_hlo_text()).program_shape == computation.program_shape


def behaviour(computation):
    instructions = (i for each in computation.walk() for i in each.instructions)
    return repr([(i.op, i.shape, i.attributes, i.operands) for i in instructions])


@pytest.mark.parametrize(
    "name",
    ["conv_depthwise_grad", "conv_dilated_1d_grad", "fancy_index_grad", "max_pool_grad", "switch"],
)
def test_what_is_accepted_compiles_and_agrees_with_the_evaluator(name):
    """A read or write out of bounds meets a fence and crashes."""
    path, rng = DUMPS[0].with_stem(name), np.random.default_rng(0)
    mutants = {behaviour(mutant): mutant for mutant in accepted_mutants(path, 200)}
    mutants.pop(behaviour(parse_hlo(path.read_text())), None)
    assert len(mutants) >= 4
    for mutant in list(mutants.values())[:6]:
        shapes = mutant.program_shape.parameters
        arguments = [np.asarray(rng.integers(-3, 9, s.dims)).astype(s.dtype) for s in shapes]
        program = compile_program(mutant)
        run_in_pieces(program, arguments, threads=1, at_end=False)
        results, _ = run_in_pieces(program, arguments, threads=1)
        for got, expected in zip(results, flatten(evaluate(mutant, arguments)), strict=True):
            np.testing.assert_allclose(got.astype(complex), expected.astype(complex), 1e-2, 1e-3)
