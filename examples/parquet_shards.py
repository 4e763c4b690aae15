"""Trains a classifier on a folder of Parquet shards, and scores another folder into a file.

python examples/parquet_shards.py    # needs the data extra
"""

import tempfile
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import replica
from replica import nn
from replica.data import digits

RATE = 1.0


def write_shards(folder):
    """Training rows go in a folder for each label, as in `train/label=3/`, so they are sorted."""
    pixels, labels = digits()
    table = pa.table({"id": range(len(labels)), "pixels": list(pixels), "label": labels})
    is_test = np.arange(len(labels)) % 5 == 0
    pq.write_to_dataset(table.filter(~is_test), folder / "train", partition_cols=["label"])
    pq.write_to_dataset(table.filter(is_test), folder / "test")


def logits(params, batch):
    return batch["pixels"] @ params["w"] + params["b"]


def loss(params, batch, mask):
    return np.sum(mask * nn.cross_entropy(logits(params, batch), batch["label"]))


def step(params, batch, mask):
    grads = replica.psum(replica.grad(loss)(params, batch, mask))
    rate = RATE / replica.psum(np.sum(mask, dtype=np.float32))
    return replica.tree_map(lambda p, g: p - rate * g, params, grads), None


def score(params, batch, mask):
    guess = np.argmax(logits(params, batch), axis=1)
    return params, {"id": batch["id"], "guess": guess, "is_right": guess == batch["label"]}


def train_and_score(client, folder):
    """Each worker decodes its own rows. Called again after a crash, this goes on from there."""
    params = {"w": np.zeros((64, 10), np.float32), "b": np.zeros(10, np.float32)}
    train = replica.Dataset(
        folder / "train", 100, columns=["pixels", "label"], shuffle=0, epochs=20
    )
    params, _ = client.run_steps(step, params, train, checkpoint=folder / "run")
    test = replica.Dataset(folder / "test", 256)
    client.run_steps(score, params, test, write_to=folder / "scores.parquet")
    return pq.read_table(folder / "scores.parquet")


if __name__ == "__main__":
    with replica.local_cluster(2) as client, tempfile.TemporaryDirectory() as name:
        write_shards(Path(name))
        scores = train_and_score(client, Path(name))
    print(f"{len(scores)} rows; accuracy {np.mean(scores['is_right']):.3f}")
