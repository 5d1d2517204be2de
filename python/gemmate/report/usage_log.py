"""Reads utilisation over time from CSV: nvidia-smi's, or a run's own."""

import csv
import math
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import datetime, timezone
from itertools import pairwise
from pathlib import Path
from typing import NoReturn

from gemmate._core import InputError
from gemmate.report.document import Period, joined

# A column's name, in letters alone: its quantity, and the factor to %, MiB, W or MHz.
_QUANTITIES = {
    "utilizationgpu": ("utilization", 1.0),
    "gpuutilization": ("utilization", 1.0),
    "gpuutil": ("utilization", 1.0),
    "memoryused": ("memory", 1.0),
    "powerdraw": ("power", 1.0),
    "powerdrawaverage": ("power", 1.0),
    "powerdrawinstant": ("power", 1.0),
    "clockssm": ("clock", 1.0),
    "clockscurrentsm": ("clock", 1.0),
    "clocksgr": ("clock", 1.0),
    "clockscurrentgraphics": ("clock", 1.0),
}
_OWN_QUANTITIES = {
    "utilization": ("utilization", 100.0),
    "memoryusedbytes": ("memory", 2.0**-20),
    "powerwatts": ("power", 1.0),
    "clockmhz": ("clock", 1.0),
}
_OWN_START = ["seconds", "host", "device"]
_IDENTITIES = ("index", "gpuindex", "gpu", "uuid", "gpuuuid", "pcibusid", "gpubusid", "serial")
_FIELD_OF_UNIT = {
    "%": "utilization.gpu",
    "MiB": "memory.used",
    "W": "power.draw",
    "MHz": "clocks.sm",
}

_VALUE = re.compile(r"(\d+(?:\.\d*)?(?:[eE][-+]?\d+)?)\s*(%|MiB|W|MHz)?")
_DATE = re.compile(r"\d{4}[/-]\d\d[/-]\d\d")
_UNKNOWN = re.compile(r"|N/A|\[.*\]")
_ONE_POLL_S = 0.1
_GIVE_COLUMNS = "give --columns the list that --query-gpu had, such as timestamp,utilization.gpu"

Row = tuple[int, list[str]]  # its line's number, and its cells


@dataclass
class Trace:
    """One device's samples. An unknown value is NaN."""

    times: list[float] = field(default_factory=list)
    values: dict[str, list[float]] = field(default_factory=dict)


@dataclass
class UsageLog:
    name: str
    timed: bool  # or else `times` count the samples
    devices: dict[str, Trace] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    stage: str = ""
    periods: list[Period] = field(default_factory=list)


def _key(name: str) -> str:
    return re.sub(r"\[.*\]|\(.*\)|[^a-z]", "", name.lower())


def _rows(lines: list[str], delimiter: str) -> list[Row]:
    cells = (next(csv.reader([line], delimiter=delimiter, skipinitialspace=True)) for line in lines)
    rows = ((number, [cell.strip() for cell in row]) for number, row in enumerate(cells, 1))
    return [(number, row) for number, row in rows if any(row) and not row[0].startswith("#")]


def _is_header(cells: list[str]) -> bool:
    keys = [_key(cell) for cell in cells]
    return keys[:3] == _OWN_START or (
        any(key in _QUANTITIES for key in keys) and not any(map(_VALUE.fullmatch, cells))
    )


def _columns_by_unit(path: Path, rows: list[Row], notes: list[str]) -> list[str]:
    """Without a header, a column is known only if no other has its unit."""
    width = len(rows[0][1])
    columns = list(zip(*(row for _, row in rows if len(row) == width), strict=True))
    found = [[_VALUE.fullmatch(cell) for cell in column] for column in columns]
    units = [next((match[2] for match in matches if match), None) for matches in found]
    if units.count("%") != 1:
        cause = "several columns in %" if "%" in units else "no column in %"
        raise InputError(f"{path} has no header, and {cause}; {_GIVE_COLUMNS}")
    names = [_FIELD_OF_UNIT[unit] if unit and units.count(unit) == 1 else "" for unit in units]
    for index, column in enumerate(columns):
        in_turn = [str(row % len(set(column))) for row in range(len(column))]
        if _DATE.match(column[0]):
            names[index] = "timestamp"
        elif list(column) == in_turn != ["0"] * len(column) or column[0].startswith("GPU-"):
            names[index] = "index"
    taken = ",".join(name or "?" for name in names)
    notes.append(f"{path.name} has no header, and was read as {taken}; --columns changes that.")
    return names


def _gpus_in_a_poll(times: list[float]) -> int:
    """A poll writes a row for each GPU at almost the same time."""
    gaps = [after - before for before, after in pairwise(times)]
    if not gaps:
        return 1
    close = min(_ONE_POLL_S, sorted(gaps)[int(0.97 * (len(gaps) - 1))] / 5)
    starts = [0, *(index + 1 for index, gap in enumerate(gaps) if gap > close), len(times)]
    size, count = Counter(b - a for a, b in pairwise(starts)).most_common(1)[0]
    return size if len(starts) > 2 and count >= 0.6 * (len(starts) - 1) else 1


def _own_devices(samples: list[dict[str, str]]) -> list[str]:
    """Each sample's series, named by as much as it takes to tell them apart."""
    each = [(sample["host"], sample["device"], sample.get("rank")) for sample in samples]
    samplers = Counter((host, device) for host, device, _ in set(each))
    hosts = len({host for host, _ in samplers})
    return [
        joined(hosts > 1 and host, device, samplers[host, device] > 1 and f"rank {rank}")
        for host, device, rank in each
    ]


@dataclass
class _Reader:
    path: Path
    decimal_comma: bool

    def reject(self, line: int, cause: str) -> NoReturn:
        raise InputError(f"{self.path}, line {line}: {cause}")

    def number(self, line: int, column: str, cell: str) -> float:
        if _UNKNOWN.fullmatch(cell):
            return math.nan
        found = _VALUE.fullmatch(cell.replace(",", ".") if self.decimal_comma else cell)
        if not found:
            self.reject(line, f"'{cell}' under {column} is not a number; mend or remove the line")
        return float(found[1])

    def time(self, line: int, cell: str) -> float:
        if _VALUE.fullmatch(cell):
            seconds = float(self.number(line, "the time", cell))
            return seconds / 1000 if seconds > 1e11 else seconds  # since 1970, in milliseconds
        try:
            moment = datetime.fromisoformat(cell.replace("/", "-").replace("Z", "+00:00"))
        except ValueError:
            self.reject(line, f"'{cell}' is not a time like 2026/01/31 23:59:59.000; use that form")
        return moment.replace(tzinfo=moment.tzinfo or timezone.utc).timestamp()

    def read(self, header: list[str], rows: list[Row], notes: list[str]) -> UsageLog:
        keys = [_key(name) for name in header]
        own = keys[:3] == _OWN_START
        if rows and len(rows[-1][1]) < len(keys):
            rows = rows[:-1]  # nvidia-smi is ended in the middle of a line
        for line, cells in rows:
            if len(cells) < len(keys) or any(cells[len(keys) :]):
                self.reject(line, f"{len(cells)} values for {len(keys)} columns; mend or remove it")
        clock = next(
            (keys.index(key) for key in ("seconds", "timestamp", "time") if key in keys), None
        )
        times = [] if clock is None else [self.time(line, cells[clock]) for line, cells in rows]
        start = 0 if own else min(times, default=0)

        identity = next((keys.index(key) for key in _IDENTITIES if key in keys), None)
        if own:
            devices = _own_devices([dict(zip(keys, cells, strict=False)) for _, cells in rows])
        elif identity is not None:
            devices = [f"GPU {cells[identity].removeprefix('GPU-')[:16]}" for _, cells in rows]
        else:
            gpus = _gpus_in_a_poll(times)
            devices = [f"GPU {row % gpus}" for row in range(len(rows))]
            taken = f"{gpus} GPUs in turn, since their times repeat" if gpus > 1 else "one GPU's"
            notes.append(f"{self.path.name} has no index column; its rows were read as {taken}.")

        known = _OWN_QUANTITIES if own else _QUANTITIES
        columns = {known[key][0]: (keys.index(key), known[key][1]) for key in keys if key in known}
        log = UsageLog(self.path.stem, clock is not None, notes=notes)
        for row, ((line, cells), device) in enumerate(zip(rows, devices, strict=True)):
            trace = log.devices.setdefault(device, Trace())
            trace.times.append(times[row] - start if log.timed else len(trace.times))
            for quantity, (column, factor) in columns.items():
                value = self.number(line, header[column], cells[column]) * factor
                if quantity == "utilization" and value > 100 and not own:
                    self.reject(line, f"a utilisation of {value:g}%; {_GIVE_COLUMNS}")
                trace.values.setdefault(quantity, []).append(value)
        return log


def read(path: Path, text: str, columns: list[str] | None = None) -> UsageLog | None:
    """None if `text` is no such log. `columns` names those of a file that has no header."""
    lines = text.splitlines()
    if "\0" in text or max(map(len, lines), default=0) > csv.field_size_limit():
        return None
    for delimiter in ",;\t":
        for number, header in _rows(lines[:50], delimiter):
            if _is_header(header):
                while not header[-1]:
                    header.pop()
                rows = _rows(lines, delimiter)
                body = [row for row in rows if row[0] > number and row[1][: len(header)] != header]
                return _Reader(path, delimiter != ",").read(header, body, [])
    rows, notes = _rows(lines, ","), list[str]()
    if not rows or not any(map(_VALUE.fullmatch, rows[0][1])):
        return None
    if columns and not any(_key(name) in _QUANTITIES for name in columns):
        raise InputError("--columns needs utilization.gpu, memory.used, power.draw or clocks.sm")
    return _Reader(path, False).read(columns or _columns_by_unit(path, rows, notes), rows, notes)
