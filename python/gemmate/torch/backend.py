"""The torch.distributed back end named "gemmate". See docs/reference/torch-backend.md."""

import zlib
from functools import cache
from typing import Any, NoReturn

import torch
import torch.distributed as dist

from gemmate import _core
from gemmate._core import InputError
from gemmate.torch import versions
from gemmate.torch.joining import backend_job, launcher_job, timeout_s
from gemmate.torch.links import bytes_of, open_collectives
from gemmate.torch.work import Work, wait_for_callbacks

Tensors = list[torch.Tensor]

_OPS = {"SUM": "sum", "AVG": "average", "PRODUCT": "product", "MIN": "min", "MAX": "max"}
_BOOLEAN_OPS = {"sum": "max", "product": "min", "min": "min", "max": "max"}
_OWN_TAG = 2**31  # beyond any of PyTorch's, for the collectives that are made of messages


@cache
def _collectives() -> _core.Collectives:
    """Collective. All groups share them."""
    has_gpu = torch.cuda.is_initialized()
    device = torch.device("cuda", torch.cuda.current_device()) if has_gpu else torch.device("cpu")
    # Between CPUs, racing the routes cost a tenth of DDP's time, and found none faster.
    route = "auto" if "cuda" in backend_job().all_gather(device.type) else "staged"
    return open_collectives(backend_job(), device, route)


def _begin_collective(results: Tensors) -> Work:
    """Comes before any copy of a tensor, which a callback may still be writing."""
    wait_for_callbacks()
    return Work(results)


def _input(tensor: torch.Tensor, work: Work, writes: bool = False) -> torch.Tensor:
    if tensor.layout != torch.strided:
        raise InputError("the gemmate back end takes dense tensors only")
    work.use(tensor, writes)
    return tensor.detach().resolve_conj().resolve_neg().contiguous().view(-1)


def _output(tensor: torch.Tensor, work: Work) -> torch.Tensor:
    flat = _input(tensor, work, writes=True)
    if flat.data_ptr() != tensor.data_ptr():
        work.copy_afterwards(tensor, flat)
    return flat


class Group(versions.ProcessGroup):
    def __init__(self, rank: int, ranks: list[int], seconds: float) -> None:
        super().__init__(rank, len(ranks))
        versions.warn_if_untested()
        job = launcher_job()
        if ranks != sorted(ranks):
            raise InputError("a group of the gemmate back end needs its ranks in rising order")
        if ranks[rank] != job.rank or ranks[-1] >= job.size:
            raise InputError(
                "the gemmate back end needs MPI; start the ranks with mpirun, srun or gemmate "
                "launch, and give PyTorch's process group the launcher's ranks"
            )
        if not _collectives.cache_info().currsize and len(ranks) < job.size:
            raise InputError("the first group of the gemmate back end must have all ranks")
        self._ranks, self._collectives = ranks, _collectives()
        if dist.is_initialized() and dist.get_backend() == versions.BACKEND:
            return  # the default group's timeout holds for all
        backend_job().timeout_s = timeout_s() if dist.is_initialized() else seconds

    def _tag(self, tag: int = 0) -> int:
        """Keeps apart the calls of groups that have ranks in common."""
        return zlib.crc32(self.group_name.encode()) >> 1 << 32 | tag & 0xFFFFFFFF

    def _start(self, work: Work, kind: str, *arrays: torch.Tensor, **options: Any) -> None:
        self.collectives_so_far += 1
        options.update(group=self._ranks, tag=self._tag())
        work.add(self._collectives.start(kind, *arrays, **options))

    def _reduce(self, work: Work, kind: str, opts: Any, *arrays: torch.Tensor) -> None:
        name = getattr(opts, "reduceOp", opts or dist.ReduceOp.SUM)
        name = getattr(name, "op", name).name
        op = _OPS.get(name)
        if op and arrays[0].dtype == torch.bool:
            op, arrays = _BOOLEAN_OPS.get(op), tuple(map(bytes_of, arrays))
        if op is None:
            raise InputError(f"the gemmate back end has no ReduceOp.{name} of {arrays[0].dtype}")
        self._start(work, kind, *arrays, op=op)

    def _exchange(self, sent: dict[int, torch.Tensor], received: dict[int, torch.Tensor]) -> Work:
        work = _begin_collective(list(received.values()))
        self.collectives_so_far += 1
        # A tensor that goes to several peers is copied at most once.
        flat = {tensor: _input(tensor, work) for tensor in set(sent.values())}
        if (me := self.rank()) in received:
            work.use(received[me], writes=True)
            work.copy_afterwards(received.pop(me), flat[sent.pop(me)].clone())
        for peer, tensor in received.items():
            self._receive(work, tensor, peer, _OWN_TAG)
        for peer, tensor in sent.items():
            self._send(work, flat[tensor], peer, _OWN_TAG)
        return work

    def _send(self, work: Work, flat: torch.Tensor, peer: int, tag: int) -> None:
        work.add(self._collectives.send(bytes_of(flat), self._ranks[peer], self._tag(tag)))

    def _receive(self, work: Work, tensor: torch.Tensor, peer: int, tag: int) -> None:
        array = bytes_of(_output(tensor, work))
        work.add(self._collectives.receive(array, self._ranks[peer], self._tag(tag)))

    def _by_peer(self, tensors: Tensors) -> dict[int, torch.Tensor]:
        if len(tensors) != self.size():
            raise InputError(f"a list has {len(tensors)} tensors for {self.size()} ranks")
        return dict(enumerate(tensors))

    def allreduce(self, tensors: Tensors, opts: Any = None) -> Work:
        work = _begin_collective(tensors)
        for tensor in tensors:
            self._reduce(work, "all_reduce", opts, _output(tensor, work))
        return work

    allreduce_coalesced = allreduce

    def reduce(self, tensors: Tensors, opts: Any) -> Work:
        work, is_root = _begin_collective(tensors), opts.rootRank == self.rank()
        for tensor in tensors:
            array = _output(tensor, work) if is_root else _input(tensor, work).clone()
            self._reduce(work, "all_reduce", opts, array)
        return work

    def broadcast(self, tensors: Tensors, opts: Any) -> Work:
        work, root = _begin_collective(tensors), self._ranks[opts.rootRank]
        for tensor in tensors:
            flat = (_input if opts.rootRank == self.rank() else _output)(tensor, work)
            self._start(work, "broadcast", bytes_of(flat), root=root)
        return work

    def all_gather_single_coalesced(self, outputs: Tensors, inputs: Tensors, _: Any = None) -> Work:
        work = _begin_collective(outputs)
        for output, tensor in zip(outputs, inputs, strict=True):
            self._start(
                work, "all_gather", bytes_of(_input(tensor, work)), bytes_of(_output(output, work))
            )
        return work

    def all_gather_single(self, output: torch.Tensor, tensor: torch.Tensor, _: Any = None) -> Work:
        return self.all_gather_single_coalesced([output], [tensor])

    def allgather(self, outputs: list[Tensors], inputs: Tensors, _: Any = None) -> Work:
        return self._exchange(self._by_peer(inputs[:1] * self.size()), self._by_peer(outputs[0]))

    def reduce_scatter_single_coalesced(
        self, outputs: Tensors, inputs: Tensors, opts: Any = None
    ) -> Work:
        work = _begin_collective(outputs)
        for output, tensor in zip(outputs, inputs, strict=True):
            self._reduce(work, "reduce_scatter", opts, _input(tensor, work), _output(output, work))
        return work

    def reduce_scatter_single(
        self, output: torch.Tensor, tensor: torch.Tensor, opts: Any = None
    ) -> Work:
        return self.reduce_scatter_single_coalesced([output], [tensor], opts)

    def reduce_scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any = None) -> Work:
        work = _begin_collective(outputs)
        for output, parts in zip(outputs, inputs, strict=True):
            joined = torch.stack([_input(part, work) for part in parts]).view(-1)
            self._reduce(work, "reduce_scatter", opts, joined, _output(output, work))
        return work

    def gather(self, outputs: list[Tensors], inputs: Tensors, opts: Any) -> Work:
        received = self._by_peer(outputs[0]) if opts.rootRank == self.rank() else {}
        return self._exchange({opts.rootRank: inputs[0]}, received)

    def scatter(self, outputs: Tensors, inputs: list[Tensors], opts: Any) -> Work:
        sent = self._by_peer(inputs[0]) if opts.rootRank == self.rank() else {}
        return self._exchange(sent, {opts.rootRank: outputs[0]})

    def alltoall(self, outputs: Tensors, inputs: Tensors, _: Any = None) -> Work:
        return self._exchange(self._by_peer(inputs), self._by_peer(outputs))

    def all_to_all_single(
        self,
        output: torch.Tensor,
        tensor: torch.Tensor,
        output_rows: list[int],
        input_rows: list[int],
        _: Any = None,
    ) -> Work:
        def parts(whole: torch.Tensor, rows: list[int]) -> Tensors:
            return list(whole.split(rows or [len(whole) // self.size()] * self.size()))

        return self.alltoall(parts(output, output_rows), parts(tensor, input_rows))

    def barrier(self, opts: Any = None) -> Work:
        work = _begin_collective([])
        self._start(work, "barrier")
        return work

    def send(self, tensors: Tensors, peer: int, tag: int) -> Work:
        work = Work(tensors, is_collective=False)
        self._send(work, _input(tensors[0], work), peer, tag)
        return work

    def recv(self, tensors: Tensors, peer: int, tag: int) -> Work:
        work = Work(tensors, is_collective=False)
        self._receive(work, tensors[0], peer, tag)
        return work

    def recv_anysource(self, *_: Any) -> NoReturn:
        raise InputError("the gemmate back end receives only from a rank that is named; give src")


versions.register(Group)
