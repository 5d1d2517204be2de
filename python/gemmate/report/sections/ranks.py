"""Where each rank's time went, and how the work was shared."""

from collections import Counter

from gemmate.report import units
from gemmate.report.document import Axis, Line, LineChart, Section, StackChart, Table, joined
from gemmate.report.sources import Result
from gemmate.report.units import COUNT, FRACTION, SECONDS, TEXT

_PARTS = {"compute": "compute_s", "communication": "comm_s", "wait": "wait_s"}
_OTHER = "other"  # the profile's name for time outside every span; small phases join it
_MOST_PHASES = 7
_MOST_BARS = 64
_MOST_NAMED = 16


def _time_axis() -> Axis:
    return Axis("time", show=units.duration_tick)


def _shares(result: Result) -> LineChart:
    changes, metrics = result.each("shares"), result.part("metrics")
    times = [change["seconds"] for change in changes]
    end = sum(metrics.get("repeat_seconds") or [metrics["seconds"]])
    times.append(max(end, *times))
    lines, below = [], [0.0] * len(times)
    for index, rank in enumerate(result.each("ranks")):
        shares = [100 * change["shares"][index] for change in (*changes, changes[-1])]
        tops = [start + share for start, share in zip(below, shares, strict=True)]
        label = f"rank {rank['rank']}, {rank['device']}" * (index < _MOST_NAMED)
        lines.append(Line(label, times, tops, index, "area", low=below))
        below = tops
    x = Axis("time", show=units.duration_tick, limits=(0, times[-1]))
    y = Axis("share of the work (%)", limits=(0, 100))
    caption = "Stacked, with rank 0 at the bottom."
    return LineChart("shares", joined("Shares over time", result.label), caption, x, y, lines)


def _phases(result: Result) -> StackChart:
    seconds: dict[tuple[str, str], float] = {}
    totals: Counter[str] = Counter()
    for phase in result.each("phases"):
        totals[phase["name"]] += phase["seconds"]
    totals.pop(_OTHER, None)
    largest = [name for name, _ in totals.most_common(_MOST_PHASES)]
    for phase in result.each("phases"):
        name = phase["name"] if phase["name"] in largest else _OTHER
        key = (f"rank {phase['rank']}, {phase['track']}", name)
        seconds[key] = seconds.get(key, 0) + phase["seconds"]
    tracks = list(dict.fromkeys(track for track, _ in seconds))[:_MOST_BARS]
    names = [*largest, _OTHER]
    parts = {name: [seconds.get((track, name), 0) for track in tracks] for name in names}
    title = joined("Time by phase", result.label, result.stage)
    caption = "A phase's time leaves out the phases inside it."
    return StackChart("phases", title, caption, _time_axis(), tracks, parts)


def section(results: list[Result]) -> Section:
    made = Section("Where the time goes")
    ranks = [
        (joined(result.label, result.stage), rank)
        for result in results
        for rank in result.each("ranks")
        if any(rank.get(key) for key in _PARTS.values()) or rank.get("idle_reason")
    ]
    columns = {"run": TEXT, "rank": COUNT, "host": TEXT, "device": TEXT, "threads": COUNT}
    columns |= {"kernel": TEXT, "route": TEXT, "share": FRACTION}
    keys = [*list(columns)[1:], *_PARTS.values(), "idle_reason"]
    columns |= dict.fromkeys(_PARTS, SECONDS) | {"why idle": TEXT}
    rows = [[run, *map(rank.get, keys)] for run, rank in ranks]
    made.tables.append(Table("ranks", "Ranks", columns, rows))
    for first in range(0, len(ranks), _MOST_BARS):
        some = ranks[first : first + _MOST_BARS]
        labels = [joined(f"rank {rank['rank']}", rank["device"], run) for run, rank in some]
        parts = {name: [rank[key] for _, rank in some] for name, key in _PARTS.items()}
        title = "Each rank's compute, communication and wait"
        made.charts.append(StackChart("rank-times", title, "", _time_axis(), labels, parts))
    made.charts += [
        _shares(result)
        for result in results
        if result.each("shares")
        and result.part("metrics").get("seconds")
        and len(result.each("ranks")) > 1
    ]
    made.charts += [_phases(result) for result in results if result.each("phases")]
    columns = {"run": TEXT, "rank": COUNT, "track": TEXT, "phase": TEXT}
    columns |= {"time": SECONDS, "count": COUNT}
    rows = [
        [
            joined(result.label, result.stage),
            *map(phase.get, ("rank", "track", "name", "seconds", "count")),
        ]
        for result in results
        for phase in result.each("phases")
    ]
    made.tables.append(Table("phases", "Time by phase", columns, rows, detail=len(rows) > 20))
    return made
