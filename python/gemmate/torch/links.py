"""How ranks talk: through our routes under mpirun, and else through PyTorch's process group."""

import json
from collections.abc import Sequence
from typing import Protocol

import torch
import torch.distributed as dist

from gemmate import _core
from gemmate._core import InputError
from gemmate.torch.joining import launcher_job


class Link(Protocol):
    """Collectives of all ranks, for one thread at a time. Tensors are contiguous."""

    def gather(self, numbers: Sequence[float]) -> list[list[float]]: ...

    def sum(self, tensor: torch.Tensor) -> str:
        """In place, with the same bits on every rank. Returns the name of the route."""

    def broadcast(self, tensor: torch.Tensor) -> None:
        """From rank 0."""


class _Routes:
    def __init__(self, job: _core.Job, device: torch.device, route: str) -> None:
        backend = "hip" if torch.version.hip else "cuda"
        label = f"{backend}:{device.index}" if device.type == "cuda" else device.type
        self._job = job
        # On the CPU the cores are PyTorch's, whose backward pass runs beside our sums.
        threads = 1 if label == "cpu" else min(torch.get_num_threads(), 4)
        self._collectives = _core.Collectives(job, label, route, threads)

    def gather(self, numbers: Sequence[float]) -> list[list[float]]:
        return [json.loads(text) for text in self._job.all_gather(json.dumps(numbers))]

    def sum(self, tensor: torch.Tensor) -> str:
        return self._collectives.all_reduce(tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        self._collectives.broadcast(tensor)


class _ProcessGroup:
    """Has groups of its own, since the model may use the default one during the backward pass."""

    def __init__(self) -> None:
        self._for_numbers = dist.new_group(backend="gloo")
        self._for_tensors = dist.new_group()

    def gather(self, numbers: Sequence[float]) -> list[list[float]]:
        rows = torch.empty(dist.get_world_size(), len(numbers), dtype=torch.float64, device="cpu")
        dist.all_gather(list(rows), rows.new_tensor(numbers), self._for_numbers)
        return list(rows.tolist())

    def sum(self, tensor: torch.Tensor) -> str:
        dist.all_reduce(tensor, group=self._for_tensors)
        return str(dist.get_backend())

    def broadcast(self, tensor: torch.Tensor) -> None:
        dist.broadcast(tensor, 0, self._for_tensors)


def open_link(device: torch.device, route: str) -> Link:
    job = launcher_job()
    if job.size == dist.get_world_size():
        same = job.rank == dist.get_rank()
        job.share_input_error("" if same else "give PyTorch's process group the launcher's ranks")
        return _Routes(job, device, route)
    if route != "auto":
        raise InputError(f"the route '{route}' needs MPI; start the ranks with mpirun or srun")
    return _ProcessGroup()
