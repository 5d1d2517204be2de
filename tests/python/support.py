"""Running the program as a user would, and making data for it."""

import gzip
import json
import os
import re
import struct
import subprocess
import sys
import time
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import pytest

PATIENCE_S = 180
TRAIN_SAMPLES = 600
TEST_SAMPLES = 101

with_each_torch = pytest.mark.parametrize(
    "torch_python", os.environ.get("GEMMATE_PIPELINE_PYTHONS", "").split(":"), indirect=True
)

_ENVIRONMENT = {
    # Open MPI's settings; other MPIs ignore them.
    "OMPI_ALLOW_RUN_AS_ROOT": "1",
    "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1",
    "OMPI_MCA_rmaps_base_oversubscribe": "1",
    "OMPI_MCA_hwloc_base_binding_policy": "none",
    "PRTE_MCA_rmaps_default_mapping_policy": ":oversubscribe",
    "PRTE_MCA_hwloc_default_binding_policy": "none",
    # Not probing for fast networks makes each start quicker.
    "OMPI_MCA_pml": "ob1",
    # Unbuffered, `print` writes each word alone, and the lines of ranks run into each other.
    "PYTHONUNBUFFERED": "",
    # No test may download from the real sites.
    "GEMMATE_DATA_MIRROR": "file:///nonexistent",
    "no_proxy": "127.0.0.1",
}


def _refuse_constant(name):
    raise AssertionError(f"{name} is not JSON")


def read_result(folder):
    return json.loads((folder / "result.json").read_text(), parse_constant=_refuse_constant)


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_S
    while not (value := condition()):
        assert time.monotonic() < deadline, "waited in vain"
        time.sleep(0.002)
    return value


def pid_of_rank(folder, rank):
    log = folder / f"rank-{rank}.log"
    return int(wait_until(lambda: log.exists() and re.findall(r"pid (\d+)\n", log.read_text()))[-1])


@dataclass
class Finished:
    status: int
    stdout: str
    stderr: str
    folder: Path | None  # from --out, or the default one that the run made

    @property
    def result(self):
        return read_result(self.folder)

    @property
    def losses(self):
        return self.result["loss_history"]["values"]

    @property
    def weights_hash(self):
        """Checks that all ranks have the same."""
        hashes = {rank["weights_hash"] for rank in self.result["ranks"]}
        assert len(hashes) == 1
        assert "" not in hashes
        return hashes.pop()

    def ok(self):
        assert self.status == 0, self.stderr
        return self

    def failed(self, *words, status=1):
        """Checks for one message that has all of `words`, and no traceback."""
        messages = [line for line in self.stderr.splitlines() if "gemmate: error:" in line]
        assert (self.status, len(messages)) == (status, 1), self.stderr
        assert "Traceback" not in self.stderr
        for word in words:
            assert word in messages[0]
        return self

    def rejected(self, *words):
        return self.failed(*words, status=2)


class Started:
    def __init__(self, command, cwd, env):
        self._cwd = cwd
        self._out = cwd / command[command.index("--out") + 1] if "--out" in command else None
        self._earlier = set(cwd.glob("results/*"))
        pipe = subprocess.PIPE
        self.process = subprocess.Popen(
            command, cwd=cwd, env=env, stdin=subprocess.DEVNULL, stdout=pipe, stderr=pipe, text=True
        )

    def finish(self):
        stdout, stderr = self.process.communicate(timeout=PATIENCE_S)
        made = set(self._cwd.glob("results/*")) - self._earlier
        return Finished(
            self.process.returncode, stdout, stderr, self._out or max(made, default=None)
        )


class Gemmate:
    def __init__(self, cwd, before_launching=lambda: None):
        self.cwd = cwd
        self.env = {**os.environ, **_ENVIRONMENT, "GEMMATE_CACHE": str(cwd / "cache")}
        if "PYTHONPATH" in self.env:
            paths = self.env["PYTHONPATH"].split(os.pathsep)
            self.env["PYTHONPATH"] = os.pathsep.join(str(Path(path).resolve()) for path in paths)
        self._before_launching = before_launching
        self._started = []

    def start(
        self,
        *args,
        ranks=None,
        each=None,
        env=None,
        program=("-m", "gemmate"),
        python=sys.executable,
    ):
        """`ranks` runs under mpirun. So does `each`, a list of further arguments for each rank."""
        command = [python, *program, *args]
        if ranks or each:
            self._before_launching()
            parts = [[1, *command, *more] for more in each] if each else [[ranks, *command]]
            command = ["mpirun", *[word for part in parts for word in (":", "-n", *part)][1:]]
        environment = {**self.env, **{name: str(value) for name, value in (env or {}).items()}}
        self._started.append(Started([str(word) for word in command], self.cwd, environment))
        return self._started[-1]

    def __call__(self, *args, **options):
        return self.start(*args, **options).finish()

    def end_leftovers(self):
        for started in self._started:
            if started.process.poll() is None:
                started.process.terminate()  # mpirun passes this on; a kill would orphan its ranks
                try:
                    started.process.wait(10)
                except subprocess.TimeoutExpired:
                    started.process.kill()


class Training:
    def __init__(self, gemmate, data):
        self._gemmate = gemmate
        self._args = (
            "train",
            "--data",
            data,
            "--hidden",
            "24,12",
            "--device",
            "cpu",
            "--threads",
            1,
        )

    def start(self, *args, **options):
        return self._gemmate.start(*self._args, *args, **options)

    def __call__(self, *args, **options):
        return self.start(*args, **options).finish()


def idx_bytes(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def make_digits(seed=0):
    """Noisy copies of four 6 x 6 patterns, by IDX file name."""
    random = np.random.default_rng(seed)
    patterns = random.uniform(60, 200, (4, 6, 6))
    files = {}
    for part, count in (("train", TRAIN_SAMPLES), ("t10k", TEST_SAMPLES)):
        labels = random.integers(0, 4, count, dtype=np.uint8)
        images = patterns[labels] + random.normal(0, 40, (count, 6, 6))
        files[f"{part}-images-idx3-ubyte"] = images.clip(0, 255).astype(np.uint8)
        files[f"{part}-labels-idx1-ubyte"] = labels
    return files


def write_idx_folder(folder, seed=0):
    folder.mkdir(parents=True, exist_ok=True)
    for name, array in make_digits(seed).items():
        (folder / f"{name}.gz").write_bytes(gzip.compress(idx_bytes(array)))
    return folder
