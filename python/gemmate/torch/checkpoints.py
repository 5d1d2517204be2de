"""Checkpoints for a training loop that may be stopped, or lose a host, at any time."""

import json
import math
import os
import random
import signal
import sys
import threading
import time
import warnings
import zlib
from contextlib import suppress
from itertools import count
from pathlib import Path
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.optim.lr_scheduler import LambdaLR

from gemmate import _core, attempt
from gemmate._core import InputError, TrainRequest
from gemmate.checkpoint_folder import CheckpointFolder, claim_for_copies, try_lock
from gemmate.folder_lock import FolderLock
from gemmate.torch import hooks, links
from gemmate.torch.checkpoint_file import FILE_NAME, Checkpoint, snapshot
from gemmate.torch.joining import launcher_job, require_process_group
from gemmate.torch.sampler import BalancedBatchSampler

Folder = str | os.PathLike[str] | None

_MEETING_S = 0.5  # between the ranks' agreements on whether to save
_MOST_GROWTH = 4  # of the steps between two meetings
_REQUESTS = {
    signal.SIGUSR1: TrainRequest.checkpoint,
    signal.SIGUSR2: TrainRequest.stop,
    signal.SIGTERM: TrainRequest.stop,
}
_numbers = count(1)  # a script may train several times


def _say(text: str) -> None:
    if dist.get_rank() == 0:
        print(f"gemmate: {text}", file=sys.stderr, flush=True)


def shapes_checksum(module: torch.nn.Module) -> int:
    return zlib.crc32(str([list(each.shape) for each in module.parameters()]).encode())


def _warn_of_another_schedule(scheduler: Any) -> None:
    """Its function is the script's, and may depend on the number of ranks."""
    scheduler = getattr(scheduler, "scheduler", scheduler)  # from Accelerate
    if isinstance(scheduler, LambdaLR):
        saved = float(scheduler.get_last_lr()[0])
        now = float(scheduler.base_lrs[0] * scheduler.lr_lambdas[0](scheduler.last_epoch))
        if not math.isclose(saved, now, rel_tol=1e-6):
            text = (
                f"the schedule now gives a rate of {now:.3g}, where the checkpoint has {saved:.3g}"
            )
            warnings.warn(f"gemmate: {text}", stacklevel=1)


class Checkpoints:
    """Entering it loads the job's newest checkpoint into the objects, if there is one. `step` then
    saves in the background, as often as 2% of the time allows. All ranks use it alike.

    folder: by default, that of `gemmate launch --restarts`. Without either, nothing is saved.
    objects: each has `state_dict` and `load_state_dict`, and the same state on all ranks.
    """

    steps = 0
    """The updates so far, in earlier starts of the script too."""

    _saves_at_the_end = True

    def __init__(self, folder: Folder = None, /, **objects: Any) -> None:
        require_process_group()
        for name, each in objects.items():
            if not (hasattr(each, "state_dict") and hasattr(each, "load_state_dict")):
                raise InputError(f"{name} needs the methods state_dict and load_state_dict")
        self._objects, self._number = objects, next(_numbers)
        if folder is None and (now := attempt.current()):
            folder = Path(now.folder, f"checkpoints-{self._number}")
        self._path = None if folder is None else Path(folder, FILE_NAME)
        self._settings: dict[str, Any] = {"set of objects": sorted(objects)}
        for name, each in objects.items():
            if isinstance(each, torch.nn.Module):
                self._settings[f"checksum of the shapes in {name}"] = shapes_checksum(each)
        self._folder: CheckpointFolder[Checkpoint] | None = None
        self._request = TrainRequest.none
        self._on_sigterm: Any = None
        self._had_sigterm = self._has_written = False

    @property
    def epoch(self) -> int:
        """In which the sampler among the objects goes on. It finds its batch by itself."""
        if not (places := self._places()):
            raise InputError("to know the epoch, give Checkpoints the BalancedBatchSampler")
        return max(int(place["epoch"]) for place in places)  # evaluation's stays at 0

    def _places(self) -> list[dict[str, Any]]:
        found = (getattr(each, "sampler", each) for each in self._objects.values())
        return [each.state_dict() for each in found if isinstance(each, BalancedBatchSampler)]

    def __enter__(self) -> "Checkpoints":
        self._begin(self._open())
        return self

    def __exit__(self, error: type[BaseException] | None, *_: Any) -> None:
        if not self._folder:
            return
        try:
            if error is None:
                if self.steps > self._met[0]:
                    self._note("step")
                if self._saves_at_the_end:
                    self._save()
                self._writer.wait()
                links.gather(None)  # until all have written, SIGTERM must end none
        finally:
            with suppress(Exception):  # the first error is the one to show
                self._writer.wait()
            self._release()
            # Lightning has put the script's handler back by now, and ours replaced Lightning's.
            if signal.getsignal(signal.SIGTERM) == self._on_signal:
                signal.signal(signal.SIGTERM, self._on_sigterm or signal.SIG_DFL)
        # One that came after the last meeting.
        if error is None and self._saves_at_the_end:
            if any(links.gather(self._request == TrainRequest.stop)):
                self._stop()
        elif error is None and self._had_sigterm:  # SIGUSR2 would only lose the finished work
            signal.raise_signal(signal.SIGTERM)

    def step(self) -> None:
        """Call it after each update. SIGUSR1 makes it save; SIGTERM and SIGUSR2, save and exit."""
        self.steps += 1
        if self._folder and self.steps >= self._next_meeting:
            self._meet()

    def _release(self) -> None:
        if self._folder and self._folder.lock:
            self._folder.lock.release()
        self._folder = None

    def _lock(self, folder: Path) -> FolderLock | None:
        lock, problem = try_lock(folder if dist.get_rank() == 0 else None, links.gather)
        if problem := links.gather(problem)[0]:
            raise InputError(f"cannot keep checkpoints in {folder}: {problem}")
        return claim_for_copies(folder, links.gather, _say) or lock

    def _open(self) -> Checkpoint | None:
        """Collective. Finds what to go on from, and sets `steps`."""
        if self._path is None:
            return None
        self._writer = _core.CheckpointWriter()
        self._settings = json.loads(json.dumps(self._settings))
        self._folder = CheckpointFolder(self._path, self._lock(self._path.parent), Checkpoint.read)
        try:
            saved = self._folder.newest(
                launcher_job(), links.gather, _say, reads=True, is_first=self._number == 1
            )
            for name, value in self._settings.items() if saved else ():
                if saved and saved.settings.get(name) != value:
                    raise InputError(
                        f"{self._path} is of another run: its {name} is "
                        f"{saved.settings.get(name)}, not {value}; use another folder"
                    )
        except InputError:
            self._release()
            raise
        self.steps = saved.step if saved else 0
        self._met = (self.steps, time.monotonic())
        return saved

    def _begin(self, saved: Checkpoint | None) -> None:
        if not self._folder:
            return
        if saved:
            for name, each in self._objects.items():
                each.load_state_dict(saved.states[name])
                _warn_of_another_schedule(each)
            # Or dropout would draw the masks of the first steps again.
            torch.manual_seed(random.Random(f"{torch.initial_seed()} {saved.step}").getrandbits(63))
            _say(f"resuming after step {saved.step:,}")
        self._on_sigterm = signal.getsignal(signal.SIGTERM)
        self._catch(*_REQUESTS)
        self._note("resumed")
        self._met, self._next_meeting = (self.steps, time.monotonic()), self.steps + 1

    def _catch(self, *numbers: signal.Signals) -> None:
        if self._folder and threading.current_thread() is threading.main_thread():
            for number in numbers:
                signal.signal(number, self._on_signal)

    def _on_signal(self, number: int, _: Any) -> None:
        self._had_sigterm |= number == signal.SIGTERM
        if self._request != TrainRequest.stop:
            self._request = _REQUESTS[signal.Signals(number)]

    def _note(self, event: attempt.Event, step: int | None = None) -> None:
        # The launcher's record is of one count of steps, the first.
        if dist.get_rank() == 0 and (self._number == 1 or event == "step"):
            attempt.note(event, self.steps if step is None else step)

    def _meet(self) -> None:
        steps, now_s = self.steps - self._met[0], time.monotonic()
        fitting = int(steps * min(_MOST_GROWTH, _MEETING_S / (now_s - self._met[1])))
        own = self._request
        ends_epoch = {place["samples"] for place in self._places()} == {0}
        ranks = links.gather([own.value, self._writer.due(), max(1, fitting), ends_epoch])
        _, is_due, steps, ends_epoch = ranks[0]
        # A run that went on from an epoch's last step would skip what the loop does after it, such
        # as a scheduler's step. If epochs have one step each, there is no other to wait for.
        if ends_epoch and self.steps == self._next_meeting:
            return
        if own == self._request == TrainRequest.checkpoint:
            self._request = TrainRequest.none
        request = TrainRequest(max(rank[0] for rank in ranks))
        self._note("step")
        if is_due or request != TrainRequest.none:
            self._save(may_skip=request != TrainRequest.stop)
        if request == TrainRequest.stop:
            self._stop()
        self._met, self._next_meeting = (self.steps, time.monotonic()), self.steps + steps

    def _stop(self) -> NoReturn:
        self._writer.wait()
        attempt.note("stopped", cause="a signal asked the script to stop")
        _say(f"stopped on request after step {self.steps:,}")
        links.gather(None)  # the first rank to exit ends the job
        sys.exit(1)

    def _save(self, may_skip: bool = False) -> None:
        assert self._folder
        folder, leads, start_s = self._folder, dist.get_rank() == 0, time.monotonic()
        for replica in hooks.replicas():
            replica.average()
        # On every rank, since an object may communicate for its state.
        states = {name: each.state_dict() for name, each in self._objects.items()}
        if not folder.lock or (may_skip and not leads and self._writer.busy()):
            return
        saved = Checkpoint(self.steps, self._settings, snapshot(states))

        def write() -> None:
            try:
                with folder.writing() as path:
                    saved.write(path, check=not self._has_written)
            except OSError as error:
                if leads:
                    raise
                warnings.warn(f"gemmate: no copy of the checkpoint: {error}", stacklevel=1)
            self._has_written = True
            self._note("checkpoint", saved.step)

        self._writer.start(write, time.monotonic() - start_s)
