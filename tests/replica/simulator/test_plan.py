"""Plans against hand arithmetic, on links so slow that this machine's speed does not matter."""

import itertools
import math
import time
from dataclasses import replace

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import replica
from replica import Dataset, InvalidArgumentError, Topology
from replica.simulator.planning.reading import measure_input
from replica.simulator.planning.recovery import Recovery

WIRE = Topology(hosts=8, latency=0, bandwidth="1kB/s", encryption="none", message_time=0)
ON_THE_WIRE = 1514 / 1448 / 0.94
ROWS, W = np.ones((1000, 250), np.float32), np.zeros(250, np.float32)  # 1 kB each


def infer(w, x, mask):
    return w, None


def train(w, x, mask):
    return w + replica.psum(np.where(mask[:, None], x, 0).sum(0)), None


def rows_of(rates):
    return tuple(
        replica.PlanRow(hosts, hosts, 1, 1, 1, rate, 0, None, "compute" if rate else "does not fit")
        for hosts, rate in rates.items()
    )


@pytest.fixture(scope="module")
def plan():
    data = Dataset(ROWS, 100, epochs=3)
    return replica.plan(infer, W, data, topology=WIRE, hosts=(4, 1, 2), price_per_host_hour=9)


def test_the_global_batch_is_divided_among_the_hosts_and_crosses_the_clients_link(plan):
    assert [(row.hosts, row.replicas) for row in plan.rows] == [(1, 1), (2, 2), (4, 4)]
    # Each of 10 steps sends a remote replica its rows, and 0.6 kB of requests.
    for row, remote in zip(plan.rows[1:], (10 * 50.6, 10 * 3 * 25.6 * 0.94 / 0.87)):
        assert row.bound == "input"
        assert row.epoch_seconds == pytest.approx(remote * ON_THE_WIRE, 0.01)
        assert row.rows_per_second == pytest.approx(1000 / row.epoch_seconds)
        assert row.cost == pytest.approx(9 * row.hosts * row.epoch_seconds / 3600)
        assert row.total_seconds > 3 * row.epoch_seconds
        assert all(low < getattr(row, name) < high for name, (low, high) in row.ranges.items())
    assert plan.recommended is plan.rows[0]


def test_a_plan_prints_shows_in_a_notebook_and_plots(plan, tmp_path):
    lines = str(plan).splitlines()
    assert lines[1].split()[:2] == ["*", "1"] and lines[4].startswith("recommended: 1 host(s)")
    assert "no host.memory" in str(plan) and plan._repr_html_().count("<tr>") == 4
    plan.plot(tmp_path / "plan.svg")
    assert "predicted cost of an epoch" in (tmp_path / "plan.svg").read_text()


def test_the_recommendation_is_the_most_hosts_that_stay_efficient():
    assert replica.Plan(rows_of({2: 20, 4: 27, 8: 56, 16: 111})).recommended.hosts == 8
    assert replica.Plan(rows_of({1: 0, 2: 20, 4: 30, 8: 40})).recommended.hosts == 4
    assert replica.Plan(rows_of({1: 0})).recommended is None


def test_a_job_that_does_not_fit_is_not_run_and_not_recommended(tmp_path):
    def step(w, x, mask):  # 40 kB of sorted values for each pair of a replica's rows
        pairs = np.sort(x[:, None, :1] * x[None, :, :1] * w)
        return w, pairs[..., 5000].sum()

    data, w = Dataset(ROWS[:, :1], 1000), np.ones(10_000, np.float32)
    small = replace(WIRE, hosts=500, host_memory="1GiB")
    plan = replica.plan(step, w, data, topology=small, hosts=[1, 500])
    assert (plan.rows[0].fits, plan.rows[0].epoch_seconds) == (False, math.inf)
    assert plan.rows[0].bytes_per_host > 40e9 and "does not fit" in plan.table()
    assert plan.recommended is plan.rows[1]
    replica.Plan(plan.rows[:1]).plot(tmp_path / "empty.png")


def test_threads_replace_replicas_that_would_not_fit_or_would_be_slower():
    def replicas(topology):
        [row] = replica.plan(train, W, Dataset(ROWS, 8), topology=topology).rows
        assert row.replicas * row.threads == 4
        return row.replicas

    host = Topology(hosts=1, devices_per_host=4)
    assert replicas(replace(host, host_memory="270MiB")) == 1
    assert replicas(replace(host, host_memory_bandwidth="1kB/s")) == 1  # which psum needs


def test_slow_reading_is_measured_and_an_iterator_loses_no_batch():
    def batches():
        for number in range(7):
            time.sleep(0.02)
            yield ROWS[:4] * number

    data, host = Dataset(batches()), Topology(hosts=1)
    [row] = replica.plan(train, W, data, topology=host).rows
    assert row.bound == "input" and row.epoch_seconds >= 7 * 0.02
    assert row.rows_per_second * row.epoch_seconds == pytest.approx(28)
    assert [batch[0, 0] for [(batch, _)] in data.shards(1)] == list(range(7))


def test_workers_that_read_their_own_rows_spare_the_clients_link(tmp_path):
    np.save(tmp_path / "x.npy", ROWS)
    data = Dataset(tmp_path / "x.npy", 100, read_by_workers=True)
    [row] = replica.plan(infer, W, data, topology=WIRE, hosts=2).rows
    assert row.epoch_seconds < 0.02 * 500


def test_shards_are_decoded_by_the_workers_unless_the_client_is_to(tmp_path):
    for number in range(4):
        np.save(tmp_path / f"{number}.npy", ROWS[:250])

    def row(**options):
        data = Dataset(tmp_path, 100, shuffle=0, **options)
        return replica.plan(infer, W, data, topology=WIRE, hosts=2).rows[0]

    assert row(read_by_workers=False).epoch_seconds == pytest.approx(500 * ON_THE_WIRE, 0.02)
    assert row().epoch_seconds < 0.02 * 500


def test_rows_of_differing_length_are_timed_as_they_are_padded():
    def step(total, rows, mask):
        return total + replica.psum(np.where(mask, rows["x"].values.sum(1), 0).sum()), None

    data = Dataset({"x": [np.ones(n % 7, np.float32) for n in range(40)]}, 8, pad_to=(4, 8))
    [row] = replica.plan(step, np.float32(0), data, topology=WIRE, hosts=2).rows
    assert row.rows_per_second * row.epoch_seconds == pytest.approx(40)


@pytest.mark.parametrize("is_sharded", [False, True])
def test_a_long_row_of_another_replica_sets_the_width_that_is_timed(tmp_path, is_sharded):
    def total(state, batch, mask):
        return state, batch["tokens"].values.sum(axis=1)

    table = pa.table({"tokens": [[1], [2], [3], [4] * 5, [5], [6], [7], [8, 9]]})
    pq.write_table(table, tmp_path / "rows.parquet")
    data = Dataset(tmp_path / "rows.parquet" if is_sharded else table, 4, pad_to=(2, 8))
    batches = measure_input(data, None).reading(2).batches
    assert [lengths.max() for *_, lengths in batches] == [5, 2]
    plan = replica.plan(total, None, data, topology=WIRE, hosts=2)
    assert any("widths of the first batches, 8, 2;" in note for note in plan.notes)


def test_a_jax_step_with_per_replica_state_is_planned_like_a_numpy_one():
    jax = pytest.importorskip("jax")

    def stepper(total):
        return lambda state, x, mask: ((total(state[0] + x[0]), state[1] + x[0]), None)

    state, data = (W, replica.PerReplica(np.zeros((3, 250), np.float32))), Dataset(ROWS, 8)
    steps = stepper(replica.psum), replica.jax.step(stepper(lambda x: jax.lax.psum(x, "i")), "i")
    ours, theirs = (replica.plan(s, state, data, topology=WIRE, hosts=2).rows[0] for s in steps)
    assert ours.step.communication_seconds == theirs.step.communication_seconds > 1


def test_checkpoints_and_failures_lengthen_a_job():
    def row(**options):
        topology = replace(WIRE, bandwidth="1MB/s", disk_bandwidth="10kB/s")
        data = Dataset(ROWS, 2, epochs=100)
        return replica.plan(train, W, data, topology=topology, hosts=2, **options).rows[0]

    saved, failing = row(checkpoint_every=1), row(failures_per_host_hour=10)
    assert saved.epoch_seconds / 500 - saved.step.seconds == pytest.approx(0.1, rel=0.05)
    young = math.sqrt(2 * 0.1 * 180) / failing.step.seconds
    assert failing.best_checkpoint_every == pytest.approx(young, rel=0.1)
    assert 1.05 < failing.epoch_seconds / 500 / failing.step.seconds < 1.15  # 10 s + 6 s in 180
    assert row(failures_per_host_hour=1000).bound == "failures"


def test_the_expected_time_is_that_of_runs_with_random_failures():
    recovery = Recovery(step=1, fetch=0.5, write=1.5, restart=10, hosts=8, failure_rate=1 / 800)
    failures, elapsed = iter(np.random.default_rng(0).exponential(100, 100_000)), 0.0
    for _ in range(20_000):
        needed = 32.0
        while (survived := next(failures)) < needed:
            elapsed, needed = elapsed + survived, 42.0
        elapsed += needed
    assert recovery.slowdown(30, 10**6) == pytest.approx(elapsed / 20_000 / 30, rel=0.02)


def test_counts_on_which_run_steps_would_refuse_the_padding_are_named():
    def careless(w, x, mask):
        return w + replica.pmean(x.mean(0)), None

    def notes(step):
        return str(replica.plan(step, W, Dataset(ROWS, 8), topology=WIRE, hosts=[2, 3]).notes)

    assert "refuse this step on 3 host(s)" in notes(careless) and "refuse" not in notes(train)


def test_a_number_of_steps_is_planned_with_a_row_for_each_replica():
    plan = replica.plan(lambda w, *_: (replica.pmean(w), None), W, 10, topology=WIRE, hosts=2)
    assert plan.rows[0].rows_per_second * plan.rows[0].epoch_seconds == pytest.approx(20)


def test_an_iterable_with_no_end_needs_its_length_given():
    data = Dataset(itertools.repeat(np.ones((1000, 1000), np.float32)))
    with pytest.raises(InvalidArgumentError, match="give plan steps_per_epoch"):
        replica.plan(infer, W, data, topology=WIRE)
    [row] = replica.plan(infer, W, data, topology=WIRE, hosts=1, steps_per_epoch=5).rows
    assert row.rows_per_second * row.epoch_seconds == pytest.approx(5000)


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        (Dataset(ROWS, 8, epochs=None), {}, "give it a number of epochs"),
        (Dataset(ROWS, 8, epochs=0), {}, "no steps"),
        (Dataset(ROWS, 6), {"hosts": [2, 8]}, "batch_size of 8 or more, or hosts of 6 or fewer"),
        (Dataset(ROWS, 8), {"hosts": 2, "topology": Topology(hosts=1)}, r"under \[link\] their"),
        (Dataset(ROWS, 8), {"hosts": []}, "at least one count"),
        (Dataset(ROWS, 8), {"hosts": [0]}, "each of hosts"),
        (Dataset(ROWS, 8), {"price_per_host_hour": "$3"}, "must be a number from 0 up"),
        (Dataset(ROWS, 8), {"failures_per_host_hour": math.nan}, "must be a number from 0 up"),
        (Dataset(ROWS, 8), {"threads": 3}, "must divide devices_per_host, 1"),
        (ROWS, {}, "expected a replica.Dataset"),
    ],
)
def test_bad_input_is_told_what_to_give(data, options, message):
    with pytest.raises(InvalidArgumentError, match=message):
        replica.plan(train, W, data, **{"topology": WIRE} | options)
