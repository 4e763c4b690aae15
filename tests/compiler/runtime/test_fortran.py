"""How LAPACK is reached: with the target's kernels, on one thread, and if SciPy is missing."""

import os
import subprocess
import sys

import jax
import numpy as np
import pytest
import scipy.linalg  # loads the BLAS whose threads are counted
from compiled import run
from evaluation import evaluate
from routines import LAPACK_TYPES, assert_same, built, lowered, normal
from threadpoolctl import threadpool_info, threadpool_limits

from compiler.errors import FailedPreconditionError
from compiler.lir.target import TARGETS, native_target, target_named
from compiler.ops.decompositions.functions import eigh, svd
from compiler.ops.movement import sliced
from compiler.pipeline import compile_program
from compiler.runtime import host_calls
from compiler.runtime.abi import Entry
from compiler.runtime.host_calls import fortran
from compiler.runtime.loader import LoadedProgram
from compiler.runtime.program import Site


def factored(a):
    results = [np.empty_like(a), np.empty(a.shape[:2], a.dtype)]
    host_calls.serve(Site(Entry.HOST_CALL, "qr", target="geqrf", config="{}"), [a], results)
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
    targets, serve = [], host_calls.serve
    monkeypatch.setattr(
        host_calls, "serve", lambda site, *rest: (targets.append(site.target), serve(site, *rest))
    )
    a = normal(float, 20, 3, 3)
    values = run(lowered(lambda a: jax.lax.map(jax.numpy.linalg.svdvals, a), a), a)
    assert_same(values, np.linalg.svdvals(a), ulps=16)
    assert targets == ["address"]


ELSEWHERE = """
import hashlib, os, numpy as np, replica, scipy.linalg, threadpoolctl
a = np.random.default_rng(0).standard_normal((150, 150))
def users():
    return sorted(map(str, threadpoolctl.threadpool_info())), scipy.linalg.svdvals(a).tobytes()
before = users()
def results(a):
    folded = np.exp(np.sin(replica.asarray(np.arange(1000.0))))
    return np.linalg.svd(a)[0], np.linalg.eigh(a[:20, :20])[1], np.linalg.eigvals(a + 1j), folded
print([hashlib.sha256(x.tobytes()).hexdigest() for x in replica.jit(results)(a)])
assert before == users()
assert os.popen("printenv OPENBLAS_CORETYPE").read().strip() == os.environ["OPENBLAS_CORETYPE"]
"""


@pytest.mark.skipif(
    not native_target().runs(target_named("x86-64-v3")), reason="needs a CPU with AVX2"
)
def test_the_bits_follow_the_target_and_the_users_scipy_is_left_alone(tmp_path):
    def bits_on(core, threads, disabled):
        machine = {
            "OPENBLAS_CORETYPE": core,
            "OPENBLAS_NUM_THREADS": threads,
            "NPY_DISABLE_CPU_FEATURES": disabled,
            "REPLICA_TARGET": "x86-64-v2",
            "REPLICA_CACHE_DIR": str(tmp_path / core),
        }
        return subprocess.check_output([sys.executable, "-c", ELSEWHERE], env=os.environ | machine)

    assert bits_on("Haswell", "2", "") == bits_on("Nehalem", "1", "X86_V3 X86_V4")


def test_a_program_calls_the_kernels_of_its_own_target():
    a = normal(float, 100, 100)
    targets = {x.blas_core: x for x in TARGETS if native_target().runs(x)}.values()
    programs = (compile_program(built(lambda a: eigh(a), a), target=target) for target in targets)
    values = [LoadedProgram(program).call(a)[0] for program in programs]
    assert len({x.tobytes() for x in values[-2:]}) == len(values[-2:])
    for x in values:
        np.testing.assert_allclose(x, np.linalg.eigvalsh(a), atol=1e-12)


def test_a_library_that_cannot_be_copied_is_held_to_one_thread(monkeypatch, request):
    request.addfinalizer(forget_routines)
    forget_routines()
    monkeypatch.setattr(fortran, "_private_openblas", lambda target: None)
    test_results_do_not_depend_on_the_blas_threads_which_are_left_as_they_were()


def forget_routines():
    fortran._prepare.cache_clear()
    fortran._address.cache_clear()


def test_a_scipy_with_only_wide_integers_is_refused(monkeypatch):
    forget_routines()
    blas = scipy.show_config("dicts")["Build Dependencies"]["blas"]
    monkeypatch.setitem(blas, "cython blas ilp64", True)
    with pytest.raises(FailedPreconditionError, match=r"dgeqrf with 32-bit integers.*ILP64"):
        factored(np.ones((1, 2, 2)))


def test_a_missing_scipy_names_the_extra(monkeypatch):
    forget_routines()
    monkeypatch.setitem(sys.modules, "scipy.linalg", None)
    with pytest.raises(FailedPreconditionError, match=r"dgeqrf.*replica-runtime\[linalg\]"):
        factored(np.ones((1, 2, 2)))
