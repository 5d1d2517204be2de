"""A collective's times over message sizes, whoever measured them."""

from dataclasses import dataclass, field

IDLE = "none"
LEVELS = (IDLE, "low", "medium", "high")


def load_name(level: str) -> str:
    return "idle" if level == IDLE else f"{level} load"


@dataclass
class Point:
    bytes: int
    seconds: float
    algbw: float  # GB/s
    busbw: float
    wrong: float | None  # elements; None if they were not counted
    low_s: float | None = None
    high_s: float | None = None
    p50_s: float | None = None
    p99_s: float | None = None


@dataclass
class Sweep:
    name: str  # a route or a file; the sweeps of one name differ in level
    level: str
    kind: str  # type and operation; only sweeps of one kind are compared
    hardware: str = ""
    collective: str = ""  # empty for an all-reduce
    peer: bool = False
    out_of_place: dict[int, Point] = field(default_factory=dict)
    in_place: dict[int, Point] = field(default_factory=dict)
