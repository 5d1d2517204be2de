"""DDP's gradient synchronisation, with no computing around it."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn

from . import session

_MOST_SAMPLES = 200


class _GivenGradients(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, gradients: list[Tensor], *parameters: Tensor) -> Tensor:
        context.gradients = gradients
        return parameters[0].new_empty(())

    @staticmethod
    def backward(context: Any, _: Tensor) -> tuple[Tensor | None, ...]:
        # New views, which autograd adopts without a copy, as it does a real pass's results.
        return None, *(gradient.detach() for gradient in context.gradients)


class _Idle(nn.Module):
    def __init__(self, gradients: list[Tensor]) -> None:
        super().__init__()
        self.weights = nn.ParameterList(map(torch.zeros_like, gradients))

    def forward(self, gradients: list[Tensor]) -> Tensor:
        return _GivenGradients.apply(gradients, *self.weights)


class Syncing:
    def __init__(self, sizes: list[int], precision: str) -> None:
        rank, self._ranks = session.rank_and_size()
        real = torch.float64 if precision == "f64" else torch.float32
        self._pattern = (torch.arange(sum(sizes), device=session.own_device()) % 13).to(real)
        self._sizes, self._factor = sizes, rank + 1

    def _check(self, total: Tensor) -> None:
        right = torch.allclose(total, self._pattern * (self._ranks * (self._ranks + 1) / 2))
        if not all(session.over_ranks(right)):
            raise ValueError("its sum of the gradients is wrong")

    def _sample(self, time_once: Callable[[], float], seconds: float) -> list[float]:
        for _ in range(2):  # DDP lays its buckets out again in the second step
            time_once()
        samples = [time_once()]
        while sum(samples) < seconds and len(samples) < _MOST_SAMPLES:
            samples.append(time_once())
        return samples

    def time_all_reduce(self, seconds: float) -> list[float]:
        """One flat buffer in place: the least that DDP could do."""
        flat = self._pattern * self._factor
        dist.all_reduce(flat)
        self._check(flat)
        flat.zero_()
        return self._sample(lambda: session.seconds_for(lambda: dist.all_reduce(flat)), seconds)

    def time_ddp(self, seconds: float) -> list[float]:
        gradients = list((self._pattern * self._factor).split(self._sizes))
        ddp = nn.parallel.DistributedDataParallel(_Idle(gradients), gradient_as_bucket_view=True)

        def time_backward() -> float:
            ddp.zero_grad()
            return session.seconds_for(ddp(gradients).backward)

        time_backward()
        self._check(torch.cat([weight.grad for weight in ddp.parameters()]) * self._ranks)
        return self._sample(time_backward, seconds)
