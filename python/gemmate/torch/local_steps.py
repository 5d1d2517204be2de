"""Steps that a rank takes on its own, and the average of the weights that follows them."""

import time

import torch
from torch.nn.parallel import DistributedDataParallel

from gemmate import _core
from gemmate._core import InputError
from gemmate.torch import links
from gemmate.torch.sending import Sending, host_array
from gemmate.torch.timing import Step, Times, merged_times

_MOST_TIMES = 8  # that a rank sends to a meeting


class LocalSteps:
    """Counts backward passes, not optimizer steps, which a gradient scaler may skip on one rank."""

    is_due = False
    """Whether the ranks have agreed to average before the next forward pass."""

    has_missed_a_step = False
    """Whether the optimizers have not followed some backward pass in this epoch."""

    def __init__(
        self, model: DistributedDataParallel, link: links.Link, sending: Sending, seconds: float
    ) -> None:
        if model.static_graph:
            raise InputError("local steps do not use DDP's buckets; leave static_graph out")
        self._module, self._link, self._timeout_s = model.module, link, seconds
        self._parameters = [each for each in model.parameters() if each.requires_grad]
        self._shares_buffers, self._ignored = model.broadcast_buffers, model.parameters_to_ignore
        self._schedule = _core.LocalSteps(str(sending.sync))
        weights = host_array(self._parameters)
        parts = weights.split([each.numel() for each in self._parameters])
        self._on_host = [
            part.view(each.shape) for part, each in zip(parts, self._parameters, strict=True)
        ]
        threads = links.sum_threads(self._parameters[0].device)
        self._average = _core.WeightAverage(
            links.peers(seconds), weights.numpy(), sending.send_bits, threads
        )
        self._buffers_before: dict[str, torch.Tensor] | None = None  # None between rounds
        self._versions: list[int] = []
        self._unmet: list[Step] = []
        self._done, self._rows = 0, 0.0
        self._optimized: set[torch.Tensor] = set()  # by any optimizer so far
        self._unstepped: set[torch.Tensor] = set()
        self._all_will_step = False

    @property
    def steps(self) -> int:
        return self._schedule.steps

    @property
    def replicas_agree(self) -> bool:
        return self._done == 0

    @property
    def was_loaded(self) -> bool:
        """Whether the script has written to all parameters since the last step."""
        return bool(self._versions) and all(
            each._version != version
            for each, version in zip(self._parameters, self._versions, strict=True)
        )

    def begin(self) -> None:
        """Notes the weights that changes are counted from, at a round's first forward pass. So a
        script may load weights between rounds. If it does so within one, the round begins anew."""
        if was_loaded := self.was_loaded:
            self._average.forget_error()
        if was_loaded or self._buffers_before is None:
            self._download()
            self._average.begin()
            self._buffers_before = {name: each.clone() for name, each in self._buffers().items()}
            self._note_versions()

    def count(self, step: Step) -> bool:
        """After a step's last backward pass. Says whether the round has all its steps."""
        self._unmet.append(step)
        self._done, self._rows = self._done + 1, self._rows + step.rows
        self.has_missed_a_step |= bool(self._unstepped) if self._optimized else self._done > 1
        self._versions, self._unstepped = [], set(self._optimized)
        return self._done >= self.steps

    def take_times(self) -> list[Times]:
        """Of the steps since the last meeting, a few at a time."""
        steps, self._unmet = self._unmet, []
        size = -(-len(steps) // _MOST_TIMES)
        return [merged_times(steps[first : first + size]) for first in range(0, len(steps), size)]

    def observe(self, times: list[Times]) -> None:
        """times: each rank's, for the same steps."""
        if steps := times[0].steps:
            self._schedule.add(steps, max(each.compute_s for each in times) / steps)

    def has_finite_gradients(self) -> bool:
        flags = [each.grad.isfinite().all() for each in self._parameters if each.grad is not None]
        return not flags or bool(torch.stack(flags).all())

    def agree_to_average(self, all_will_step: bool) -> None:
        """If a rank may skip the optimizer's step, all wait for the next forward pass. Else the
        script's own collectives could come first on that rank, and second on the others."""
        self.is_due, self._all_will_step = True, all_will_step

    def note_step(self, stepped: set[torch.Tensor]) -> bool:
        """After an optimizer's step of some of the parameters. Says whether to average now."""
        self._optimized |= stepped
        self._unstepped -= stepped
        self._note_versions()
        return self.is_due and self._all_will_step and not self._unstepped

    def average(self) -> float:
        """Collective. Returns the seconds that it took."""
        start = time.perf_counter()
        self.begin()
        self._download()
        seconds = self._average.run(self._rows)
        for parameter, weights in zip(self._parameters, self._on_host, strict=True):
            parameter.detach().copy_(weights)
        self._share_buffers(seconds)
        self._note_versions()
        self._end_round()
        return time.perf_counter() - start

    def average_before_the_step(self, rows: float) -> float:
        """Collective. The optimizer's step, if one follows, is then a round of its own."""
        seconds = self.average()
        self.begin()
        self._done, self._rows, self.is_due = 1, rows, True
        return seconds

    def drop_round(self) -> None:
        """All ranks are about to get the same weights in another way."""
        self._average.forget_error()
        self._end_round()

    def _end_round(self) -> None:
        self._buffers_before, self.is_due = None, False
        self._done, self._rows = 0, 0

    def _note_versions(self) -> None:
        self._versions = [each._version for each in self._parameters]

    def _download(self) -> None:
        for parameter, weights in zip(self._parameters, self._on_host, strict=True):
            weights.copy_(parameter.detach())

    def _buffers(self) -> dict[str, torch.Tensor]:
        named = self._module.named_buffers() if self._shares_buffers else ()
        return {name: each.detach() for name, each in named if name not in self._ignored}

    def _share_buffers(self, average_s: float) -> None:
        """Rank 0's, as in DDP; but not constants, such as attention masks. The same message
        carries the time of the average."""
        buffers, before = self._buffers(), self._buffers_before or {}
        own = [
            index
            for index, (name, each) in enumerate(buffers.items())
            if name in before and each.shape == before[name].shape and not each.equal(before[name])
        ]
        indices, times = zip(*links.gather([own, average_s], self._timeout_s), strict=True)
        self._schedule.restart(max(times))
        in_order = list(buffers.values())
        self._broadcast([in_order[index] for index in sorted(set().union(*indices))])

    def broadcast_buffers(self) -> None:
        """Collective. With exact sums, DDP's next forward pass would do it."""
        self._broadcast(list(self._buffers().values()))

    def _broadcast(self, buffers: list[torch.Tensor]) -> None:
        if buffers:
            parts = [links.bytes_of(each.contiguous()) for each in buffers]
            flat = torch.cat([each.to(self._parameters[0].device) for each in parts])
            self._link.broadcast(flat)
            for buffer, part in zip(buffers, flat.split(list(map(len, parts))), strict=True):
                buffer.copy_(part.clone().view(buffer.dtype).view(buffer.shape))
