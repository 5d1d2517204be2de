"""gemmate.matmul beside torch.mm on all cores: MKL in f32 and f64, and oneDNN in bf16."""

import argparse
import statistics
import time
from collections.abc import Callable

import torch

import gemmate


def seconds(product: Callable[[], object], settle_s: float) -> float:
    settled = time.perf_counter() + settle_s
    product()  # brings the operands into this side's caches
    while time.perf_counter() < settled:
        product()
    start = time.perf_counter()
    product()
    return time.perf_counter() - start


def compare(shape: str, dtype: torch.dtype, rounds: int, settle_s: float) -> str:
    m, n, k = map(int, (shape.split(",") * 3)[:3])
    a, b, c = (torch.randn(sides).to(dtype) for sides in ((m, k), (k, n), (m, n)))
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
    turns = [[seconds(product, settle_s) for product in sides.values()] for _ in range(rounds)]
    ours, theirs = (2e-9 * m * n * k / statistics.median(side) for side in zip(*turns, strict=True))
    ratio = statistics.median(theirs / ours for ours, theirs in turns)
    return f"{shape} {dtype}: gemmate {ours:,.0f}, PyTorch {theirs:,.0f} GFLOP/s, ratio {ratio:.2f}"


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--size", nargs="+", default=["4096"], help="each N or M,N,K")
    parser.add_argument("--types", nargs="+", default=["float32", "bfloat16"])
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument(
        "--settle", type=float, default=0, help="seconds to outlast the other side's idle threads"
    )
    flags = parser.parse_args()
    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads")
    for name in flags.types:
        for size in flags.size:
            print(compare(size, getattr(torch, name), flags.rounds, flags.settle))
