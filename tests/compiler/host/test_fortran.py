"""How LAPACK is reached: on one thread, and with advice when SciPy is missing."""

import sys

import jax
import numpy as np
import pytest
import scipy.linalg  # noqa: F401  (loads the BLAS whose threads are counted)
from routines import LAPACK_TYPES, assert_same, built, lowered, normal
from threadpoolctl import threadpool_info, threadpool_limits

from compiler import host
from compiler.errors import FailedPreconditionError, UnimplementedError
from compiler.evaluator import evaluate
from compiler.host import fortran
from compiler.ops.linalg.decompositions import eigh, svd
from compiler.ops.movement import sliced
from compiler.pipeline import compile_program
from compiler.runner import LoadedProgram, run


def factored(a):
    results = [np.empty_like(a), np.empty(a.shape[:2], a.dtype)]
    host.call("geqrf", "{}", [a], results)
    return results[0].tobytes()


def test_results_do_not_depend_on_the_blas_threads_which_are_left_as_they_were():
    a = np.random.default_rng(0).standard_normal((1, 400, 400), np.float32)
    with threadpool_limits(1, "blas"):
        alone = factored(a)
    with threadpool_limits(2, "blas"):
        before = threadpool_info()
        assert factored(a) == alone
        assert threadpool_info() == before


@pytest.mark.parametrize("dtype", LAPACK_TYPES)
def test_direct_calls_agree_with_host_calls_whatever_the_blas_threads(dtype):
    a = normal(dtype, 3, 24, 24)
    computation = built(lambda a: [*eigh(a), *svd(a), *svd(sliced(a, 2, 0, 5), True)], a)
    program = LoadedProgram(compile_program(computation))
    assert {site.target for site in program.program.sites} == {"address"}
    with threadpool_limits(2, "blas"):
        threaded = program.call(a)
    with threadpool_limits(1, "blas"):
        assert_same(tuple(program.call(a)), threaded)
    assert_same(evaluate(computation, [a]), threaded, ulps=200)


def test_a_loop_of_small_decompositions_enters_python_once(monkeypatch):
    targets, serve = [], host.call
    monkeypatch.setattr(
        host, "call", lambda target, *rest: (targets.append(target), serve(target, *rest))
    )
    a = normal(float, 20, 3, 3)
    values = run(lowered(lambda a: jax.lax.map(jax.numpy.linalg.svdvals, a), a), a)
    assert_same(values, np.linalg.svdvals(a), ulps=16)
    assert targets == ["address"]


def test_a_missing_scipy_names_the_extra(monkeypatch):
    fortran._prepared.cache_clear()
    fortran._address.cache_clear()
    monkeypatch.setitem(sys.modules, "scipy.linalg", None)
    with pytest.raises(FailedPreconditionError, match=r"dgeqrf.*replica-runtime\[linalg\]"):
        factored(np.ones((1, 2, 2)))


def test_a_callback_without_its_function_says_what_to_do():
    with pytest.raises(UnimplementedError, match=r"replica\.jax\.jit"):
        host.call("callback", '{"index": 0}', [], [])
