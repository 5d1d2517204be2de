"""PyTorch's device, threads, process group and clock."""

import os
import socket
import time
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist

_SAMPLE_S = 0.1
STORAGE = {
    "f64": torch.float64,
    "f32": torch.float32,
    "tf32": torch.float32,
    "bf16": torch.bfloat16,
    "f16": torch.float16,
}


class Session:
    """Sets the process up once, for every subject that follows."""

    def __init__(self, device: str, threads: int) -> None:
        # Before any thread starts, so that all inherit it. gemmate does not meet denormals either.
        torch.set_flush_denormal(True)
        torch.set_num_threads(threads)
        if device != "cpu":
            if not torch.cuda.is_available():
                raise RuntimeError(f"PyTorch {torch.__version__} cannot use {device}")
            torch.cuda.set_device(int(device.partition(":")[2]))
            torch.cuda.init()
        self._listener: socket.socket | None = None

    def version(self) -> str:
        return str(torch.__version__)

    def listen(self, local: bool, leads: bool) -> int:
        """The free port at which the ranks meet, if this one leads."""
        if not leads:
            return 0
        self._listener = socket.create_server(("127.0.0.1" if local else "", 0))
        return int(self._listener.getsockname()[1])

    def join(
        self, backend: str, host: str | None, port: int, rank: int, size: int, timeout_s: float
    ) -> None:
        """Without a host, all ranks are on this one."""
        if host is None:
            os.environ.setdefault("GLOO_SOCKET_IFNAME", "lo")
            os.environ.setdefault("NCCL_SOCKET_IFNAME", "lo")
        timeout = timedelta(seconds=timeout_s)
        listener = self._listener.detach() if self._listener else None
        store = dist.TCPStore(
            host or "127.0.0.1", port, size, rank == 0, timeout, master_listen_fd=listener
        )
        dist.init_process_group(backend, store=store, rank=rank, world_size=size, timeout=timeout)


def own_device() -> torch.device:
    gpu = torch.cuda.is_initialized()
    return torch.device("cuda", torch.cuda.current_device()) if gpu else torch.device("cpu")


def rank_and_size() -> tuple[int, int]:
    grouped = dist.is_available() and dist.is_initialized()
    return (dist.get_rank(), dist.get_world_size()) if grouped else (0, 1)


def load(folder: str, name: str) -> torch.Tensor:
    return torch.from_numpy(np.load(Path(folder, f"{name}.npy")))


def over_ranks(value: float) -> list[float]:
    rank, size = rank_and_size()
    if size == 1:
        return [value]
    values = torch.zeros(size, dtype=torch.float64, device=own_device())
    values[rank] = value
    dist.all_reduce(values)
    return [float(each) for each in values.tolist()]


def _finish_work() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def seconds_for(work: Callable[[], object], repeats: int = 1) -> float:
    """Collective: the mean over the repeats, by the slowest rank's clock."""
    over_ranks(0)
    _finish_work()
    start = time.perf_counter()
    for _ in range(repeats):
        work()
    _finish_work()
    return max(over_ranks(time.perf_counter() - start)) / repeats


def sample(work: Callable[[], object], seconds: float) -> list[float]:
    """Seconds a call, each the mean of a run of calls, for about `seconds` after a warm-up."""
    sample_s, repeats = min(_SAMPLE_S, seconds / 4), 1
    while (each := seconds_for(work, repeats)) * repeats < sample_s / 4:
        repeats *= 4
    repeats = max(1, round(sample_s / each))
    samples = [seconds_for(work, repeats)]
    while sum(samples) * repeats < seconds:
        samples.append(seconds_for(work, repeats))
    return samples
