import jax
import jax.experimental
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import replica
import replica.jax

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(21, 3)), RNG.normal(size=21)


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(replicas=2) as client:
        yield client


def test_a_train_state_learns_as_it_does_in_jax_on_whole_batches(client):
    def train(state, batch, mask, total=lambda tree: jax.lax.psum(tree, "i")):
        def loss(params):
            return jnp.sum(mask * (batch[0] @ params["w"] + 1 - batch[1]) ** 2)

        value, grads = total(jax.value_and_grad(loss)(state.params))
        return state.apply_gradients(grads=grads), {"loss": value}

    expected = TrainState.create(apply_fn=None, params={"w": jnp.zeros(3)}, tx=optax.adam(0.1))
    data = replica.Dataset((X, Y), batch_size=8)
    state, outputs = client.run_steps(replica.jax.step(train, "i"), expected, data)
    for number, rows in enumerate(np.split(np.arange(21), [8, 16])):
        expected, output = train(expected, (X[rows], Y[rows]), 1, lambda tree: tree)
        np.testing.assert_allclose(outputs["loss"][number], [output["loss"]] * 2, rtol=1e-5)
    assert isinstance(state, TrainState) and state.step == 3
    np.testing.assert_allclose(state.params["w"], expected.params["w"], rtol=1e-4)


def test_an_integer_that_jax_would_wrap_is_an_error_if_the_step_reads_it(client):
    def column(name):
        return replica.jax.step(jax.jit(lambda state, batch, mask: (state, batch[name])))

    columns = {"id": np.array([5, 2**40, 7]), "label": np.array([-(2**31), 0, 2**31 - 1])}
    data = replica.Dataset(columns, batch_size=2)
    _, labels = client.run_steps(column("label"), None, data, input_order=True)
    assert labels.tolist() == columns["label"].tolist()
    with pytest.raises(OverflowError, match=r"1099511627776 in batch\['id'\] .* jax_enable_x64"):
        client.run_steps(column("id"), None, data)
    with jax.enable_x64(True):
        _, ids = client.run_steps(column("id"), None, data, input_order=True)
    assert ids.tolist() == columns["id"].tolist()


def test_outputs_in_input_order_have_the_shape_of_all_the_rows(client):
    def per_row(state, x, mask):
        return state, (x[:, None] * jnp.arange(3), jax.vmap(jax.random.key)(x))

    x = np.arange(7, dtype=np.int32)
    data = replica.Dataset(x, batch_size=4)
    _, (rows, keys) = client.run_steps(replica.jax.step(per_row), None, data, input_order=True)
    assert (rows.shape, keys.shape) == ((7, 3), (7,))
    assert rows.mean() == 3
    assert jax.random.key_data(keys)[:, 1].tolist() == x.tolist()


def test_each_replica_keeps_its_own_key_and_can_print(client, capsys):
    def draw(state, batch, mask):
        jax.debug.print("step {}", state["count"])
        key, subkey = jax.random.split(state["key"])
        return {"key": key, "count": state["count"] + 1}, jax.random.bits(subkey)

    keys = jax.random.split(jax.random.key(0))
    initial = {"key": replica.PerReplica(keys), "count": 0}
    state, bits = client.run_steps(replica.jax.step(draw), initial, 2)
    for number in range(2):
        keys, subkeys = jax.vmap(jax.random.split, out_axes=1)(keys)
        np.testing.assert_array_equal(bits[number], jax.vmap(jax.random.bits)(subkeys))
    assert (state["key"] == keys).all() and state["count"] == 2
    assert sorted(capsys.readouterr().out.splitlines()) == ["step 0"] * 2 + ["step 1"] * 2


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda w: ({"w": w.astype(jnp.int32)}, ()), r"state\['w'\] came in as float32\[3\]"),
        (lambda w: ([w], ()), "the state came in as"),
        (lambda w: {"w": w}, r"must return \(state, outputs\)"),
    ],
)
def test_a_state_that_changes_its_type_is_named(client, result, message):
    step = replica.jax.step(lambda state, batch, mask: result(state["w"]), "i")
    with pytest.raises(replica.InvalidArgumentError, match=message):
        client.run_steps(step, {"w": jnp.zeros(3)}, replica.Dataset(X, batch_size=8))


def test_a_step_is_traced_again_only_for_new_types(client):
    traces = []

    def add_up(state, batch, mask):
        traces.append(batch.shape)
        return jax.tree.map(lambda x: x + jax.lax.psum(batch.sum(), "i"), state), None

    step, state = replica.jax.step(add_up, "i"), {"a": 0.0}
    for rows in 4, 8, 12:
        state, _ = client.run_steps(step, state, replica.Dataset(np.ones(rows), 4))
    assert (state, traces) == ({"a": 24}, [(2,)])

    data = replica.Dataset(np.ones(6), 6)
    assert client.run_steps(step, state, data)[0] == {"a": 30}
    assert client.run_steps(step, {"b": state["a"]}, data)[0] == {"b": 30}
    assert traces == [(2,), (3,), (3,)]


def test_a_jax_boolean_stops_the_run(client):
    step = replica.jax.step(lambda n, batch, mask: (n + 1, 10.0 - n))
    assert client.run_steps(step, 0.0, 500, callback=lambda _, loss: loss[0] < 0.5)[0] == 11


def test_per_replica_state_can_be_passed_back(client):
    def shift(state, batch, mask):
        key, u = state
        edge = jax.lax.ppermute(u[-1:], "replica", [(0, 1), (1, 0)])
        return (jax.random.split(key)[0], jnp.concatenate([edge, u[:-1]])), None

    first = replica.PerReplica((jax.random.split(jax.random.key(0)), jnp.arange(8).reshape(2, 4)))
    want, _ = client.run_steps(step := replica.jax.step(shift), first, 3)
    state, _ = client.run_steps(step, first, 1)
    (keys, u), _ = client.run_steps(replica.jax.step(shift), state, 2)
    assert (keys == want[0]).all() and u.ravel().tolist() == np.roll(np.arange(8), 3).tolist()
    with pytest.raises(replica.InvalidArgumentError, match=r"state\[1\] was per replica"):
        client.run_steps(step, (keys, u + 1), 1)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda w, x, m: ({"w": w + jnp.sum(m * x)}, ()), r"state\['w'\] .*each replica computes"),
        (lambda w, x, m: ({"w": w}, {"low": x.min()}), r"outputs\['low'\] \(test_steps.py:\d+\)"),
    ],
)
def test_a_forgotten_psum_or_mask_is_named(client, result, message):
    step = replica.jax.step(lambda state, x, mask: result(state["w"], x, mask))
    with pytest.raises(replica.InvalidArgumentError, match=message):
        client.run_steps(step, {"w": 0.0}, replica.Dataset(Y, batch_size=8))


def test_a_step_that_calls_python_is_never_run_past_a_stop_or_twice(client):
    calls = []

    def step(total, batch, mask):
        def draw():
            calls.append(None)
            return np.int32(1)

        drawn = jax.experimental.io_callback(draw, jax.ShapeDtypeStruct((), np.int32))
        return total + drawn, None

    total, _ = client.run_steps(replica.jax.step(step), 0, 1000, callback=lambda n, _: n == 29)
    assert (total, len(calls)) == (30, 60)


def test_another_jax_may_trace_a_step_otherwise_but_not_change_it(client, tmp_path, monkeypatch):
    def run(update, steps):
        def step(w, batch, mask):
            jax.debug.callback(lambda w: None, w, ordered=True)
            return update(w), None

        return client.run_steps(replica.jax.step(step), 1.0, steps, checkpoint=tmp_path)[0]

    run(lambda w: w * 2, 2)
    monkeypatch.setattr(replica.jax.steps.BoundJaxStep, "tracer", "JAX 99")
    with pytest.raises(replica.FailedPreconditionError, match="gives another state"):
        run(lambda w: w + 2, 4)
    assert run(lambda w: w + w, 4) == 16


@pytest.mark.parametrize("dtype", [jnp.float8_e4m3fn, jnp.int4])
def test_narrow_state_and_batches_pass_through_a_checkpoint(client, tmp_path, dtype):
    def step(state, batch, mask):
        largest = jax.lax.pmax(jnp.where(mask, batch.astype("f4"), -jnp.inf).max(), "replica")
        return jnp.maximum(state, largest.astype(dtype)), batch

    rows = np.arange(7).astype(dtype)
    for _ in range(2):  # the second finds the run finished
        data = replica.Dataset(rows, batch_size=4)
        state, outputs = client.run_steps(
            replica.jax.step(step), rows[:3], data, checkpoint=tmp_path, resume=True
        )
        assert (state.dtype, outputs.dtype) == (dtype, dtype)
        assert state.tolist() == [6, 6, 6]
        assert outputs.ravel()[:4].tolist() == [0, 1, 2, 3]
