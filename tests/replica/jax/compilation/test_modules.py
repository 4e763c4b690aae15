import concurrent.futures
import dataclasses
import gc
import os
import subprocess
import sys
import weakref
from pathlib import Path

import jax
import jax.numpy as jnp
import msgpack
import numpy as np
import pytest
from jax import lax
from jax._src import compiler as jax_compiler
from jax.experimental import io_callback
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec
from jaxlib import _hlo

import replica
from compiler.hlo.shape import Shape
from compiler.runtime.loader import LoadedProgram
from replica.api import core_of
from replica.dispatch.on_cluster import ClusterFunction
from replica.jax.compilation import pipeline, xla
from replica.jax.compilation.module import CompiledModule
from replica.jax.compilation.pipeline import compile_module
from replica.jax.compilation.protobuf import Message
from replica.jax.internals import JaxLowering
from replica.jax.transforms import default_client

RANDOM = np.random.default_rng(0)
X = RANDOM.normal(size=(6, 40)).astype(np.float32)
W, V = RANDOM.normal(size=(2, 40, 40)).astype(np.float32) / 7
MESH = AbstractMesh((2,), ("i",), (AxisType.Auto,))
ROWS, COLUMNS = (NamedSharding(MESH, PartitionSpec(*axes)) for axes in (["i"], [None, "i"]))


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("REPLICA_CACHE_DIR", str(tmp_path))
    return tmp_path / "programs"


def lower(function, *arguments, **options):
    return JaxLowering(jax.jit(function, **options).trace(*arguments))


def build(function, *arguments, **options):
    lowering = lower(function, *arguments, **options)
    return compile_module(lowering.code, lowering.options())


def run(module, *arguments, callbacks=()):
    callbacks = module.adapt_callbacks(callbacks)
    if module.program:
        return LoadedProgram(module.program, callbacks).call(*arguments, *module.constants)
    return ClusterFunction(module.lowered(callbacks), core_of(default_client(2))).call(arguments)


def options_for(devices):
    return jax_compiler.get_compile_options(*np.shape(devices), devices).SerializeAsString()


def forbid_compiling(monkeypatch):
    monkeypatch.setattr(xla, "to_hlo", None)
    monkeypatch.setattr(pipeline, "draft_for_host", None)


def test_the_signature_has_tokens_donors_and_memory_kinds():
    seen = []

    def f(x, y):
        jax.debug.callback(seen.append, y, ordered=True)
        return x + y

    host = jax.sharding.make_single_device_sharding(jax.devices()[0], memory_kind="pinned_host")
    module = build(lambda x: (x, -x), X, out_shardings=(None, host))
    assert module.result_memory_kinds == ("device", "pinned_host")
    lowering = lower(f, X, np.float32(2), donate_argnums=0)
    module = compile_module(lowering.code, lowering.options())
    assert module.parameters == (Shape.token(), Shape("f32", X.shape), Shape("f32"))
    assert (module.results, module.donated, module.devices) == (module.parameters[:2], (1,), (0,))
    arguments = np.zeros(0, bool), X.copy(), np.float32(2)
    np.testing.assert_array_equal(run(module, *arguments, callbacks=lowering.callbacks)[1], X + 2)
    assert seen == [2]


@pytest.mark.parametrize("devices", [[0], [0, 1]])
def test_callbacks_run_once_each_in_the_order_of_the_source(devices):
    seen = []

    def note(name, x):
        return io_callback(lambda x: seen.append(name) or x, jax.typeof(x), x)

    def say(name):
        jax.debug.callback(lambda: seen.append(name))

    inner = jax.jit(lambda x: (note("c", x), say("d"))[0])

    def f(x):
        a, _, first, b, second = note("a", x), say("-"), inner(x), note("b", x), inner(x)
        looped = lax.fori_loop(0, 2, lambda i, x: (note("e", x), say("f"))[0], x)
        say("g")
        return looped, second, b, first, a

    lowering = lower(f, X)
    run(compile_module(lowering.code, options_for([devices])), X, callbacks=lowering.callbacks)
    assert "".join(seen) == "a-cdbcdefefg"


@pytest.mark.parametrize("options", [{}, {"in_shardings": COLUMNS}])
def test_constants_reach_loops_branches_and_called_functions(options):
    def f(x):
        branches = [lambda x: x @ W, jax.jit(lambda x: x @ V), jnp.tanh]
        return lax.fori_loop(0, 7, lambda i, x: lax.switch(i % 3, branches, x), x) + W[:6]

    module = build(f, X, **options)
    assert {x.tobytes() for x in module.constants} == {W.tobytes(), V.tobytes()}
    np.testing.assert_allclose(run(module, X)[0], jax.jit(f)(X), atol=1e-5)


@pytest.mark.parametrize("dtype", [bool, jnp.int4, jnp.float8_e5m2, jnp.bfloat16, jnp.complex64])
def test_a_constant_keeps_its_values(dtype):
    table = RANDOM.integers(-2, 3, 40_001).astype(dtype)
    [constant] = build(lambda: jnp.asarray(table)).constants
    assert constant.tobytes() == table.tobytes() and not constant.flags.writeable


def test_a_constant_in_a_reducer_stays_in_the_code():
    def by_rank(ranks):
        rank = jax.jit(lambda a: jnp.asarray(ranks)[a])
        return lambda x: lax.reduce(x, 0, lambda a, b: lax.select(rank(a) < rank(b), a, b), [0])

    x = np.arange(9, dtype=np.int32)
    for ranks in RANDOM.permutation(2000), RANDOM.permutation(2000):
        assert run(build(by_rank(ranks.astype(np.int32)), x), x) == [ranks[:9].argmin()]


def test_a_constant_is_held_once_and_only_while_it_is_used(cache):
    table = RANDOM.normal(size=100_000).astype(np.float32)
    first, second = build(lambda x: x * table, 1.0), build(lambda x: x + table, 1.0)
    assert first.constants[0] is second.constants[0]
    assert first.constants[0] is CompiledModule.from_bytes(first.to_bytes()).constants[0]
    stored = sum(path.stat().st_size for path in cache.iterdir())
    assert stored + len(first.optimized_program()) < table.nbytes / 4
    held = weakref.ref(first.constants[0])
    del first, second
    gc.collect()
    assert held() is None


@pytest.mark.parametrize("is_converted", [False, True])
def test_the_cache_serves_other_weights_devices_and_lines(monkeypatch, is_converted):
    options = {"precision": "F32_F32_F32"} if is_converted else {}
    first = build(lambda x: jnp.dot(x, W, **options), X)
    forbid_compiling(monkeypatch)
    lowering = lower(lambda x: jnp.dot(x, V, **options), X)
    second = compile_module(lowering.code, lowering.options())
    np.testing.assert_allclose(run(second, X)[0], X @ V, atol=1e-5)
    assert first.fingerprint != second.fingerprint
    monkeypatch.undo()
    has_lines = Path(__file__).name.encode() in second.optimized_program()
    assert has_lines != is_converted  # none, rather than wrong ones
    compile_module(lowering.code, options_for([[0]]))
    forbid_compiling(monkeypatch)
    monkeypatch.setattr(pipeline, "collector_paused", None)  # under which a module is read
    assert compile_module(lowering.code, options_for([[3]])).devices == (3,)


def test_a_process_whose_programs_are_cached_loads_no_parser_and_no_pass():
    script = """import sys, jax, jax.numpy as jnp
jax.config.update("jax_num_cpu_devices", 2)
assert (jnp.arange(3) + 1).tolist() == [1, 2, 3]
rows = jax.NamedSharding(jax.make_mesh((2,), ("i",)), jax.P("i"))
assert jax.device_put(jnp.arange(4), rows).sum() == 6
print(any(name.startswith(("compiler.text", "compiler.passes")) for name in sys.modules))"""
    command, environment = [sys.executable, "-c", script], os.environ | {"JAX_PLATFORMS": "replica"}
    runs = [subprocess.check_output(command, env=environment, text=True) for _ in range(2)]
    assert runs == ["True\n", "False\n"]


def lines_of_sites(source, **options):
    """Compiles the function `f` of a file, and gives the line that each of its sites names."""
    exec(compile(source, "edited.py", "exec"), names := {"jax": jax})
    lowering = lower(names["f"], X, **options)
    module = pipeline.draft_module(lowering.code, lowering.options(), for_workers=True).finish()
    return [site.label.rpartition("edited.py:")[2][:-1] for site in module.program.sites]


PRINTS = "def f(x):\n jax.debug.callback(print, x){}jax.debug.callback(print, -x)"


def test_a_program_whose_lines_have_moved_names_them_and_is_not_compiled_again(monkeypatch):
    total = "def f(x):{} return x.sum()"
    assert lines_of_sites(PRINTS.format("\n ")) == ["2", "3"]
    assert lines_of_sites(total.format(""), in_shardings=ROWS) == ["1"]
    forbid_compiling(monkeypatch)
    for gap in 3, 1, 2:
        assert lines_of_sites(PRINTS.format("\n " * gap)) == ["2", str(2 + gap)]
        assert lines_of_sites(total.format("\n" * gap), in_shardings=ROWS) == [str(1 + gap)]


def test_a_program_with_a_line_that_was_split_names_both_parts():
    assert lines_of_sites(PRINTS.format("; ")) == ["2", "2"]
    assert lines_of_sites(PRINTS.format("\n ")) == ["2", "3"]


def test_shardings_propagate_through_uneven_shapes():
    def f(x, y):
        odd = lax.with_sharding_constraint(x[:5, :7], ROWS)
        return x * y, jnp.cumsum(odd).sum()

    spec = jax.ShapeDtypeStruct(X.shape, X.dtype, sharding=COLUMNS)
    module = build(f, spec, X)
    assert module.parameters == (module.results[0],) * 2 == (Shape("f32", (6, 20)),) * 2
    assert module.parameter_shardings == (module.result_shardings[0],) * 2
    product, total = run(module, X, X)
    np.testing.assert_array_equal(product, X * X)
    np.testing.assert_allclose(total, X[:5, :7].cumsum().sum(), rtol=1e-5)


def test_devices_are_listed_by_replica_and_then_by_partition():
    code = lower(jnp.negative, X, in_shardings=ROWS).code
    module = compile_module(code, options_for([[5, 1], [0, 200]]))
    assert (module.devices, module.replicas, module.partitions) == ((5, 1, 0, 200), 2, 2)


def test_replicas_are_not_partitioned():
    module = compile_module(lower(jnp.negative, X[0]).code, options_for([[1], [0]]))
    assert (module.parameter_shardings, module.program) == (None, None)
    np.testing.assert_array_equal(run(module, X[:2])[0], -X[:2])


@pytest.mark.parametrize("target", ["xla.sdy.ShardingGroup", "xla.sdy.PropagationBarrier"])
def test_marks_for_the_partitioner_do_nothing_on_one_device(target):
    def f(x):
        results = () if "Group" in target else (x,)
        return -[x, *jax.ffi.ffi_call(target, results, has_side_effect=True)(x)][-1]

    np.testing.assert_array_equal(run(build(f, X), X)[0], -X)


def test_threads_compile_at_once_beside_xlas_own_compiles():
    def ours(n):
        return build(lambda x: x[:, :n].sum(0), X, in_shardings=ROWS).results[0].dims

    def xlas(n):
        return jax.jit(lambda x: x[:, :n].sum(0))(X).shape

    with concurrent.futures.ThreadPoolExecutor(4) as pool:
        jobs = {pool.submit(each, n): n for n in range(1, 6) for each in (ours, xlas)}
    assert all(job.result() == (n,) for job, n in jobs.items())


def test_code_from_another_build_is_compiled_again():
    module = build(lambda x: x @ W, X)
    stale = dataclasses.replace(module, program=build(lambda x: x @ W + 1, X).program)
    format, _, *rest = msgpack.unpackb(stale.to_bytes())
    loaded = CompiledModule.from_bytes(msgpack.packb([format, b"other", *rest]), options_for([[2]]))
    np.testing.assert_allclose(run(loaded, X)[0], X @ W, atol=1e-5)
    assert loaded.devices == (2,)
    for data in b"", module.to_bytes()[:-9], msgpack.packb(["another format", b"", *rest]):
        with pytest.raises(replica.InvalidArgumentError, match="no executable"):
            CompiledModule.from_bytes(data)


def test_the_cost_and_the_text_are_those_of_the_program():
    module = build(lambda x, w: jnp.exp(x @ w), X, W)
    assert module.cost_analysis() == {
        "flops": 2 * 6 * 40 * 40,
        "transcendentals": 6 * 40,
        "bytes accessed": 4 * X.nbytes + W.nbytes,
    }
    hlo = Message(module.optimized_program()).get(1)
    assert "exponential(" in _hlo.HloModule.from_serialized_hlo_module_proto(hlo).to_string()


def test_what_cannot_be_compiled_is_named():
    with pytest.raises(
        replica.UnimplementedError, match=r":\n  \S+ \(test_.*'my_kernel'.*jax\.ffi"
    ):
        build(lambda x: jax.ffi.ffi_call("my_kernel", x)(x), X, in_shardings=ROWS)
    unknown = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 3"), np.float32)
    code = jax.export.export(jax.jit(jnp.sin))(unknown).mlir_module_serialized
    with pytest.raises(replica.UnimplementedError, match=r"dynamic shapes.* \?x3xf32"):
        compile_module(code, options_for([[0]]))
    with pytest.raises(replica.InvalidArgumentError, match="not valid StableHLO"):
        compile_module(b"ML\xefR nonsense", options_for([[0]]))
    options = jax_compiler.get_compile_options(1, 1, env_options_overrides={"no_such": True})
    with pytest.raises(replica.InvalidArgumentError, match="No such compile option: 'no_such'"):
        compile_module(lower(jnp.sin, X).code, options.SerializeAsString())
