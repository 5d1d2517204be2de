"""Shows a GPU rank's share of a job while a stressor on its GPU starts and stops.

    python benchmarks/gpu_share.py train|matmul [--kernel naive] [--level high] [--seconds 2]

Rank 0 is on the GPU and rank 1 on the CPU. A split pays only if their speeds are within a factor of
about 30, so by default the GPU uses its slowest kernel. Needs Open MPI.
"""

import argparse
import json
import os
import re
import signal
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import gemmate

MPIRUN = ["mpirun", "--allow-run-as-root", "--bind-to", "none", "-n", "2"]
STRESSOR = Path(gemmate.cmake_prefix(), "lib", "gemmate", "stressor")


def stress(level: str, seconds: float, start: float) -> tuple[float, float]:
    """When the load began and ended."""
    pipe = subprocess.PIPE
    with subprocess.Popen([STRESSOR, "cuda", level], stdin=pipe, stdout=pipe, text=True) as load:
        assert load.stdout is not None
        print("stressor:", load.stdout.readline(), end="")
        began = time.monotonic() - start
        time.sleep(seconds)
        ended = time.monotonic() - start
        print("stressor:", load.communicate()[0], end="")
    return began, ended


def follow(words: list[str], folder: Path, level: str, seconds: float) -> None:
    command = [*MPIRUN, sys.executable, "-m", "gemmate", *words, "--out", str(folder)]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as job:
        assert job.stderr is not None
        # The run's clock starts at about its first line of progress, or its plan.
        for line in job.stderr:
            print(line, end="")
            if line.startswith(("step ", "Plan ")):
                break
        start = time.monotonic()
        time.sleep(seconds)
        began, ended = stress(level, seconds, start)
        time.sleep(seconds)
        if words[0] == "train":
            pid = re.findall(r"pid (\d+)\n", (folder / "rank-0.log").read_text())[0]
            os.kill(int(pid), signal.SIGINT)
        print(job.stderr.read())
    events = [(began, "the stressor is ready"), (ended, "the stressor is told to stop")]
    for change in json.loads((folder / "result.json").read_text())["shares"]:
        events.append((change["seconds"], f"the GPU's share is {change['shares'][0]:.1%}"))
    for moment, text in sorted(events):
        print(f"{moment:6.2f} s  {text}")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, allow_abbrev=False)
    parser.add_argument("workload", choices=["train", "matmul"])
    parser.add_argument("--kernel", default="naive")
    parser.add_argument("--level", default="high")
    parser.add_argument("--seconds", type=float, default=2, help="of each of the three stretches")
    parser.add_argument("--out", help="keeps the run's folder")
    arguments, further = parser.parse_known_args()
    work = {
        "train": ["--workload", "medium", "--batch", "8192", "--steps", "1000000"],
        "matmul": ["--shape", "4096,4096,4096", "--repeat", "60", "--no-check"],
    }[arguments.workload]
    places = ["--device", "cuda,cpu", "--kernel", f"{arguments.kernel},auto"]
    with tempfile.TemporaryDirectory() as scratch:
        words = [arguments.workload, *work, *places, *further]
        follow(words, Path(arguments.out or scratch), arguments.level, arguments.seconds)
