"""What a rank really did in a step: its rows, and its time."""

import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch

from gemmate._core import InputError

RowCounter = Callable[..., float]


def _tensors(value: Any) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif isinstance(value, Mapping | list | tuple):
        for item in value.values() if isinstance(value, Mapping) else value:
            yield from _tensors(item)


def leading_size(*args: Any, **kwargs: Any) -> float:
    """The length of the first tensor among a model's arguments."""
    for tensor in _tensors((args, kwargs)):
        if tensor.ndim > 0:
            return len(tensor)
    raise InputError("the model's arguments hold no tensor; give the Balancer `count_rows`")


class Window:
    """The forward passes whose gradients the next reduction covers.

    Each pass's loss is a mean over its own rows, and their number may change between passes. So the
    accumulated gradient is kept in units of the latest pass, and rescaled when that changes.
    """

    def __init__(self, parameters: list[torch.Tensor]) -> None:
        self._parameters = parameters
        self._accumulated: list[float] = []  # the rows of each pass under no_sync
        self._last = 0.0
        self._unit = 0.0

    def add(self, rows: float, synchronizes: bool) -> None:
        if self._accumulated:
            gradients = [each.grad for each in self._parameters if each.grad is not None]
            if not gradients:  # zero_grad has thrown them away
                self._accumulated = []
            elif rows not in (0, self._unit):
                torch._foreach_mul_(gradients, self._unit / rows)
        self._unit = rows or self._unit
        if synchronizes:
            self._last = rows  # replaces a pass that had no backward pass
        else:
            self._accumulated.append(rows)

    def close(self) -> tuple[list[float], float]:
        """The rows of each pass, and the gradient's weight times the rows of all ranks."""
        passes = [*self._accumulated, self._last]
        self._accumulated = []
        return passes, self._unit * len(passes)


class Moment:
    """Now, on the host's clock; or on a GPU's, when its present stream gets here."""

    def __init__(self, device: torch.device) -> None:
        self._seconds = time.perf_counter()
        self._event = torch.cuda.Event(enable_timing=True) if device.type == "cuda" else None
        if self._event is not None:
            self._event.record(torch.cuda.current_stream(device))

    def seconds_since(self, earlier: "Moment") -> float:
        if self._event is None or earlier._event is None:
            return self._seconds - earlier._seconds
        self._event.synchronize()
        return float(earlier._event.elapsed_time(self._event)) * 1e-3

    def hold_back(self, stream: Any) -> None:
        stream.wait_event(self._event)


@dataclass
class Step:
    """A rank's own work lasts from the end of one reduction to the last gradient of the next."""

    rows: float
    unscaled_weight: float  # of this rank's gradient, times the rows of all ranks
    start: Moment | None
    end: Moment | None = None

    def seconds(self) -> float:
        return self.end.seconds_since(self.start) if self.start and self.end else 0
