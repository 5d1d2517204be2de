"""Starting PyTorch's process group under any launcher."""

import atexit
import os
import socket
import sys
from datetime import timedelta
from functools import cache
from typing import Any

import torch.distributed as dist

from gemmate import _core
from gemmate._core import InputError

# As long as PyTorch's own: one rank may validate or save while the others wait.
TIMEOUT_S = 1800.0


def _end_all_ranks_after_an_error(job: _core.Job) -> None:
    """Else a rank whose script has failed would wait in MPI_Finalize, and the others for it."""
    if hasattr(sys, "last_value"):
        sys.stdout.flush()
        job.abort(1)


@cache
def launcher_job() -> _core.Job:
    """The ranks of mpirun or srun. Under torchrun, which srun may have started, this rank alone."""
    if "TORCHELASTIC_RUN_ID" in os.environ:
        return _core.Job.alone()
    job = _core.Job.join(TIMEOUT_S)
    if job.size > 1:
        atexit.register(_end_all_ranks_after_an_error, job)
    return job


def _store(job: _core.Job) -> Any:
    hosts = job.all_gather(socket.gethostname())
    one_host = len(set(hosts)) == 1
    host = "127.0.0.1" if one_host else os.environ.get("MASTER_ADDR", hosts[0])
    if job.rank != 0:
        return dist.TCPStore(host, int(job.all_gather("")[0]), job.size)
    listener = socket.create_server((host if one_host else "", 0))
    port = listener.getsockname()[1]
    job.all_gather(str(port))
    return dist.TCPStore(host, port, job.size, is_master=True, master_listen_fd=listener.detach())


def init_process_group(backend: str = "gloo") -> None:
    """Starts PyTorch's process group under mpirun, srun or torchrun, or for a lone process.

    Only Gloo joins ranks on different builds of PyTorch, or with and without a GPU.
    """
    job = launcher_job()
    timeout = timedelta(seconds=TIMEOUT_S)
    if job.size == 1 and "WORLD_SIZE" in os.environ:
        dist.init_process_group(backend, timeout=timeout)
    else:
        store = _store(job) if job.size > 1 else dist.HashStore()
        dist.init_process_group(backend, None, timeout, job.size, job.rank, store)


def require_process_group() -> None:
    if not dist.is_initialized():
        raise InputError("there is no process group; call gemmate.torch.init_process_group() first")
