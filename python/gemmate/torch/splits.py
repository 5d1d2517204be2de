"""Which split each batch gets, though every rank prefetches as far as it likes."""

import threading
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from gemmate import _core
from gemmate._core import InputError

Gather = Callable[[Sequence[float]], list[list[float]]]


@dataclass
class _Pass:
    """One walk through the data."""

    handed_out: int = 0
    changes: dict[int, list[int]] = field(default_factory=dict)  # by their first batch


class Splits:
    """A new split starts at the first batch that no rank has handed out yet."""

    def __init__(self, balancer: _core.BatchBalancer, fixed: bool) -> None:
        self.balancer = balancer
        self._fixed = fixed
        self._pass = _Pass()
        self._epoch = 0
        self._has_trained = False
        self._lock = threading.Lock()  # a thread may prefetch while the ranks meet

    def set_epoch(self, epoch: int) -> None:
        self._epoch, self._has_trained = epoch, False

    def start_pass(self) -> tuple[int, Iterator[list[int]]]:
        """The epoch, and each rank's rows for batch after batch."""
        with self._lock:
            self.set_epoch(self._epoch + self._has_trained)
            self._pass = _Pass()
            return self._epoch, self._follow(self._pass, self.balancer.rows)

    def _follow(self, walk: _Pass, rows: list[int]) -> Iterator[list[int]]:
        while True:
            with self._lock:
                rows = walk.changes.pop(walk.handed_out, rows)
                walk.handed_out += 1
            yield rows

    def meet(self, gather: Gather, work: float, seconds: float, note: float) -> Sequence[float]:
        """Collective: tells the balancer what a step took. Returns every rank's `note`."""
        with self._lock:
            reports = gather([work, seconds, note, self._epoch, self._pass.handed_out])
            works, times, notes, epochs, handed_out = zip(*reports, strict=True)
            if len(set(epochs)) > 1:
                raise InputError(
                    f"the ranks' samplers are in different epochs, {list(map(int, epochs))}; "
                    "call sampler.set_epoch(epoch) on every rank before each pass"
                )
            self._has_trained = True
            if not self._fixed and self.balancer.observe(works, times):
                self._pass.changes[int(max(handed_out))] = self.balancer.rows
        return notes
