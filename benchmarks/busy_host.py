"""A short fit and a small product on all cores, alone and beside one busy process for each core."""

import os
import statistics
import subprocess
import sys
import timeit
from collections.abc import Iterator
from contextlib import contextmanager

import numpy as np

import gemmate


@contextmanager
def busy_cores() -> Iterator[None]:
    spin = [sys.executable, "-c", "while True: pass"]
    others = [subprocess.Popen(spin) for _ in os.sched_getaffinity(0)]
    try:
        yield
    finally:
        for process in others:
            process.kill()
            process.wait()


def measure(host: str) -> None:
    random = np.random.default_rng(0)
    x, y = random.integers(0, 256, (4096, 784), dtype=np.uint8), random.integers(0, 10, 4096)
    a = random.random((256, 256), dtype=np.float32)
    model = gemmate.MLPClassifier(epochs=3, device="cpu")
    fit_s = statistics.median(timeit.repeat(lambda: model.fit(x, y), number=1, repeat=9))
    # A mean, since a few calls take nearly all of the delay.
    product_s = timeit.timeit(lambda: gemmate.matmul(a, a), number=1000) / 1000
    print(f"{host}: fit {fit_s * 1e3:.1f} ms, product {product_s * 1e6:.0f} us")


if __name__ == "__main__":
    measure("idle")
    with busy_cores():
        measure("busy")
