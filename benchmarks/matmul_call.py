"""What a call of gemmate.matmul on 64 x 64 NumPy arrays costs beyond its kernel.

    python benchmarks/matmul_call.py

The kernel's time is that of `gemmate bench gemm`, whose loop is in C++ and plans once. A call this
small runs on one thread; the kernel on all is shown too. They take turns, and figures are medians.
"""

import statistics
import timeit

import numpy as np

import gemmate
from gemmate import _core

ROUNDS, CALLS = 15, 1000


def kernel_us(threads: int) -> float:
    options = _core.GemmBenchOptions()
    options.device, options.shapes, options.kernels = "cpu", [(64, 64, 64)], ["auto"]
    options.samples, options.threads = 3, threads
    cases: list[_core.GemmBenchCase] = []
    _core.bench_gemm(options, cases.append)
    return 1e6 * next(kernel.median_s for kernel in cases[0].kernels if kernel.name == "auto")


def main() -> None:
    # The time depends on where in a cache line NumPy starts an array, so each round has its own.
    random = np.random.default_rng(0)
    operands = [random.standard_normal((64, 64), dtype=np.float32) for _ in range(3 * ROUNDS)]
    calls = ("gemmate.matmul(a, b)", "gemmate.matmul(a, b, out=c)", "a @ b")
    kernel: list[float] = []
    on_all_threads: list[float] = []
    times: dict[str, list[float]] = {call: [] for call in calls}
    for turn in range(ROUNDS):
        names = {"gemmate": gemmate, **dict(zip("abc", operands[3 * turn :], strict=False))}
        on_all_threads.append(kernel_us(0))
        kernel.append(kernel_us(1))
        for call in calls:
            seconds = timeit.repeat(call, globals=names, number=CALLS, repeat=3)
            times[call].append(1e6 * statistics.median(seconds) / CALLS)
    print(f"{'the kernel on all threads':30}{statistics.median(on_all_threads):6.2f} us")
    print(f"{'the kernel':30}{statistics.median(kernel):6.2f} us")
    for call, samples in times.items():
        beyond = statistics.median(np.subtract(samples, kernel))
        print(f"{call:30}{statistics.median(samples):6.2f} us, {beyond:+.2f} beyond it")


if __name__ == "__main__":
    main()
