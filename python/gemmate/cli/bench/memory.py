"""A process's peak memory, measured in one way for gemmate and for its peers."""

import os
import threading
from contextlib import suppress
from pathlib import Path

_INTERVAL_S = 0.02


class PeakMemory:
    """Samples the resident size within a `with` block. The kernel's own peak cannot be reset."""

    def __init__(self, pid: int) -> None:
        self.bytes = 0
        self._sizes = Path(f"/proc/{pid}/statm")
        self._over = threading.Event()
        self._watcher = threading.Thread(target=self._watch)

    def _watch(self) -> None:
        with suppress(OSError):  # the process has ended
            while True:
                pages = int(self._sizes.read_text().split()[1])
                self.bytes = max(self.bytes, pages * os.sysconf("SC_PAGE_SIZE"))
                if self._over.wait(_INTERVAL_S):
                    return

    def __enter__(self) -> "PeakMemory":
        self._watcher.start()
        return self

    def __exit__(self, *_: object) -> None:
        self._over.set()
        self._watcher.join()
