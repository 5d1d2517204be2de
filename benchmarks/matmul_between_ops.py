"""A transformer's MLP with PyTorch's GELU between its products, on an idle and a busy CPU.

gemmate multiplies tensors on PyTorch's threads, and NumPy's views of them on its own.
"""

import argparse
import statistics
import time
from collections.abc import Callable
from contextlib import nullcontext

import torch
from busy_host import busy_cores

import gemmate

Product = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

SIDES: dict[str, Product] = {
    "tensors": gemmate.matmul,
    "NumPy's views": lambda a, b: torch.from_numpy(gemmate.matmul(a.numpy(), b.numpy())),
    "torch.mm": torch.mm,
}


def measure(host: str, tokens: int, width: int) -> None:
    x, up, down = (
        torch.randn(sides) for sides in ((tokens, width), (width, 4 * width), (4 * width, width))
    )

    def seconds(product: Product) -> float:
        """A mean, since a few calls take nearly all of a busy host's delay."""
        start, calls = time.perf_counter(), 0
        while (spent := time.perf_counter() - start) < 0.5:
            product(torch.nn.functional.gelu(product(x, up)), down)
            calls += 1
        return spent / calls

    turns = [[seconds(product) for product in SIDES.values()] for _ in range(7)]
    medians = map(statistics.median, zip(*turns, strict=True))
    cells = (f"{name} {1e3 * each:.2f}" for name, each in zip(SIDES, medians, strict=True))
    print(f"{host}, {tokens} tokens, in ms: {', '.join(cells)}", flush=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[128, 1024])
    parser.add_argument("--width", type=int, default=768)
    flags = parser.parse_args()
    print(f"PyTorch {torch.__version__} on {torch.get_num_threads()} threads")
    for host, load in (("idle", nullcontext), ("busy", busy_cores)):
        with load():
            for tokens in flags.tokens:
                measure(host, tokens, flags.width)
