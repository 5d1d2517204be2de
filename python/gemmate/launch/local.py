"""Commands that start their own ranks on this host."""

import os
import shlex
import sys
from typing import NoReturn

from gemmate._core import InputError
from gemmate.launch import mpi
from gemmate.launch.workload import THIS_PROGRAM


def under_launcher() -> bool:
    names = ("OMPI_COMM_WORLD_SIZE", "PMI_SIZE", "PMIX_RANK", "SLURM_STEP_NUM_TASKS")
    return any(name in os.environ for name in names)


def command_on_ranks(ranks: int, words: list[str]) -> list[str]:
    """An mpirun of gemmate with these arguments. Raises InputError if there can be none."""
    if not mpi.linked():
        raise InputError("this gemmate has no MPI; 'gemmate doctor' says why")
    mpirun, found = mpi.find_mpirun()
    flags = mpi.common_flags(found.family)
    if found.family == mpi.OPEN_MPI:
        flags.append("--oversubscribe")
    # mpirun would read some words as its own, so the command travels as one.
    command = ["/bin/sh", "-c", f"exec {shlex.join([*THIS_PROGRAM, *words])}"]
    return [mpirun, *flags, "-n", str(ranks), *command]


def rerun_on_ranks(ranks: int) -> NoReturn:
    """Replaces this process with an mpirun of its own command line."""
    command = command_on_ranks(ranks, sys.argv[1:])
    os.execv(command[0], command)
