"""Labels each row of a file by its nearest known digit, and returns the answers in file order.

python examples/batch_inference.py
"""

import tempfile
from pathlib import Path

import numpy as np

import replica
from replica.data import digits


def classify(known, images, mask):
    """The state never changes. The answers for padding are dropped by `input_order`."""
    examples, labels = known
    squares = np.sum(examples**2, axis=1) - 2 * images @ examples.T
    distance = np.sqrt(np.min(squares, axis=1) + np.sum(images**2, axis=1))
    return known, {"label": labels[np.argmin(squares, axis=1)], "distance": distance}


def label_file(client, known, path):
    data = replica.Dataset(path, batch_size=256)  # mapped, so it may be larger than memory
    _, answers = client.run_steps(classify, known, data, input_order=True)
    return answers


if __name__ == "__main__":
    images, labels = digits()
    with replica.local_cluster(2) as client, tempfile.TemporaryDirectory() as folder:
        np.save(path := Path(folder, "images.npy"), images[1000:])
        answers = label_file(client, (images[:1000], labels[:1000]), path)
    print(f"{len(answers['label'])} rows; row {np.argmax(answers['distance'])} is the oddest")
    print(f"accuracy {np.mean(answers['label'] == labels[1000:]):.3f}")
