"""Writes samples piece by piece, and trains on the files, which may be larger than memory.

python mapped_arrays.py FOLDER [SAMPLES]
"""

import subprocess
import sys
from pathlib import Path

import numpy as np
from numpy.lib.format import open_memmap

folder, count = Path(sys.argv[1]), int(sys.argv[2]) if len(sys.argv) > 2 else 600_000
folder.mkdir()
random = np.random.default_rng(0)
patterns = random.integers(0, 128, (10, 784), np.uint8)
labels = random.integers(0, 10, count)
np.save(folder / "y.npy", labels)
x = open_memmap(folder / "x.npy", "w+", np.uint8, (count, 784))
for first in range(0, count, 10_000):
    piece = patterns[labels[first : first + 10_000]]
    x[first : first + 10_000] = piece + random.integers(0, 128, piece.shape, np.uint8)
x.flush()

train = ["train", "--data", str(folder), "--steps", "200", "--out", str(folder / "run")]
sys.exit(subprocess.call([sys.executable, "-m", "gemmate", *train]))
