"""The peers of data.py: prints the rows a second of two PyTorch DataLoaders over Parquet files.

python benchmarks/torch_loaders.py FOLDER BATCH WORKERS

Each worker shuffles one file at a time, so a batch holds rows of one file only.
"""

import sys
import time
import warnings
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

SECONDS = 3


def as_array(column):
    column = column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()
    if pa.types.is_fixed_size_list(column.type):
        return column.flatten().to_numpy().reshape(len(column), -1)
    return column.to_numpy()


class Shards(IterableDataset):
    """Gives rows for the DataLoader to collate, or with a batch size, whole batches."""

    def __init__(self, folder, batch_size=None):
        self.paths, self.batch_size = sorted(Path(folder).iterdir()), batch_size

    def __iter__(self):
        worker = get_worker_info()
        rng = np.random.default_rng(worker.id)
        while True:
            for path in rng.permutation(self.paths[worker.id :: worker.num_workers]):
                table = pq.ParquetFile(path).read(use_threads=False)
                columns = {name: as_array(table[name]) for name in table.column_names}
                order = rng.permutation(len(table))
                if self.batch_size:
                    order = np.split(order, range(self.batch_size, len(order), self.batch_size))
                for rows in order:
                    yield {name: column[rows] for name, column in columns.items()}


def rows_per_second(loader):
    batches, rows = iter(loader), 0
    next(batches)
    start = time.perf_counter()
    while (seconds := time.perf_counter() - start) < SECONDS:
        rows += len(next(batches)["y"])
    return rows / seconds


if __name__ == "__main__":
    folder, batch_size, workers = sys.argv[1], int(sys.argv[2]), int(sys.argv[3])
    torch.set_num_threads(1)
    warnings.filterwarnings("ignore", "The given NumPy array is not writable")
    print(rows_per_second(DataLoader(Shards(folder), batch_size, num_workers=workers)))
    # As NumPy arrays, batches cross between processes several times as fast as tensors do.
    batches = DataLoader(Shards(folder, batch_size), None, num_workers=workers, collate_fn=dict)
    print(rows_per_second(batches))
