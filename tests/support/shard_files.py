"""Writes shards for tests, and reads a `Dataset` back as its replicas would."""

import numpy as np
import pyarrow as pa
import pyarrow.csv
import pyarrow.feather
import pyarrow.parquet as pq

import replica
from replica.data.dataset import source_of
from replica.data.shards.reader import ShardReader

BIG = 2**62 + 1  # no float holds it


def columns_of(start, stop):
    """Rows whose every value follows from its number."""
    numbers = np.arange(start, stop)
    return {
        "id": numbers + BIG,
        "x": (numbers[:, None] * 3 + np.arange(3)).astype(np.float32),
        "y": numbers / 4,
        "is_odd": numbers % 2 == 1,
    }


def arrow_table(columns):
    def convert(x):
        return x if x.ndim == 1 else pa.FixedSizeListArray.from_arrays(x.ravel(), x.shape[1])

    return pa.table({name: convert(x) for name, x in columns.items()})


def write(path, columns, block_rows=16):
    """Writes a dict of arrays in the format of the path's suffix. CSV leaves out matrices."""
    path.parent.mkdir(parents=True, exist_ok=True)
    table = arrow_table(columns)
    match path.suffix:
        case ".parquet":
            pq.write_table(table, path, row_group_size=block_rows)
        case ".feather" | ".arrows":
            writer = pa.ipc.new_file if path.suffix == ".feather" else pa.ipc.new_stream
            with writer(path, table.schema) as file:
                file.write_table(table, block_rows)
        case ".csv" | ".gz":
            with pa.output_stream(path) as file:
                pyarrow.csv.write_csv(
                    table.select([k for k, x in columns.items() if x.ndim == 1]), file
                )
        case ".npz":
            (np.savez_compressed if len(table) % 2 else np.savez)(path, **columns)
        case ".npy":
            records = np.zeros(len(table), [(k, x.dtype, x.shape[1:]) for k, x in columns.items()])
            for name, x in columns.items():
                records[name] = x
            np.save(path, records)
    return path


def write_parts(folder, suffix, sizes, block_rows=16):
    edges = np.cumsum([0, *sizes])
    return [
        write(folder / f"part-{n:04}{suffix}", columns_of(*edges[n : n + 2]), block_rows)
        for n in range(len(sizes))
    ]


def read_all(data, replicas=1):
    """The real rows of every step, one after another, as the client reads them."""
    parts = [
        replica.tree_map(lambda x, mask=mask: x[mask], batch)
        for shards in data.shards(replicas)
        for batch, mask in shards
    ]
    return replica.tree_map(lambda *x: np.concatenate(x), *parts)


def read_as_workers(data, replicas, first_step=0):
    """The same, but with each replica's rows read from the description alone."""
    source = source_of(data)
    description, steps = source.reader().leave_to_workers(), []
    readers = [ShardReader(description, number, replicas) for number in range(replicas)]
    try:
        for step in range(first_step, source.steps):
            for reader in readers:
                [count], *leaves = reader.read(step, 1)
                assert not any(leaf[0, count:].any() for leaf in leaves)
                steps.append([leaf[0, :count] for leaf in leaves])
    finally:
        for reader in readers:
            reader.close()
    return source.schema.structure.unflatten(map(np.concatenate, zip(*steps)))


def assert_same(got, want):
    assert sorted(got) == sorted(want)
    for name in want:
        np.testing.assert_array_equal(got[name], want[name], strict=True)
