"""The names and the table of nccl-tests' all_reduce_perf."""

from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from gemmate import _core

Case = dict[str, Any]

# Its names, in its order, with ours; and an element's bytes.
TYPES = {
    "int8": ("i8", 1),
    "uint8": ("u8", 1),
    "int32": ("i32", 4),
    "uint32": ("u32", 4),
    "int64": ("i64", 8),
    "uint64": ("u64", 8),
    "half": ("f16", 2),
    "float": ("f32", 4),
    "double": ("f64", 8),
    "bfloat16": ("bf16", 2),
}
OPS = {"sum": "sum", "prod": "product", "max": "max", "min": "min", "avg": "average"}

_WIDTHS = (12, 12, 8, 6, 6, *(7, 6, 6, 6) * 2)


@dataclass(frozen=True)
class Settings:
    least: int
    most: int
    step: int
    factor: int
    types: list[str]
    ops: list[str]
    warm_ups: int
    iterations: int
    checks: int

    @property
    def sizes(self) -> Sequence[int]:
        if self.factor <= 1:
            return range(self.least, self.most + 1, self.step)
        powers = (self.least * self.factor**power for power in range(self.most.bit_length()))
        return [size for size in powers if size <= self.most]


def file_name(ranks: int, level: str) -> str:
    return f"results_{ranks}gpu_allreduce{'' if level == 'none' else f'_contended_{level}'}.txt"


def _line(cells: Sequence[object]) -> str:
    return "  ".join(f"{cell:>{width}}" for cell, width in zip(cells, _WIDTHS, strict=True))


def _fitted(value: float, width: int) -> str:
    """A long number loses decimals before it pushes the columns apart."""
    texts = (f"{value:.{decimals}f}" for decimals in (2, 1))
    return next((text for text in texts if len(text) <= width), f"{value:.0f}")


def head(
    settings: Settings, route: str, level: str, ranks: Sequence[_core.RankReport], pids: list[str]
) -> str:
    step = f"{settings.factor}(factor)" if settings.factor > 1 else f"{settings.step}(bytes)"
    devices = [
        f"#  Rank {rank.rank:2} Group  0 Pid {pid:>6} on {rank.host:>10} "
        f"device {rank.device.partition(':')[2] or 0:>2} [{rank.device}] {rank.device_name}"
        for rank, pid in zip(ranks, pids, strict=True)
    ]
    names = ["size", "count", "type", "redop", "root", *["time", "algbw", "busbw", "#wrong"] * 2]
    units = ["(B)", "(elements)", "", "", "", *["(us)", "(GB/s)", "(GB/s)", ""] * 2]
    lines = [
        f"# gemmate version {_core.version()} route={route} contention={level}",
        "# Collective test starting: all_reduce_perf",
        f"# nThread 1 nGpus {len(ranks)} minBytes {settings.least} maxBytes {settings.most} "
        f"step: {step} warmup iters: {settings.warm_ups} iters: {settings.iterations} "
        f"agg iters: 1 validation: {settings.checks} graph: 0",
        "#",
        "# Using devices",
        *devices,
        "#",
        f"#{'out-of-place':>74}{'in-place':>31}{'':10}",
        *(f"#{_line(words)[1:]} " for words in (names, units)),
    ]
    return "\n".join(lines) + "\n"


def row(out_of_place: Case, in_place: Case) -> str:
    cells = [*(out_of_place[key] for key in ("bytes", "count", "dtype", "op")), -1]
    for case in (out_of_place, in_place):
        cells += [
            _fitted(case["mean_s"] * 1e6, 7),
            *(_fitted(case[key], 6) for key in ("algbw", "busbw")),
            "N/A" if case["wrong"] is None else case["wrong"],
        ]
    return _line(cells) + "\n"


def foot(cases: list[Case]) -> str:
    failures = sum(bool(case["wrong"]) for case in cases)
    return (
        f"# Out of bounds values : {failures} {'FAILED' if failures else 'OK'}\n"
        f"# Avg bus bandwidth    : {fmean(case['busbw'] for case in cases):g} \n"
        "#\n# Collective test concluded: all_reduce_perf\n#\n\n"
    )
