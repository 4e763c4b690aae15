import random
from pathlib import Path

import pytest
from mutation import mutated

from compiler.errors import ReplicaError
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
