"""The process that runs a peer's side of a benchmark: one beside each rank. See gemmate.peers."""

import json
import os
import subprocess
import sys
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, suppress
from importlib.util import find_spec
from typing import Any

from gemmate import peers
from gemmate._core import RankReport
from gemmate.cli.failure import printable
from gemmate.cli.run import Run

PYTHON_VARIABLE = "GEMMATE_TORCH_PYTHON"

# Loads that folder alone. Its parent on the path would put gemmate.torch in PyTorch's place.
_PROGRAM = """
import importlib.util, sys
del sys.path[0]
spec = importlib.util.spec_from_file_location("gemmate_peers", sys.argv[1])
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
importlib.import_module("gemmate_peers.server").serve()
"""


class Skipped(Exception):
    """A peer or a part of a benchmark cannot run, for the reason in the message."""


class Peer:
    """Collective. Once anything but a plain call has failed, every call raises Skipped."""

    def __init__(self, run: Run, name: str) -> None:
        self._run = run
        self._log = run.folder / f"{name.lower()}-{run.job.rank}.log"
        self._name = name
        self._process: subprocess.Popen[str] | None = None
        self.obstacle = ""

    @property
    def pid(self) -> int:
        return self._process.pid if self._process else 0

    def start(self, python: str, environment: dict[str, str] | None = None) -> None:
        try:
            with open(self._log if self._log.parent.is_dir() else os.devnull, "a") as log:  # noqa: PTH123
                self._process = subprocess.Popen(
                    [python, "-c", _PROGRAM, peers.__file__],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=log,
                    text=True,
                    env={**os.environ, **(environment or {})},
                )
        except OSError as error:
            self.obstacle = f"cannot start {python}: {error.strerror}"

    def close(self) -> None:
        if self._process:
            self._process.communicate()  # it ends as soon as its input does

    def ask(self, method: str, **arguments: Any) -> Callable[[], Any]:
        """Returns at once, with a call that waits for the answer. Answers come in order."""
        if self._process and self._process.stdin and not self.obstacle:
            with suppress(BrokenPipeError):
                os.write(
                    self._process.stdin.fileno(), f"{json.dumps([method, arguments])}\n".encode()
                )
        return self._answer

    def __call__(self, method: str, **arguments: Any) -> Any:
        return self.ask(method, **arguments)()

    def _answer(self) -> Any:
        answer = {"error": self.obstacle}
        if self._process and self._process.stdout and not self.obstacle:
            try:
                answer = json.loads(self._process.stdout.readline())
            except ValueError:
                answer["error"] = self.obstacle = (
                    f"{self._name}'s process ended; see {self._log.name}"
                )
        job = self._run.job
        self.obstacle = next(filter(None, job.all_gather(printable(self.obstacle))), "")
        if error := next(filter(None, job.all_gather(printable(answer.get("error", "")))), ""):
            raise Skipped(self.obstacle or error)
        return answer["value"]

    @contextmanager
    def needed(self) -> Iterator[None]:
        """Around calls without which no later one can work."""
        try:
            yield
        except Skipped as skipped:
            self.obstacle = str(skipped)


def _backend(ranks: Sequence[RankReport]) -> str:
    """NCCL takes neither CPUs, nor two ranks on one GPU, nor two makers' GPUs."""
    makers = {rank.device.partition(":")[0] for rank in ranks}
    apart = len({(rank.host, rank.device) for rank in ranks}) == len(ranks)
    return "NCCL" if apart and makers in ({"cuda"}, {"hip"}) else "Gloo"


class PyTorch(Peer):
    """On each rank's device and threads. Several ranks form a process group."""

    def __init__(self, run: Run, ranks: Sequence[RankReport]) -> None:
        super().__init__(run, "PyTorch")
        self.backend = _backend(ranks) if len(ranks) > 1 else None
        python = os.environ.get(PYTHON_VARIABLE) or (find_spec("torch") and sys.executable)
        if python:
            self.start(python, {"THP_MEM_ALLOC_ENABLE": "1"})  # huge pages, as gemmate has
        else:
            self.obstacle = f"no PyTorch; install it, or set {PYTHON_VARIABLE} to a Python with it"
        mine = ranks[run.job.rank]
        with self.needed():
            self("open", subject="session.Session", device=mine.device, threads=mine.threads)
            run.result["environment"]["pytorch"] = self("version")
            if self.backend:
                self._form_group(ranks, self.backend)

    def _form_group(self, ranks: Sequence[RankReport], backend: str) -> None:
        run = self._run
        local = len({rank.host for rank in ranks}) == 1
        port = int(run.broadcast(str(self("listen", local=local, leads=run.leads))))
        self(
            "join",
            backend=backend.lower(),
            host=None if local else ranks[0].host,
            port=port,
            rank=run.job.rank,
            size=run.job.size,
            timeout_s=min(run.result["config"]["timeout"] / 2, 1e6),  # before our ranks give up
        )
