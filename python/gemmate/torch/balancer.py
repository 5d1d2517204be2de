"""The communication hook, and the broadcast that keeps unlike devices' replicas together."""

from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from gemmate._core import InputError
from gemmate.torch.consumption import Moment, RowCounter, Step, Window, leading_size
from gemmate.torch.links import open_link
from gemmate.torch.sampler import BalancedBatchSampler


class Balancer:
    """Attaches itself to a DDP model, its optimizer and its sampler. All ranks make one alike.

    From then on each rank's gradient is weighted by the rows that its model was really given, so
    a loss that is a mean over rows gives the gradient of the whole batch, on any split. The
    sampler's split follows the ranks' speeds.

    count_rows: takes the model's arguments, and returns what the loss is a mean over, such as rows
        or tokens. By default, the length of the first tensor.
    broadcast_every: optimizer steps between copies of rank 0's parameters to all; 0 for never.
    route: as `--route`, under mpirun.
    """

    route: str | None = None
    """The route that the last gradients took; without MPI, the process group's back end."""

    def __init__(
        self,
        model: DistributedDataParallel,
        optimizer: torch.optim.Optimizer,
        sampler: BalancedBatchSampler,
        *,
        count_rows: RowCounter | None = None,
        broadcast_every: int = 100,
        route: str = "auto",
    ) -> None:
        if not isinstance(model, DistributedDataParallel):
            raise InputError("give the Balancer the DistributedDataParallel that wraps the model")
        if model.process_group.size() != dist.get_world_size():
            raise InputError("the model's process group must hold all ranks")
        if not isinstance(sampler, BalancedBatchSampler):
            raise InputError("give the Balancer the DataLoader's BalancedBatchSampler")
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        device = self._parameters[0].device
        self._link = open_link(device, route)
        _require_same(sampler._settings, "the sampler")
        _require_same(broadcast_every, "broadcast_every")

        self._sampler, self._count_rows = sampler, count_rows
        self._broadcast_every, self._steps = broadcast_every, 0
        self._window = Window(self._parameters)
        self._step = Step(0, 0, None)
        self._last_reduction: Moment | None = None
        self._weight = 0.0
        self._worker = ThreadPoolExecutor(1, "gemmate-reduce")
        self._side_stream = torch.cuda.Stream(device, -1) if device.type == "cuda" else None
        self._under_way: list[Future[None]] = []

        model.register_comm_hook(self, Balancer._hook)
        model.register_forward_pre_hook(torch.compiler.disable(self._on_forward), with_kwargs=True)
        optimizer.register_step_post_hook(torch.compiler.disable(self._on_step))

    def broadcast(self) -> None:
        """Gives every rank the parameters of rank 0, now. All ranks call it."""
        for parameter in self._parameters:
            dense = parameter.detach().contiguous()
            self._link.broadcast(dense)
            if not parameter.is_contiguous():
                parameter.detach().copy_(dense)

    def _on_step(self, *_: Any) -> None:
        self._steps += 1
        if self._broadcast_every and self._steps % self._broadcast_every == 0:
            self.broadcast()

    def _on_forward(self, model: DistributedDataParallel, args: Any, kwargs: Any) -> None:
        if torch.is_grad_enabled():
            rows = float((self._count_rows or leading_size)(*args, **kwargs))
            self._window.add(rows, model.require_backward_grad_sync)

    def _hook(self, bucket: dist.GradBucket) -> torch.futures.Future[torch.Tensor]:
        """A thread reduces each bucket while the backward pass goes on. The last needs none."""
        gradients = bucket.buffer()
        done = torch.futures.Future(devices=[gradients.device] if gradients.is_cuda else None)
        ready = Moment(gradients.device)
        step_before = self._begin_step() if bucket.index() == 0 else None
        if not bucket.is_last():
            work = self._worker.submit(self._reduce_aside, gradients, step_before, ready, done)
            self._under_way.append(work)
            return done

        self._step.end = ready
        earlier, self._under_way = self._under_way, []
        for work in earlier:
            work.result()  # raises what the thread met, which DDP's own futures cannot
        self._reduce(gradients, step_before)
        self._last_reduction = Moment(gradients.device)
        done.set_result(gradients)
        return done

    def _begin_step(self) -> Step:
        passes, unscaled_weight = self._window.close()
        if self._count_rows is None and not self._sampler._sizes_given.issuperset(passes):
            raise InputError(
                f"the model's first tensor had {', '.join(f'{n:g}' for n in passes)} rows, unlike "
                "the sampler's batches; give the Balancer `count_rows`, and the DataLoader this "
                "sampler"
            )
        before, self._step = self._step, Step(sum(passes), unscaled_weight, self._last_reduction)
        return before

    def _reduce_aside(
        self, gradients: torch.Tensor, step_before: Step | None, ready: Moment, done: Any
    ) -> None:
        with torch.cuda.stream(self._side_stream) if gradients.is_cuda else nullcontext():
            try:
                if gradients.is_cuda:
                    ready.hold_back(self._side_stream)
                self._reduce(gradients, step_before)
            finally:
                done.set_result(gradients)

    def _reduce(self, gradients: torch.Tensor, step_before: Step | None) -> None:
        """With a step's first bucket, ranks exchange its rows and the times of the step before."""
        if step_before:
            step, gather = self._step, self._link.gather
            rows = self._sampler._splits.meet(
                gather, step_before.rows, step_before.seconds(), step.rows
            )
            self._weight = step.unscaled_weight / sum(rows) if step.rows else 0
        # The mean of no rows may be NaN, which a weight of 0 would keep.
        weighted = gradients.mul_(self._weight) if self._weight else gradients.zero_()
        self.route = self._link.sum(weighted)


def _require_same(value: object, name: str) -> None:
    values: list[object] = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    for rank, other in enumerate(values):
        if other != values[0]:
            raise InputError(
                f"the ranks disagree on {name}: rank 0 has {values[0]} and rank {rank} has {other}"
            )
