"""Measures what the sampling of devices and --profile add to a training step of `small`.

    python benchmarks/watching_cost.py DEVICE IDX_FOLDER [--steps N] [--repeat N]

The three take turns in one process, and each figure is a median.
"""

import argparse
import statistics
import tempfile
from pathlib import Path

from gemmate import _core

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("device")
    parser.add_argument("data")
    parser.add_argument("--steps", type=int, default=5000)
    parser.add_argument("--repeat", type=int, default=7)
    arguments = parser.parse_args()
    job, config = _core.Job.alone(), _core.TrainConfig()
    config.steps, config.placement.devices = arguments.steps, [arguments.device]
    data = _core.load_idx_folder(Path(arguments.data))
    times: dict[str, list[float]] = {"unwatched": [], "sampled": [], "sampled and profiled": []}
    for _ in range(arguments.repeat):
        for name, samples in times.items():
            log = "sampled" in name and _core.UtilizationLog(job, config.placement)
            profiler = "profiled" in name and _core.Profiler(job, config.placement)
            samples.append(_core.train(job, data, config).step_us)
            if log:
                log.finish()
            if profiler:
                with tempfile.TemporaryDirectory() as folder:
                    profiler.finish(Path(folder, "trace.json"))
    for name, samples in times.items():
        spread = f"{min(samples):.2f} to {max(samples):.2f}"
        print(f"{name}: {statistics.median(samples):.2f} us a step ({spread})")
