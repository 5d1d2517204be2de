"""What the back end's calls return."""

import os
import sys
import threading
from collections.abc import Callable
from contextlib import suppress
from datetime import timedelta
from functools import cache
from queue import SimpleQueue

import torch
import torch.distributed as dist

from gemmate._core import CommError, Request
from gemmate.torch import versions


class _Waiter(threading.Thread):
    """Completes futures. It is a daemon, since an executor's thread would hold up a failed rank."""

    def __init__(self) -> None:
        super().__init__(name="gemmate-futures", daemon=True)
        self.tasks: SimpleQueue[Callable[[], None]] = SimpleQueue()
        self.callbacks_done: threading.Event | None = None
        self.start()

    def run(self) -> None:
        while True:
            self.tasks.get()()


@cache
def _waiter(_process: int) -> _Waiter:
    return _Waiter()


def wait_for_callbacks() -> None:
    """Those of earlier collectives may start collectives, which all ranks must order alike."""
    waiter = _waiter(os.getpid())
    if waiter.callbacks_done and threading.current_thread() is not waiter:
        waiter.callbacks_done.wait()


def _memory_of(tensor: torch.Tensor) -> range:
    last = sum(
        (size - 1) * stride for size, stride in zip(tensor.shape, tensor.stride(), strict=True)
    )
    return range(tensor.data_ptr(), tensor.data_ptr() + (last + 1) * tensor.element_size())


class _Unfinished(threading.local):
    """Each thread has its own, since another might finish a call that is still being started."""

    def __init__(self) -> None:
        self.collectives: set[Work] = set()


_unfinished = _Unfinished()


class Work(dist.Work):
    """The requests of one call. After `wait`, its results may be used on any stream."""

    def __init__(self, results: list[torch.Tensor], is_collective: bool = True) -> None:
        super().__init__()
        self.requests: list[Request] = []
        self.is_collective = is_collective
        self._uses: list[tuple[range, bool]] = []
        self._unfinished = _unfinished.collectives
        self._results = results
        self._copies: list[tuple[torch.Tensor, torch.Tensor, torch.Stream | None]] = []
        self._lock = threading.Lock()

    def use(self, tensor: torch.Tensor, writes: bool) -> None:
        """Waits for earlier collectives on this memory, lest a copy or a message overtake them."""
        ours = _memory_of(tensor)
        for work in self._unfinished - {self}:
            if any(
                (writes or wrote) and ours.start < theirs.stop and theirs.start < ours.stop
                for theirs, wrote in work._uses
            ):
                work.wait()
            elif all(request.done() for request in work.requests):
                with suppress(Exception):  # its own `wait` raises it again
                    work.wait()
        self._uses.append((ours, writes))

    def add(self, request: Request) -> None:
        self.requests.append(request)
        if self.is_collective:
            self._unfinished.add(self)

    def copy_afterwards(self, target: torch.Tensor, source: torch.Tensor) -> None:
        stream = torch.cuda.current_stream(target.device) if target.is_cuda else None
        self._copies.append((target.detach(), source, stream))

    def wait(self, timeout: timedelta | None = None) -> bool:
        try:
            return self._finish(timeout)
        finally:
            if all(request.done() for request in self.requests):
                self._unfinished.discard(self)

    def _finish(self, timeout: timedelta | None) -> bool:
        for request in self.requests:
            if request.wait(timeout.total_seconds() if timeout else None) is None:
                raise CommError(f"a call of the gemmate back end did not finish within {timeout}")
        with self._lock:
            for target, source, stream in self._copies:
                if stream is None:
                    target.copy_(source.view(target.shape))
                    continue
                with torch.cuda.stream(stream):
                    target.copy_(source.view(target.shape))
                stream.synchronize()
            self._copies.clear()
        return True

    def is_completed(self) -> bool:
        return all(request.done() for request in self.requests) and self.wait()

    def result(self) -> list[torch.Tensor]:
        self.wait()
        return self._results

    def get_future(self) -> torch.futures.Future:
        # Only an error that a callback raises reaches C++ callers, such as DDP's reducer.
        finished = torch.futures.Future(
            devices=list({t.device for t in self._results if t.is_cuda})
        )
        future = finished.then(lambda _: self.result())

        def finish() -> None:
            with suppress(Exception):  # the callback raises it again
                self.wait()
            finished.set_result(None)

        if not self.is_collective:  # a message may come much later, and must hold up no others
            threading.Thread(target=finish, daemon=True).start()
            return future
        waiter = _waiter(os.getpid())
        if threading.current_thread() is waiter:
            finish()  # a callback, such as PowerSGD's, may wait for this future
            return future
        waiter.tasks.put(finish)
        if not versions.is_autograd(sys._getframe().f_back):
            waiter.callbacks_done = threading.Event()
            waiter.tasks.put(waiter.callbacks_done.set)
        return future
