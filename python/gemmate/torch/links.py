"""How ranks talk: through our routes under mpirun, and else through PyTorch's process group."""

import json
import time
from datetime import timedelta
from functools import partial
from typing import Any, Protocol

import torch
import torch.distributed as dist

from gemmate import _core
from gemmate._core import CommError, InputError
from gemmate.torch.joining import launcher_job, timeout_s

_FRAME_BYTES = 1024


class Link(Protocol):
    """Collectives of all ranks, for one thread at a time. Tensors are contiguous."""

    def sum(self, tensor: torch.Tensor) -> str:
        """In place, with the same bits on every rank. Returns the name of the route."""

    def broadcast(self, tensor: torch.Tensor) -> None:
        """From rank 0."""


def bytes_of(contiguous: torch.Tensor) -> torch.Tensor:
    flat = contiguous.view(-1)
    # A view keeps any stride if it has no more than one element.
    return flat.as_strided(flat.shape, (1,)).view(torch.uint8)


def sum_threads(device: torch.device) -> int:
    """On the CPU the cores are PyTorch's, whose backward pass runs beside our sums."""
    return 1 if device.type == "cpu" else min(torch.get_num_threads(), 4)


def open_collectives(job: _core.Job, device: torch.device, route: str) -> _core.Collectives:
    backend = "hip" if torch.version.hip else "cuda"
    label = f"{backend}:{device.index}" if device.type == "cuda" else device.type
    return _core.Collectives(job, label, route, sum_threads(device))


class _Routes:
    def __init__(self, job: _core.Job, device: torch.device, route: str) -> None:
        self._collectives = open_collectives(job, device, route)

    def sum(self, tensor: torch.Tensor) -> str:
        return self._collectives.all_reduce(tensor)

    def broadcast(self, tensor: torch.Tensor) -> None:
        # As bytes, since weights that are mapped from a file need not be aligned.
        self._collectives.broadcast(bytes_of(tensor))


class _ProcessGroup:
    """Has a group of its own, since the model may use the default one during the backward pass."""

    def __init__(self, seconds: float) -> None:
        self._group = dist.new_group(timeout=timedelta(seconds=seconds), group_desc="gemmate")

    def sum(self, tensor: torch.Tensor) -> str:
        dist.all_reduce(tensor, group=self._group)
        return str(dist.get_backend())

    def broadcast(self, tensor: torch.Tensor) -> None:
        dist.broadcast(tensor, 0, self._group)


def _mpi_job() -> _core.Job | None:
    job = launcher_job()
    return job if job.size == dist.get_world_size() else None


def open_link(device: torch.device, route: str, seconds: float) -> Link:
    if job := _mpi_job():
        job.timeout_s, same = seconds, job.rank == dist.get_rank()
        job.share_input_error("" if same else "give PyTorch's process group the launcher's ranks")
        return _Routes(job, device, route)
    if route != "auto":
        raise InputError(f"the route '{route}' needs MPI; start the ranks with mpirun or srun")
    return _ProcessGroup(seconds)


_message_groups: dict[Any, Any] = {}  # by the default group


def _transfer(transfers: list[tuple[int, Any, Any]], seconds: float) -> None:
    """Takes for each peer the bytes to send, and the room for those to receive. It goes rank to
    rank, because Gloo's collectives do not say whom they waited for."""
    if dist.group.WORLD not in _message_groups:
        _message_groups.clear()
        _message_groups[dist.group.WORLD] = dist.new_group(backend="gloo", group_desc="gemmate")
    group = _message_groups[dist.group.WORLD]
    deadline, peer, works = time.monotonic() + seconds, 0, []
    try:
        for peer, sent, room in transfers:
            for call, data in ((dist.irecv, room), (dist.isend, sent)):
                if len(data):
                    works += [(peer, call(torch.frombuffer(data, dtype=torch.uint8), peer, group))]
        for peer, work in works:  # noqa: B007
            work.wait(timedelta(seconds=max(deadline - time.monotonic(), 0.01)))
    except RuntimeError as error:
        raise CommError(f"rank {peer} has ended, or was silent for {seconds:g} s") from error


def _exchange(message: bytes, size: int, seconds: float) -> list[bytes]:
    frames = [bytearray(message[:size].ljust(size)) for _ in range(dist.get_world_size())]
    rank = dist.get_rank()
    others = [peer for peer in range(len(frames)) if peer != rank]
    _transfer([(peer, frames[rank], frames[peer]) for peer in others], seconds)
    return list(map(bytes, frames))


def peers(seconds: float) -> _core.Peers:
    """All ranks, for the sums that are made in host memory."""
    if job := _mpi_job():
        return _core.Peers.of(job)
    exchange = partial(_transfer, seconds=seconds)
    return _core.Peers.through(dist.get_rank(), dist.get_world_size(), exchange)


def route_of_peers() -> str:
    return "staged" if _mpi_job() else "gloo"


def gather(value: Any, seconds: float | None = None) -> list[Any]:
    """Collective: every rank's value. It travels as JSON, since a pickle can run code."""
    text = json.dumps(value, default=lambda number: number.item())
    if job := _mpi_job():
        return [json.loads(each) for each in job.all_gather(text)]
    message, seconds = f"{len(text):12}{text}".encode(), seconds or timeout_s()
    frames = _exchange(message, _FRAME_BYTES, seconds)
    if (longest := 12 + max(int(frame[:12]) for frame in frames)) > _FRAME_BYTES:
        frames = _exchange(message, longest, seconds)
    return [json.loads(frame[12:]) for frame in frames]


def require_same(value: object, name: str) -> None:
    values = gather(value)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise InputError(
                f"the ranks disagree on {name}: rank 0 has {values[0]} and rank {rank} has {other}"
            )


def collectives_so_far() -> int:
    """How many this rank has started on PyTorch's groups, other than ours."""
    return sum(
        group._get_sequence_number_for_group()
        for group in list(dist.distributed_c10d._world.pg_map)
        if group.group_desc != "gemmate"
    )
