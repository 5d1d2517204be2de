"""The ladder of GEMM kernels, its speed over the peers', and the roofline."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass
from pathlib import PurePath
from statistics import geometric_mean
from typing import Any

from gemmate.report import units
from gemmate.report.document import (
    Axis,
    Chart,
    Headline,
    Line,
    LineChart,
    Section,
    Skip,
    Speedup,
    SpeedupChart,
    Table,
    joined,
)
from gemmate.report.sources import Result
from gemmate.report.timing import SPREAD_CAPTION, Timing, over_first, speedup, timing
from gemmate.report.units import ERROR, FLOPS, RATIO, SECONDS, SPREAD, TEXT

_ELEMENT_BYTES = {"f64": 8, "f32": 4, "tf32": 4, "bf16": 2, "f16": 2}

_NUMPY = "NumPy (CPU)"
_GPU_PEERS = {"cuda vendor": "cuBLASLt", "cuda cublas": "cuBLAS", "hip vendor": "hipBLAS"}

Shape = tuple[int, int, int]


@dataclass
class _Timed:
    kernel: str
    peer: bool
    shape: Shape
    time: Timing
    entry: dict[str, Any]

    @property
    def work(self) -> int:
        return 2 * self.shape[0] * self.shape[1] * self.shape[2]

    @property
    def rate(self) -> float:
        return self.work / self.time.median

    @property
    def rate_with_transfers(self) -> float | None:
        seconds = self.entry.get("with_transfers_s")
        return self.work / seconds if seconds else None


def _shape_name(shape: Shape) -> str:
    return f"{shape[0]}³" if len(set(shape)) == 1 else units.TIMES.join(map(str, shape))


def _in_order(shapes: Iterable[Shape]) -> list[Shape]:
    """The cubes, which a line may join, then the rest."""
    return sorted(
        set(shapes), key=lambda shape: (len(set(shape)) > 1, shape[0] * shape[1] * shape[2])
    )


def _by_kernel(timed: list[_Timed]) -> dict[str, list[_Timed]]:
    found: dict[str, list[_Timed]] = {}
    for one in sorted(timed, key=lambda one: (one.peer, one.kernel != "auto")):
        found.setdefault(one.kernel, []).append(one)
    return found


def _rate_axis(rates: Iterable[float]) -> tuple[Axis, float]:
    unit, name = (1e12, "TFLOP/s") if max(rates) >= 5e12 else (1e9, "GFLOP/s")
    return Axis(f"speed ({name})", log=True), unit


def _ladder(
    heading: Chart, series: dict[str, list[_Timed]], styles: dict[str, int], transfers: bool = False
) -> LineChart:
    everything = [one for timed in series.values() for one in timed]
    shapes = _in_order(one.shape for one in everything)
    cubes = sum(len(set(shape)) == 1 for shape in shapes)
    y, unit = _rate_axis(one.rate for one in everything)
    lines: list[Line] = []
    for order, (name, timed) in enumerate(series.items()):
        aside = 0.5 * (order + 0.5) / len(series) - 0.25
        for joins in (True, False):
            at = {shapes.index(one.shape): one for one in timed}
            at = {x: at[x] for x in sorted(at) if (x < cubes) == joins}
            if not at:
                continue
            label = "" if any(line.label == name for line in lines) else name
            xs = [x + aside * (not joins or cubes == 1) for x in at]
            ys = [
                ((transfers and one.rate_with_transfers) or one.rate) / unit for one in at.values()
            ]
            line = Line(label, xs, ys, styles[name], "joined" if joins else "points", timed[0].peer)
            if not transfers:
                line.low = [one.work / one.time.high / unit for one in at.values()]
                line.high = [one.work / one.time.low / unit for one in at.values()]
            lines.append(line)
    ticks = {float(x): _shape_name(shape) for x, shape in enumerate(shapes)}
    x = Axis(
        f"shape (m{units.TIMES}n{units.TIMES}k)", ticks=ticks, limits=(-0.5, len(shapes) - 0.5)
    )
    return LineChart(heading.name, heading.title, heading.caption, x, y, lines)


@dataclass
class _Sweep:
    """One run's kernels at one precision and layout."""

    result: Result
    precision: str
    kind: str
    timed: list[_Timed]
    styles: dict[str, int]

    @property
    def name(self) -> str:
        return joined(self.kind, self.result.label)

    def best(self, shape: Shape, wanted: Callable[[_Timed], bool]) -> _Timed | None:
        found = [one for one in self.timed if one.shape == shape and wanted(one)]
        return max(found, key=lambda one: (one.kernel == "auto", one.rate), default=None)

    def duels(self) -> list[tuple[_Timed, _Timed | None, Speedup | None]]:
        """What a user gets by default, beside the fastest peer."""
        found: list[tuple[_Timed, _Timed | None, Speedup | None]] = []
        for shape in _in_order(one.shape for one in self.timed):
            ours = self.best(shape, lambda one: not one.peer)
            peer = self.best(shape, lambda one: one.peer)
            if ours and peer:
                bar = speedup(_shape_name(shape), peer.kernel, ours.time, peer.time)
                found.append((ours, peer, bar))
            elif ours:
                found.append((ours, None, None))
        return found

    def roofline(self) -> LineChart | None:
        metrics = self.result.part("metrics")
        measured = (metrics.get("peak_flops") or {}).get(self.precision)
        peak = measured or max(one.rate for one in self.timed)
        if not (memory := metrics.get("memory_bytes_per_s")):
            return None

        def intensity(one: _Timed) -> float:
            m, n, k = one.shape
            return one.work / (_ELEMENT_BYTES[self.precision] * (m * k + k * n + m * n))

        y, unit = _rate_axis([peak])
        ridge, each = peak / memory, [intensity(one) for one in self.timed]
        ends = [min(*each, ridge) / 2, ridge, max(*each, ridge) * 1.5]
        label = f"roof: {units.flops(peak)}, {units.number(memory / 1e9)} GB/s"
        lines = []
        for name, timed in _by_kernel([one for one in self.timed if one.kernel != _NUMPY]).items():
            xs, ys = [*map(intensity, timed)], [one.rate / unit for one in timed]
            lines.append(Line(name, xs, ys, self.styles[name], "points", timed[0].peer))
        roof = [min(peak, memory * x) / unit for x in ends]
        lines.append(Line(label, ends, roof, look="guide", peer=True))
        caption = (
            "A point for each kernel and shape, counting each matrix once. The flat roof is "
            f"{'the measured FMA peak' if measured else 'the best rate that any kernel reached'}. "
            "The slope is a copy's bandwidth, which operands in a cache can pass."
        )
        x = Axis("arithmetic intensity (FLOP/byte)", log=True)
        return LineChart(f"roofline-{self.kind}", f"Roofline, {self.name}", caption, x, y, lines)

    def charts(self) -> list[Chart]:
        kernels = _by_kernel(self.timed)
        caption = (
            "Operands lie on the device. Peers are black or grey, and auto covers the kernel that "
            f"it picks. {SPREAD_CAPTION}"
        )
        heading = Chart(f"ladder-{self.kind}", f"GEMM kernels, {self.name}", caption)
        charts: list[Chart | None] = [_ladder(heading, kernels, self.styles)]
        if copied := _by_kernel([one for one in self.timed if one.rate_with_transfers]):
            copied |= {name: timed for name, timed in kernels.items() if name == _NUMPY}
            caption = "A and B come from pinned host memory, and C goes back, in the time."
            title = f"GEMM kernels with transfers, {self.name}"
            heading = Chart(f"ladder-transfers-{self.kind}", title, caption)
            charts.append(_ladder(heading, copied, self.styles, transfers=True))
        if bars := [bar for _, _, bar in self.duels() if bar]:
            title = f"GEMM beside the fastest peer, {self.name}"
            charts.append(SpeedupChart(f"gemm-speedup-{self.kind}", title, SPREAD_CAPTION, bars))
        return [chart for chart in (*charts, self.roofline()) if chart]

    def headlines(self) -> list[Headline]:
        duels = self.duels()
        if not duels:
            return []
        top = max((ours for ours, _, _ in duels), key=lambda one: one.rate)
        topic, where = f"GEMM in {self.name}", f"at {_shape_name(top.shape)}, its best shape"
        found = [Headline(topic, units.flops(top.rate), where)]
        if bars := [bar for _, _, bar in duels if bar]:
            least, peers = min(bars, key=lambda bar: bar.ratio), {bar.peer for bar in bars}
            meaning = f"the speed of {least.peer if len(peers) == 1 else 'the fastest peer'}, "
            if len(bars) > 1:
                meaning += (
                    f"geometric mean of the shapes; the least is {units.ratio(least.ratio)}, "
                )
            mean = units.ratio(geometric_mean(bar.ratio for bar in bars))
            found.append(Headline(topic, mean, f"{meaning}at {least.case}", bars))
        return found


def _name(result: Result, entry: dict[str, Any]) -> str:
    """A peer's says which library it is: a CPU's "vendor" may be the slow reference BLAS."""
    name, plan = str(entry["name"]), str(entry.get("plan"))
    if plan.startswith("vendor: ") and ".so" in plan:
        return PurePath(plan.removeprefix("vendor: ")).name.partition(".so")[0]
    label = (result.part("environment").get("device") or {}).get("label", "")
    return _GPU_PEERS.get(f"{label.partition(':')[0]} {name}", name)


def _sweeps(result: Result, skipped: list[Skip]) -> list[_Sweep]:
    found: dict[str, _Sweep] = {}
    styles: dict[str, int] = {"auto": 0}
    counts = {False: 1, True: 0}
    for case in result.each("cases"):
        shape = (int(case["m"]), int(case["n"]), int(case["k"]))
        kind = joined(case["precision"], case["layout"] != "nn" and case["layout"])
        sweep = found.setdefault(kind, _Sweep(result, case["precision"], kind, [], styles))
        for entry in case["kernels"]:
            name, peer = _name(result, entry), bool(entry["peer"])
            if name not in styles:
                styles[name], counts[peer] = counts[peer], counts[peer] + 1
            if time := timing(entry):
                sweep.timed.append(_Timed(name, peer, shape, time, entry))
            else:
                what = joined(result.label, f"GEMM: {name}")
                skipped.append(Skip(what, entry["skipped"], f"{kind} {_shape_name(shape)}"))
    return [sweep for sweep in found.values() if sweep.timed]


def _tables(sweeps: list[_Sweep]) -> list[Table]:
    start = {"precision": TEXT, "shape": TEXT, "run": TEXT, "kernel": TEXT}
    duels: list[list[Any]] = [
        [
            *(sweep.kind, _shape_name(ours.shape), sweep.result.label, ours.kernel),
            *(ours.rate, ours.time.spread, ours.rate_with_transfers),
            *((peer.kernel, peer.rate, bar.ratio, bar.verdict) if peer and bar else [None] * 4),
        ]
        for sweep in sweeps
        for ours, peer, bar in sweep.duels()
    ]
    order = list(dict.fromkeys(tuple(row[:2]) for row in duels))
    duels.sort(key=lambda row: order.index(tuple(row[:2])))
    relatives = over_first([(tuple(row[:2]), row[4]) for row in duels])
    duels = [[*row[:7], relative, *row[7:]] for row, relative in zip(duels, relatives, strict=True)]
    speeds = {"speed": FLOPS, "spread": SPREAD, "with transfers": FLOPS}
    against = {"over the first run": RATIO}
    against |= {"fastest peer": TEXT, "its speed": FLOPS, "ratio": RATIO, "gemmate is": TEXT}
    kernels = [
        [
            *(sweep.kind, _shape_name(one.shape), sweep.result.label, one.kernel),
            *(one.rate, one.time.spread, one.rate_with_transfers, one.time.median),
            *(one.entry.get("ratio") or None, one.entry.get("rms_error"), one.entry.get("plan")),
        ]
        for sweep in sweeps
        for one in sweep.timed
    ]
    more = {"median": SECONDS, "ratio": RATIO, "RMS error": ERROR, "plan": TEXT}
    return [
        Table("gemm", "GEMM beside the fastest peer", start | speeds | against, duels),
        Table("gemm-kernels", "Every GEMM kernel", start | speeds | more, kernels, detail=True),
    ]


def section(results: list[Result]) -> Section:
    made = Section("Matrix products", "Each kernel is checked against float64 before it is timed.")
    sweeps = [sweep for result in results for sweep in _sweeps(result, made.skipped)]
    for kind in dict.fromkeys(sweep.kind for sweep in sweeps):
        runs = {
            sweep.result.label: [ours for ours, _, _ in sweep.duels()]
            for sweep in sweeps
            if sweep.kind == kind and sweep.duels()
        }
        if len(runs) > 1:
            heading = Chart(f"gemm-runs-{kind}", f"GEMM in each run, {kind}", SPREAD_CAPTION)
            made.charts.append(_ladder(heading, runs, {run: i for i, run in enumerate(runs)}))
    for sweep in sweeps:
        made.headlines += sweep.headlines()
        made.charts += sweep.charts()
    made.tables += _tables(sweeps)
    return made
