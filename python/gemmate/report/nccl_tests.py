"""Reads what nccl-tests and rccl-tests print, out of a job's log."""

import math
import re
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from statistics import median

from gemmate.report import units
from gemmate.report.document import joined
from gemmate.report.sweeps import IDLE, Point, Sweep

_COLOUR = re.compile(r"\x1b\[[\d;]*[A-Za-z]")
# Of srun --label, mpirun --tag-output (Open MPI 4 and 5, MPICH) and kubectl or CI logs.
_LABEL = re.compile(r"^(?: *\d+: |\[\S+\]<stdout>:|\[\d+\] |\d{4}-\d\d-\d\dT[\d:.]+Z )", re.M)
_RANK = re.compile(
    r"# +(?:Rank +\d+ .*?on +(?P<host>\S+) +device|Device +\d+ ->) +\S+ +\[.*?\] +(?P<name>.+)"
)
_HEADER = re.compile(r"#?\s*(size\s+count|bytes\s+N)\s+type\b")
_ROW = re.compile(r"\s*(\d+)\s+\d+\s+([a-z]\w*)(?:\s+([a-z]+)(?=\s|$))?(.*)")
_FIGURE = re.compile(r"-?(?:\d+\.?\d*(?:e[-+]?\d+)?|inf|nan)\*?|N/A")
_STARTS = re.compile(r"# +(?:Collective test starting: *(\S+)|nThreads?\b)")
_FOOTER = re.compile(r"Out of bounds values *: *(\d+)")
_LEVEL = re.compile(r"[_-](?:contended(?:[_-](\w+))?|(none|idle|low|medium|high))$")

_PREAMBLE = ("size", "bytes", "count", "N", "type", "redop", "op")
_USUAL_FIGURES = ["time", "algbw", "busbw", "#wrong"] * 2


@dataclass
class _Table:
    """One run of one test program."""

    program: str = ""
    devices: list[str] = field(default_factory=list)
    header: list[str] = field(default_factory=list)
    in_place_only: bool = False
    rows: list[tuple[int, str, list[str]]] = field(default_factory=list)  # size, kind, figures
    out_of_bounds: int | None = None
    jobs: int = 0  # several if mpirun started a program that was built without MPI

    def figure_names(self) -> list[str]:
        """The columns after the operation, up to the last that is used."""
        names = [name.replace("cputime", "time") for name in self.header if name not in _PREAMBLE]
        if "time" not in names:
            usual_count = Counter(len(row[2]) for row in self.rows).most_common(1)[0][0]
            return ["root"] * (usual_count % 2) + _USUAL_FIGURES
        return names[: len(names) - names[::-1].index("time") + 3]


@dataclass
class Log:
    sweeps: list[Sweep] = field(default_factory=list)
    problems: list[str] = field(default_factory=list)


def _without_library_messages(text: str) -> str:
    """Other threads print into the middle of a row, with no space before the host's name."""
    hosts = {re.escape(rank["host"]) for rank in _RANK.finditer(text) if rank["host"]}
    for host in filter(None, ("|".join(hosts), r"(?<![A-Za-z])[A-Za-z][\w.-]{0,255}")):
        text = re.sub(rf"(?:{host}):\d+:\d+ .*[NR]CCL [A-Z]+.*", "", text)
    return text


def _leading_figures(text: str) -> list[str]:
    words = text.split()
    return words[: next((i for i, w in enumerate(words) if not _FIGURE.fullmatch(w)), len(words))]


def _tables(text: str) -> list[_Table]:
    tables = [_Table()]
    for line in _without_library_messages(_LABEL.sub("", _COLOUR.sub("", text))).splitlines():
        starts, rank, header = _STARTS.search(line), _RANK.search(line), _HEADER.match(line.strip())
        if tables[-1].rows and tables[-1].jobs < 2 and (starts or rank or header):
            tables.append(_Table())
        table = tables[-1]
        if starts:
            table.program = starts[1] or table.program
        elif rank:
            table.devices.append(rank["name"].strip())
            table.jobs += rank[0].split()[1:3] == ["Rank", "0"]
        elif header:
            table.header = line.strip().removeprefix("#").split()
        elif line.split() == ["#", "in-place"]:
            table.in_place_only = True
        elif footer := _FOOTER.search(line):
            table.out_of_bounds = int(footer[1]) + (table.out_of_bounds or 0)
        elif (row := _ROW.match(line)) and (table.header or len(_leading_figures(row[4])) >= 8):
            operation = row[3] if row[3] != "none" else ""
            table.rows.append((int(row[1]), joined(row[2], operation), _leading_figures(row[4])))
        elif table.rows and line.startswith(" "):
            table.rows[-1][2].extend(_leading_figures(line))  # the rest of a row that was cut
    return [table for table in tables if table.rows]


def _points(table: _Table, names: list[str], size: int, figures: list[str]) -> list[Point]:
    """Out of place, then in place. None at all if a message took the place of a figure."""
    values = [math.nan if word == "N/A" else float(word.rstrip("*")) for word in figures]
    unit_s = 1e-3 if table.header[:1] == ["bytes"] else 1e-6
    points = []
    for column in (index for index, name in enumerate(names) if name == "time"):
        if len(values) < len(names) or not 0 < values[column] < math.inf:
            return []
        time, algbw, busbw, wrong = values[column : column + 4]
        counted = names[column + 3] == "#wrong" and bool(table.header) and not math.isnan(wrong)
        points.append(Point(size, time * unit_s, algbw, busbw, wrong if counted else None))
    return points


def _merged(repeats: list[Point]) -> Point:
    if len(repeats) == 1:
        return repeats[0]
    times = [point.seconds for point in repeats]
    wrong = [point.wrong for point in repeats if point.wrong is not None]
    algbw, busbw = median(p.algbw for p in repeats), median(p.busbw for p in repeats)
    most_wrong = max(wrong, default=None)
    return Point(repeats[0].bytes, median(times), algbw, busbw, most_wrong, min(times), max(times))


def _level(path: Path) -> tuple[str, str]:
    """The name that the files of one experiment share, and the level that this one's adds."""
    found = _LEVEL.search(path.stem)
    if not found:
        return path.stem, IDLE
    return path.stem[: found.start()], (found[1] or found[2] or "some").replace("idle", IDLE)


def read(path: Path, text: str) -> Log:
    """No sweeps if `text` holds no such table."""
    log, tables = Log(), _tables(text)
    stem, level = _level(path)
    for number, table in enumerate(tables, 1):
        part = f"table {number}" if len(tables) > 1 else ""
        names, cut = table.figure_names(), []
        found: dict[tuple[str, bool, int], list[Point]] = defaultdict(list)
        for size, kind, figures in table.rows:
            points = _points(table, names, size, figures)
            cut += [units.size(size)] if size and not points else []
            for second, point in enumerate(points if size else []):
                found[kind, bool(second) or table.in_place_only, size].append(point)
        hardware = " + ".join(f"{n} {units.TIMES} {d}" for d, n in Counter(table.devices).items())
        program = table.program.removesuffix("_perf").replace("all_reduce", "")
        sweeps: dict[str, Sweep] = {}
        for (kind, in_place, size), repeats in sorted(found.items()):
            new = Sweep(joined(stem, part), level, joined(program, kind), hardware, program)
            sweep = sweeps.setdefault(kind, new)
            (sweep.in_place if in_place else sweep.out_of_place)[size] = _merged(repeats)
        log.sweeps += sweeps.values()

        where = joined(path.name, part)
        if table.jobs > 1:
            log.problems.append(
                f"{where} mixes {table.jobs} separate jobs, each with its own rank 0, and the "
                "figures are medians over them; for one job, build the tests with MPI=1"
            )
        if cut:
            log.problems.append(f"{where}: incomplete rows were left out: {', '.join(cut)}")
        if table.out_of_bounds:
            log.problems.append(f"{where}: the test failed, with values out of bounds")
        elif table.out_of_bounds is None and table.header:
            log.problems.append(f"{where} has no footer, so the test may not have finished")
    return log
