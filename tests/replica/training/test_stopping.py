"""A callback's stop has the effect of `break` in a Python loop, though the replicas run ahead."""

import gc
import itertools
import queue
import threading
import weakref

import numpy as np
import pyarrow as pa
import pytest

import replica
from replica import Dataset, InvalidArgumentError


@pytest.fixture(scope="module")
def client():
    with replica.local_cluster(2) as client:
        yield client


def count(n, batch, mask):
    return n + 1, n


def echo(state, batch, mask):
    return state, batch


def rows_of(client, data, **options):
    return client.run_steps(echo, None, data, input_order=True, **options)[1].tolist()


class Tensor:
    """Like PyTorch's, whose dtypes are not NumPy's."""

    def __init__(self, value):
        self.array = np.asarray(value)
        self.dtype = f"torch.{self.array.dtype}"

    def __array__(self, dtype=None, copy=None):
        assert self.array.dtype == bool, "a tensor that needs a gradient cannot be converted"
        return self.array


@pytest.mark.parametrize(
    "boolean", [bool, np.bool_, np.array, lambda b: np.full(2, b), pa.scalar, Tensor]
)
def test_a_true_boolean_of_any_library_stops(client, boolean):
    assert client.run_steps(count, 0, 50, callback=lambda n, _: boolean(n >= 6))[0] == 7


@pytest.mark.parametrize("value", [1, "True", np.ones(2), Tensor(1.0), np.zeros(0, bool)])
def test_nothing_else_does(client, value):
    assert client.run_steps(count, 0, 5, callback=lambda *_: value)[0] == 5


def test_booleans_that_disagree_are_refused(client):
    with pytest.raises(InvalidArgumentError, match=r"partly true.*any\(\)"):
        client.run_steps(count, 0, 5, callback=lambda *_: np.array([True, False]))


def test_a_stop_that_is_meant_for_on_epoch_is_not_ignored(client):
    with pytest.raises(InvalidArgumentError, match="a callback returns True to stop"):
        client.run_steps(count, 0, 5, callback=lambda *_: replica.Stop())


def test_a_callback_whose_body_would_never_run_is_refused(client):
    async def coroutine(step, outputs):
        return True

    for callback in coroutine, lambda *_: (yield True):
        with pytest.raises(InvalidArgumentError, match="plain function"):
            client.run_steps(count, 0, 5, callback=callback)


def uneven(count=900):
    buffer = np.zeros(4, int)
    for number in range(count):
        buffer[:] = number
        yield buffer[: 4 - number % 3]


ALL = np.concatenate([batch.copy() for batch in uneven()]).tolist()


@pytest.mark.parametrize("kind", [iter, itertools.chain])
@pytest.mark.parametrize("is_new_dataset", [False, True])
def test_the_next_run_on_an_iterator_goes_on_from_the_stop(client, kind, is_new_dataset):
    data, rows = Dataset(iterator := kind(uneven())), []
    for last in 100, 0, 7, None:
        data = Dataset(iterator) if is_new_dataset else data
        rows += rows_of(client, data, callback=lambda n, _, last=last: n == last)
    assert rows == ALL


def test_a_refused_step_or_a_failed_callback_costs_an_iterator_no_batch(client):
    data = Dataset(uneven())
    with pytest.raises(InvalidArgumentError, match="must return"):
        client.run_steps(lambda *_: None, None, data)
    with pytest.raises(ZeroDivisionError):
        rows_of(client, data, callback=lambda n, _: 1 / n)
    assert rows_of(client, data) == ALL


def test_what_was_read_ahead_is_freed_with_its_iterator(client):
    for kind in iter, itertools.chain:
        generator = uneven()
        rows_of(client, Dataset(kind(generator)), callback=lambda n, _: n == 9)
        reference, generator = weakref.ref(generator), None
        gc.collect()
        rows_of(client, Dataset(uneven(1)))
        assert reference() is None


def test_an_error_in_the_source_past_the_stop_waits_for_the_next_run(client):
    def failing():
        yield from uneven(30)
        raise KeyError("the user's")

    data, seen = Dataset(failing()), []
    assert rows_of(client, data, callback=lambda n, _: n == 27)[-1] == 27
    with pytest.raises(KeyError, match="the user's"):
        rows_of(client, data, callback=lambda _, rows: seen.append(rows[0, 0]))
    assert seen == [28, 29]


def look_up(n, batch, mask):
    """Only replica 1 fails, at step 3000, and nothing keeps replica 0 level with it."""
    return n + 1, replica.asarray(np.arange(3000))[n * replica.replica_id()]


def test_a_step_that_would_fail_after_the_stop_does_not(client):
    n, found = client.run_steps(
        look_up, 0, 9999, callback=lambda n, _: n == 2999, keep_outputs=True
    )
    assert (n, found[:, 1].tolist()) == (3000, list(range(3000)))


def test_a_run_time_check_does_not_make_steps_wait_for_the_callback(client):
    batches, unread = iter([np.zeros(2)] * 9), []
    client.run_steps(
        look_up, 0, Dataset(batches), callback=lambda *_: unread.append(batches.__length_hint__())
    )
    assert unread[0] < 8


@pytest.mark.parametrize("has_callback", [False, True])
def test_a_failed_step_is_raised_with_its_line_and_not_taken_for_a_lost_worker(
    client, tmp_path, caplog, has_callback
):
    seen = []
    callback = (lambda n, _: seen.append(n)) if has_callback else None
    with pytest.raises(IndexError, match=r"test_stopping.py:\d+.* 3000"):
        client.run_steps(look_up, 0, 9999, callback=callback, checkpoint=tmp_path)
    assert seen == list(range(3000 * has_callback)) and not caplog.records
    assert client.run_steps(count, 0, 3)[0] == 3


class Game:
    """Its next batch depends on the last step's outputs."""

    def __init__(self):
        self.moves = queue.SimpleQueue()
        self.moves.put(np.ones(2))

    def __iter__(self):
        while (move := self.moves.get()) is not None:
            yield move

    def answer(self, step, rows):
        self.moves.put(2 * rows[:, 0] if step < 3 else None)


@pytest.mark.parametrize(
    "source",
    [
        lambda game: game,
        iter,
        lambda game: lambda: (move for move in game),
        lambda game: map(np.abs, (game.moves.get() for _ in range(4))),
        lambda game: itertools.islice(map(queue.SimpleQueue.get, itertools.repeat(game.moves)), 4),
    ],
)
def test_a_source_may_wait_for_the_callback(client, source):
    game = Game()
    data = Dataset(source(game))
    assert rows_of(client, data, callback=game.answer) == [1, 1, 2, 2, 4, 4, 8, 8]


def test_an_event_that_the_source_does_not_know_lets_it_be_read_ahead(client):
    batches, unread, stop = iter([np.zeros(2)] * 9), [], threading.Event()

    def callback(*_):
        unread.append(batches.__length_hint__())
        return stop.is_set()

    rows_of(client, Dataset(batches), callback=callback)
    assert unread[0] < 8


@pytest.mark.parametrize("as_list", [False, True])
def test_an_edit_to_one_element_of_much_data_is_found(client, as_list):
    rows = np.zeros((300, 1 << 14))
    data = Dataset(np.split(rows, 150)) if as_list else Dataset(rows, 2)

    def edit(step, _):
        rows[3, 5] = 1

    with pytest.raises(replica.FailedPreconditionError, match="was changed during the run"):
        client.run_steps(count, 0, data, callback=edit)


def test_overlapping_rows_are_not_all_read_to_look_for_edits(client):
    windows = np.lib.stride_tricks.sliding_window_view(np.zeros(1 << 23, np.int8), 1 << 20)
    assert client.run_steps(count, 0, Dataset(windows, 2), callback=lambda n, _: n == 1)[0] == 2


def test_another_programs_outputs_are_neither_taken_for_the_runs_nor_dropped(client):
    b = replica.Builder("same_shape")
    b.outfeed(b.tuple(b.constant(np.int32(2)), b.constant(np.full(2, 7.0))))
    client.execute(b.build(b.constant(1)))
    with pytest.raises(replica.FailedPreconditionError, match=r"outfeed .* needs it empty"):
        rows_of(client, Dataset(np.arange(8.0), 4))
    assert [client.transfer_from_outfeed(replica=r)[0] for r in range(2)] == [2, 2]
    assert rows_of(client, Dataset(np.arange(8.0), 4)) == list(range(8))
