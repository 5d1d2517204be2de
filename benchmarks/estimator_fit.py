"""Times MLPClassifier.fit on MNIST beside scikit-learn's, at the same settings, in turns."""

import argparse
import statistics
import time
import warnings
from typing import Any

import numpy as np
from sklearn import neural_network
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import threadpool_limits

import gemmate
from gemmate import _core


def rivals(epochs: int, threads: int) -> dict[str, Any]:
    """Adam at a rate of 0.001 on shuffled batches, with no decay, scaling or early stop."""
    return {
        "gemmate": gemmate.MLPClassifier(
            (128, 64),
            batch=128,
            epochs=epochs,
            weight_decay=0,
            standardize=False,
            device="cpu",
            threads=threads,
        ),
        "scikit-learn": neural_network.MLPClassifier(
            (128, 64),
            batch_size=128,
            max_iter=epochs,
            alpha=0,
            n_iter_no_change=epochs,
            random_state=0,
        ),
    }


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("mnist", help="the folder of its IDX files")
    parser.add_argument("--dtype", choices=["float32", "float64"], default="float32")
    parser.add_argument("--epochs", type=int, default=10)
    parser.add_argument("--threads", type=int, default=2)
    parser.add_argument("--turns", type=int, default=3)
    arguments = parser.parse_args()
    data = _core.load_idx_folder(arguments.mnist)
    x, x_test = (part.features.astype(arguments.dtype) / 255 for part in (data.train, data.test))

    warnings.simplefilter("ignore", ConvergenceWarning)
    models = rivals(arguments.epochs, arguments.threads)
    seconds: dict[str, list[float]] = {name: [] for name in models}
    with threadpool_limits(arguments.threads):
        for _ in range(arguments.turns):
            for name, model in models.items():
                start = time.perf_counter()
                model.fit(x, data.train.labels)
                seconds[name].append(time.perf_counter() - start)
    for name, model in models.items():
        accuracy = model.score(x_test, data.test.labels)
        print(f"{name}: {np.round(seconds[name], 2)} s, accuracy {accuracy:.4f}")
    ours, theirs = map(statistics.median, seconds.values())
    print(f"ratio of the medians: {theirs / ours:.2f}")


if __name__ == "__main__":
    main()
