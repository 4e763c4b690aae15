"""Scan, stop-gradient and branches keep their meaning and gradients through rewrites and text."""

import pickle

import numpy as np
import pytest
from compiled import optimised, run
from evaluation import evaluate

import replica
from compiler.errors import InvalidArgumentError
from compiler.hlo.rewrite import copy_instruction, rewrite
from compiler.hlo.shape import Shape
from compiler.ops.no_ops import stop_gradient
from compiler.ops.scan import lower_scans, scan
from compiler.ops.structure import computation_of, literal, tuple_
from compiler.transforms.autodiff import with_gradient
from replica.frontend.tracer.tracing import trace

W, ROWS = np.float64(0.5), np.array([[1.0, 2.0], [-3.0, 4.0], [5.0, 6.0]])


def nested(w, rows, dtype=np.float64):
    def inner(total, x):
        return total + replica.cond(x > 0, lambda: w * w * x, lambda: replica.stop_gradient(w)), x

    def outer(total, row):
        return replica.scan(inner, total, row, reverse=True)

    return replica.scan(outer, dtype(0), rows)[0]


def ops_of(computation):
    return [x.op for each in computation.walk() for x in each.instructions]


@pytest.mark.parametrize(
    "transform",
    [
        lambda c: rewrite(c, lambda x: copy_instruction(x, x.operands, x.attributes)),
        lambda c: replica.parse_hlo(c.as_hlo_text()),
        lambda c: pickle.loads(pickle.dumps(c)),
    ],
    ids=["rewritten", "parsed", "pickled"],
)
def test_the_gradient_survives(transform):
    function = transform(trace(nested, W, ROWS).computation)
    assert (ops_of(function).count(scan), ops_of(function).count(stop_gradient)) == (2, 1)
    both = with_gradient(function, [True, False])
    expected = [18 * W * W + W, 36 * W]
    assert list(evaluate(both, (W, ROWS))) == expected
    assert list(run(both, np.asarray(W), ROWS)) == expected
    assert list(evaluate(lower_scans(both), (W, ROWS))) == expected


def test_a_call_that_was_edited_is_run_as_written():
    text = trace(lambda rows: replica.scan(lambda c, r: (c + r[0], None), 0.0, rows)[0], ROWS)
    edited = replica.parse_hlo(text.computation.as_hlo_text().replace("constant(3)", "constant(2)"))
    assert scan not in ops_of(edited)
    assert evaluate(edited, [ROWS]) == (-2,)


def test_a_scan_without_results_runs_its_effects():
    def feed(rows):
        replica.scan(lambda _, row: (None, replica.outfeed(row[0])), None, rows)

    traced = trace(feed, ROWS).computation
    for computation in traced, lower_scans(traced), optimised(traced):
        fed = []
        evaluate(computation, [ROWS], outfeed=fed)
        assert np.ravel(fed).tolist() == [1, -3, 5]


@pytest.mark.parametrize(
    ("changes", "problem"),
    [
        ({"length": 4}, "cannot make 4 trips"),
        ({"sliced": 2}, "cannot carry 1 and slice 2"),
        ({"sliced": 0}, "the step keep must be"),
    ],
)
def test_operands_must_fit_the_step(changes, problem):
    step = computation_of("keep", lambda c, _: tuple_(c), Shape("f64"), Shape("f64", [2]))
    attributes = {"step": step, "carries": 1, "sliced": 1, "length": 3} | changes
    with pytest.raises(InvalidArgumentError, match=problem):
        scan(literal(W), literal(ROWS), **attributes)


def test_xla_runs_the_printed_text():
    jax = pytest.importorskip("jax")
    from replica.cli.programs.check import _compile

    arguments = np.float32(W), np.float32(ROWS)
    text = trace(lambda w, x: nested(w, x, np.float32), *arguments).computation.as_hlo_text()
    [result] = _compile(text, jax.devices()[:1]).execute([*map(jax.device_put, arguments)])
    assert result == 18 * W * W + W
