"""Programs that span four devices, or some of them."""

import ctypes
import itertools
import math
import threading
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax import P
from jax.experimental import io_callback
from numpy.testing import assert_array_equal

import replica.jax

X = np.arange(12 * 8, dtype=np.float32).reshape(12, 8) % 7


def mesh_of(*ids):
    return jax.sharding.Mesh([jax.devices()[id] for id in ids], "d")


def put(x, mesh, *spec):
    return jax.device_put(x, jax.NamedSharding(mesh, P(*spec)))


@pytest.mark.parametrize("ids", [(0, 1, 2, 3), (3, 1, 0, 2), (2, 1), (3, 0, 2)])
def test_a_mesh_is_any_devices_in_any_order(ids):
    mesh, count = mesh_of(*ids), len(ids)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=(P("d"), P()))
    def rotate(x):
        shifted = jax.lax.ppermute(x, "d", [(n, (n + 1) % count) for n in range(count)])
        return shifted + jax.lax.axis_index("d"), jax.lax.psum(x, "d")

    rotated, total = rotate(put(X, mesh, "d"))
    blocks = X.reshape(count, -1, 8)
    for shard in rotated.addressable_shards:
        position = ids.index(shard.device.id)
        assert_array_equal(shard.data, blocks[position - 1] + position)
    assert_array_equal(total, blocks.sum(0))


@pytest.mark.parametrize("kind", [jax.sharding.AxisType.Auto, jax.sharding.AxisType.Explicit])
def test_jit_partitions_a_program_by_its_shardings(kind):
    mesh = jax.make_mesh((2, 2), ("rows", "columns"), (kind, kind))
    x, w = put(X, mesh, "rows"), put(X[:8], mesh, None, "columns")
    product = jax.jit(jnp.matmul)(x, w)
    assert product.sharding.is_equivalent_to(jax.NamedSharding(mesh, P("rows", "columns")), 2)
    assert_array_equal(product, X @ X[:8])
    assert product.sum() == (X @ X[:8]).sum()


def test_pmap_takes_its_own_results_and_their_slices():
    share = jax.pmap(lambda x: x / jax.lax.pmax(x, "i"), "i")
    shares = share(share(X[:4] + 1))
    assert_array_equal(shares, (X[:4] + 1) / (X[:4] + 1).max(0))
    assert_array_equal(shares[2] * 1, np.asarray(shares)[2])


def test_shards_move_between_meshes_and_to_single_devices():
    doubled = put(X, mesh_of(0, 1, 2, 3), "d") * 2
    assert_array_equal(put(doubled, mesh_of(3, 1), None, "d") + 1, X * 2 + 1)
    assert_array_equal(put(doubled, mesh_of(3, 2, 1, 0), "d") + 1, X * 2 + 1)
    assert_array_equal(doubled.addressable_shards[2].data + 1, X[6:9] * 2 + 1)
    assert_array_equal(jax.device_put(doubled, jax.devices()[1]), X * 2)


def test_an_array_may_be_made_of_the_shards_of_others():
    a, b = (put(X, mesh_of(0, 1), "d") * factor for factor in (2, 3))
    parts = [a.addressable_shards[0].data, b.addressable_shards[1].data]
    mixed = jax.make_array_from_single_device_arrays(X.shape, a.sharding, parts)
    assert_array_equal(mixed + 1, np.concatenate([X[:6] * 2, X[6:] * 3]) + 1)
    assert_array_equal(a + b + mixed, np.concatenate([X[:6] * 7, X[6:] * 8]))


def test_donating_some_shards_of_an_array_leaves_the_others():
    whole = put(X, mesh_of(0, 1, 2, 3), "d") * 2
    first, second, third, _ = (shard.data for shard in whole.addressable_shards)
    sharding = jax.NamedSharding(mesh_of(0, 1), P("d"))
    half = jax.make_array_from_single_device_arrays((6, 8), sharding, [first, second])
    assert_array_equal(jax.jit(lambda x: -x, donate_argnums=0)(half), X[:6] * -2)
    assert_array_equal(third + 0, X[6:9] * 2)


def test_a_donated_array_is_deleted_if_a_result_has_its_size_in_another_shape():
    first, second = (put(X, mesh_of(0, 1), "d") + n for n in range(2))
    flatten = jax.jit(lambda x, y: (x + y).ravel(), donate_argnums=(0, 1))
    assert_array_equal(flatten(first, second), 2 * X.ravel() + 1)
    # As on XLA: the later JAX also gives up a sharded array for which no result is left.
    assert (first.is_deleted(), second.is_deleted()) == (True, jax.__version_info__ >= (0, 12))


def test_a_donated_array_is_overwritten_on_its_workers_unless_it_is_viewed():
    step, start = jax.jit(lambda x: x + 1, donate_argnums=0), np.tile(X, 200)
    x = step(put(start, mesh_of(2, 0), "d")).block_until_ready()
    address = x.addressable_shards[1].data.unsafe_buffer_pointer()
    for _ in range(51):
        x = step(x)
    assert x.addressable_shards[1].data.unsafe_buffer_pointer() == address
    view = np.asarray(x.addressable_shards[1].data)
    assert_array_equal(step(x), start + 53)
    assert_array_equal(view, start[6:] + 52)


@pytest.mark.parametrize("columns", [1, 5000, 20_000])
def test_the_memory_of_dropped_results_is_reused_and_that_of_live_ones_never(columns):
    rng, mesh = np.random.default_rng(0), mesh_of(1, 3)
    steps = [jax.jit(lambda x, y: (x + 1, y - x), donate_argnums=d) for d in ((), 0)]
    live = [(put(x, mesh, "d"), x) for x in rng.integers(9, size=(6, 2, columns), dtype=np.int32)]
    for _ in range(200):
        (x, want_x), (y, want_y), _ = (live.pop(rng.integers(len(live))) for _ in range(3))
        live += [(y, want_y), *zip(steps[rng.integers(2)](x, y), (want_x + 1, want_y - want_x))]
    for got, want in live:
        assert_array_equal(got, want)


def test_a_view_of_a_shard_stays_as_it_is_after_the_shard_has_joined_another_array():
    step, start = jax.jit(lambda x: x + 1), np.tile(X, 100)
    a, b = (step(put(start, mesh_of(0, 1), "d")) for _ in range(2))
    parts = [a.addressable_shards[0].data, b.addressable_shards[1].data]
    view = np.asarray(parts[0])
    x = step(jax.make_array_from_single_device_arrays(start.shape, a.sharding, parts))
    del a, b
    assert_array_equal([x := step(x).block_until_ready() for _ in range(4)][-1], start + 6)
    assert_array_equal(view, start[:6] + 1)


def test_queued_runs_on_the_workers_and_in_process_see_each_others_results():
    @jax.jit
    def slow(x):
        return x + (jax.lax.fori_loop(0, 200_000, lambda _, y: jnp.sin(y), x.sum()) < 2)

    x = put(X, mesh_of(0, 1), "d")
    for _ in range(5):
        parts = [slow(shard.data) for shard in slow(x).addressable_shards]
        x = jax.make_array_from_single_device_arrays(X.shape, x.sharding, parts)
    assert_array_equal(slow(x), X + 11)


def test_sharded_arrays_need_no_run_in_this_process():
    step, x = jax.jit(lambda x: x - x.mean(0)), put(X, mesh_of(0, 1, 2, 3), "d")
    before = replica.jax.stats()
    step(step(step(x)))
    after = replica.jax.stats()
    assert after.runs_in_process == before.runs_in_process
    assert after.runs_on_workers == before.runs_on_workers + 3


def test_a_callback_runs_once_outside_a_shard_map_and_once_for_each_shard_inside():
    mesh, numbers, seen = mesh_of(1, 3), itertools.count(10), []

    def note(x):
        jax.debug.callback(lambda x: seen.append(float(x)), x.sum())
        return x

    @jax.jit
    def f(x):
        x = x + io_callback(lambda: np.float32(next(numbers)), jax.ShapeDtypeStruct((), "f"))
        return jax.shard_map(note, mesh=mesh, in_specs=P("d"), out_specs=P("d"))(x)

    x = put(np.float32([0, 100]), mesh, "d")
    assert_array_equal([f(x), f(x)], [[10, 110], [11, 111]])
    assert sorted(seen) == [10, 11, 110, 111]


def test_a_callback_may_read_the_workers_but_not_start_a_run_there():
    x = put(X, mesh_of(0, 1), "d") * 2

    def calling(callback):
        return jax.jit(lambda x: x + io_callback(callback, jax.ShapeDtypeStruct((), "f")))(x)

    assert_array_equal(calling(lambda: jnp.max(np.asarray(x))), X * 2 + 12)
    with pytest.raises(jax.errors.JaxRuntimeError, match="callback cannot start a run"):
        calling(lambda: (x * 5).max())
    assert x.max() == 12


def test_a_callback_from_the_workers_may_compute_while_other_threads_use_them():
    x, seen, done = put(np.ones(1 << 19, "f"), mesh_of(0, 1), "d"), [], threading.Event()
    log = jax.jit(lambda x: jax.debug.callback(lambda y: seen.append(float(-y)), x.sum()))

    def keep_busy():
        while not done.is_set():
            jnp.sin(x).block_until_ready()

    with ThreadPoolExecutor() as pool:
        others = [pool.submit(keep_busy) for _ in range(2)]
        try:
            for _ in range(50):
                log(x)
        finally:
            done.set()
    assert [other.result() for other in others] == [None, None]
    assert seen == [-x.size] * 50


def test_a_pure_callbacks_error_is_a_runtime_error_even_after_calls_that_worked():
    roots = jax.jit(lambda x: jax.pure_callback(np.vectorize(math.sqrt, "f"), x, x) + x)
    for _ in range(2):
        assert_array_equal(roots(put(X * X, mesh_of(0, 1), "d")), X + X * X)
    with pytest.raises(jax.errors.JaxRuntimeError, match="callback raised ValueError"):
        roots(put(-X, mesh_of(0, 1), "d")).block_until_ready()


def test_a_deadlock_is_an_error_and_the_workers_go_on():
    mesh = mesh_of(0, 2)

    @jax.jit
    @jax.shard_map(mesh=mesh, in_specs=P("d"), out_specs=P("d"), check_vma=False)
    def uneven(x):
        trips = jax.lax.axis_index("d") + 1
        return jax.lax.fori_loop(0, trips, lambda _, x: jax.lax.psum(x, "d"), x)

    with pytest.raises(jax.errors.JaxRuntimeError, match="deadlock"):
        uneven(put(X, mesh, "d")).block_until_ready()
    assert put(X, mesh, "d").sum() == X.sum()


@pytest.mark.parametrize("rows", [2, 20_000])
def test_a_shards_address_holds_its_values_for_as_long_as_it_lives(rows):
    x = put(np.ones((rows, 3), np.float32), mesh_of(0, 1), "d")
    arrays = [x * factor for factor in range(6)]
    addresses = [array.addressable_shards[1].data.unsafe_buffer_pointer() for array in arrays]
    assert [ctypes.c_float.from_address(address).value for address in addresses] == [*range(6)]
