"""Answers requests, a line of JSON each, from gemmate.cli.bench.peer.

["open", {"subject": "training.Training", ...}] makes an object, and [method, arguments] calls it.
The answer is {"value": ...} or {"error": ...}.
"""

import importlib
import json
import os
import queue
import signal
import threading
import traceback
from typing import Any


def _open(subject: str, **arguments: Any) -> Any:
    module, name = subject.split(".")
    return getattr(importlib.import_module(f".{module}", __package__), name)(**arguments)


def serve() -> None:
    os.setpgid(0, 0)  # not a session, which Linux may schedule apart from gemmate's
    # What libraries print must not pass for an answer.
    requests, answers = os.fdopen(os.dup(0)), os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    waiting: queue.SimpleQueue[str] = queue.SimpleQueue()

    def listen() -> None:
        for line in requests:
            waiting.put(line)
        os.killpg(
            0, signal.SIGKILL
        )  # gemmate has ended; so do this process and its workers, even if busy

    threading.Thread(target=listen, daemon=True).start()
    subject = None
    while True:
        method, arguments = json.loads(waiting.get())
        answer: dict[str, Any] = {"value": None}
        try:
            if method == "open":
                subject = None  # its memory goes first
                subject = _open(**arguments)
            else:
                answer["value"] = getattr(subject, method)(**arguments)
        except Exception as error:
            traceback.print_exc()
            answer = {"error": f"{type(error).__name__}: {error}".splitlines()[0]}
        print(json.dumps(answer), file=answers, flush=True)
