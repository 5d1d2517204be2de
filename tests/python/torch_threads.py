"""torch_threads.py FIRST: gemmate.matmul on PyTorch's OpenMP threads, and beside forks.

FIRST is the library that starts those threads.
"""

import os
import signal
import sys
import traceback
from pathlib import Path

os.environ["OMP_NUM_THREADS"] = "2"

import torch

torch.set_num_threads(2)
A = torch.randn(300, 300)


def in_a_child(work):
    if (child := os.fork()) == 0:
        signal.alarm(60)
        try:
            work()
        except BaseException:
            traceback.print_exc()
            os._exit(1)
        os._exit(0)
    assert os.waitpid(child, 0)[1] == 0


def multiply():
    import gemmate

    on_own_threads = gemmate.matmul(A.numpy(), A.numpy())
    assert (gemmate.matmul(A, A).numpy() == on_own_threads).all()


def parallel_op():
    assert torch.ones(1 << 20).sum() == 1 << 20


def threads():
    return set(Path("/proc/self/task").iterdir())


if sys.argv[1] == "torch":
    parallel_op()
    in_a_child(multiply)  # which is the first to import gemmate
    import gemmate

    before = threads()
    gemmate.matmul(A, A)
    kernel_tells_of_forks = Path("/proc/self/stat").read_text().split(")")[-1].split()[6] != "0"
    assert threads() == before or not kernel_tells_of_forks
    multiply()
    in_a_child(multiply)
else:
    multiply()
    in_a_child(parallel_op)
    parallel_op()
print("all checks passed")
