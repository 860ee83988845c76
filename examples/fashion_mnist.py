"""Writes the data of the recipe `fashion`: pictures from Fashion-MNIST, and two files that list them.

    apt install dataset-fashion-mnist
    .venv/bin/python examples/fashion_mnist.py

Fashion-MNIST is by Xiao, Rasul and Vollgraf (2017), © Zalando SE, under the MIT licence.
"""

import argparse
import gzip
import json
from pathlib import Path

import numpy as np
from PIL import Image

KINDS = ("T-shirt", "trousers", "pullover", "dress", "coat", "sandal", "shirt", "sneaker", "bag", "boot")


def write_split(source: Path, prefix: str, out: Path, name: str, count: int) -> None:
    """Takes the first pictures of each kind, so that no guess beats another."""
    labels = np.frombuffer(gzip.decompress((source / f"{prefix}-labels-idx1-ubyte.gz").read_bytes()), np.uint8)[8:]
    pixels = np.frombuffer(gzip.decompress((source / f"{prefix}-images-idx3-ubyte.gz").read_bytes()), np.uint8)[16:]
    (out / name).mkdir(parents=True, exist_ok=True)
    by_kind = [np.flatnonzero(labels == kind)[: count // len(KINDS)] for kind in range(len(KINDS))]
    with (out / f"{name}.jsonl").open("w") as file:
        for number in np.stack(by_kind, axis=1).ravel():
            Image.fromarray(pixels.reshape(-1, 28, 28)[number]).save(out / name / f"{number}.png")
            print(json.dumps({"image": f"{name}/{number}.png", "answer": KINDS[labels[number]]}), file=file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--source", type=Path, default=Path("/usr/share/datasets/fashion-mnist"), help="its .gz files")
    parser.add_argument("--out", type=Path, default=Path("fashion"))
    parser.add_argument("--train", type=int, default=160, help="the number of pictures to train on")
    parser.add_argument("--test", type=int, default=100, help="the number to hold out, from its test split")
    given = parser.parse_args()
    if not (given.source / "train-labels-idx1-ubyte.gz").is_file():
        parser.error(f"{given.source} does not hold Fashion-MNIST. Install dataset-fashion-mnist, or give --source.")
    write_split(given.source, "train", given.out, "train", given.train)
    write_split(given.source, "t10k", given.out, "test", given.test)
