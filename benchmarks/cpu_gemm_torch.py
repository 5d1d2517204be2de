"""gemmate.matmul beside torch.mm on all cores: MKL in f32, and oneDNN in bf16."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import gemmate


def seconds(product: Callable[[], object]) -> float:
    product()  # outlasts the other side's spinning threads
    start = time.perf_counter()
    product()
    return time.perf_counter() - start


def compare(size: int, dtype: torch.dtype, rounds: int) -> str:
    a, b, c = (torch.randn(size, size).to(dtype) for _ in range(3))
    sides: dict[str, Callable[[], object]] = {
        "gemmate": lambda: gemmate.matmul(a, b, out=c),
        "torch": lambda: torch.mm(a, b, out=c),
    }
    exact = a[:16].double() @ b.double()
    for name, product in sides.items():
        c.fill_(float("nan"))
        product()
        error = (c[:16].double() - exact).norm() / exact.norm()
        if not error < 30 * torch.finfo(torch.float32).eps + torch.finfo(dtype).eps:
            raise SystemExit(f"{name} is wrong: its relative error is {error}")
    turns = [[seconds(product) for product in sides.values()] for _ in range(rounds)]
    ours, theirs = (2e-9 * size**3 / statistics.median(side) for side in zip(*turns, strict=True))
    return f"{dtype}: gemmate {ours:,.0f}, PyTorch {theirs:,.0f} GFLOP/s, ratio {ours / theirs:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=9)
    flags = parser.parse_args()
    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads")
    for dtype in (torch.float32, torch.bfloat16):
        print(compare(flags.size, dtype, flags.rounds))
