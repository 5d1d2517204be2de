"""What goes on beside a run's work: stressors, the sampling of devices, and the profile."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

from gemmate import _core
from gemmate.cli.summary import table
from gemmate.files import replacing

UTILIZATION_FILE = "utilization.csv"
TRACE_FILE = "trace.json"


def stressor_line(report: _core.StressorReport) -> str:
    state = f"{report.gflops:,.1f} GFLOP/s for {report.seconds:.1f} s"
    return (
        f"Stressor on {report.device} of {report.host} ({report.level.name}, kernel "
        f"{report.kernel}, pid {report.pid}): {state if report.seconds else 'ready'}"
    )


def phase_table(profile: _core.ProfileResult) -> str:
    """With several ranks, the mean over those that had the phase, and the one that took longest."""
    by_name = defaultdict(list)
    for phase in profile.phases:
        by_name[phase.track, phase.name].append(phase)
    tracks = list(dict.fromkeys(track for track, _ in by_name))
    means = {key: sum(one.seconds for one in same) / len(same) for key, same in by_name.items()}
    rows = []
    for key in sorted(means, key=lambda key: (tracks.index(key[0]), -means[key])):
        longest = max(by_name[key], key=lambda phase: phase.seconds)
        rows.append(
            [
                *key,
                f"{means[key]:.4f} s",
                f"{means[key] / profile.seconds:.1%}",
                f"{longest.count:,}",
                f"{longest.seconds:.4f} s on rank {longest.rank}",
            ]
        )
    header = ("track", "phase", "time", "of the run", "count", "longest")
    columns = len(header) - (profile.phases[-1].rank == 0)
    return table(header[:columns], [row[:columns] for row in rows])


class Measuring:
    """Collective. Adds what it finds to `result`, and to rank 0's `folder`."""

    def __init__(
        self, job: _core.Job, folder: Path, result: dict[str, Any], say: Callable[[str], None]
    ) -> None:
        self._job, self._folder, self._result, self._say = job, folder, result, say
        self._utilization: _core.UtilizationLog | None = None
        self._stressors: _core.Stressors | None = None
        self._profiler: _core.Profiler | None = None

    def start(
        self, placement: _core.Placement, levels: Sequence[_core.Contention], profile: bool
    ) -> None:
        self._utilization = _core.UtilizationLog(self._job, placement)
        self._stressors = _core.Stressors(self._job, placement, levels)
        for report in self._stressors.reports():
            self._say(stressor_line(report))
        # Each rank may have been given its own flags.
        if any(self._job.all_gather("yes" if profile else "")):
            self._profiler = _core.Profiler(self._job, placement)

    def seconds(self) -> float:
        """Now, on the clock of the CSV."""
        assert self._utilization
        return self._utilization.seconds()

    def heaviest_load(self) -> _core.Contention:
        assert self._stressors
        levels = (report.level for report in self._stressors.reports())
        return max(levels, key=lambda level: level.value, default=_core.Contention.none)

    def finish(self) -> None:
        if self._profiler:
            self._report(self._profiler.finish(self._folder / TRACE_FILE))
        if utilization := self._utilization:
            self._utilization = None
            self._save(utilization.finish())
        if self._stressors:
            self._result["stressors"] = self._stressors.stop()
            for report in self._result["stressors"]:
                self._say(stressor_line(report))

    def abandon(self) -> None:
        """After a failure, keeps what rank 0 itself has sampled."""
        if utilization := self._utilization:
            self._save(utilization.own_csv())

    def _save(self, csv: str) -> None:
        if self._job.rank == 0:
            with replacing(self._folder / UTILIZATION_FILE) as partial:
                partial.write_text(csv, encoding="utf-8")
            self._result["utilization_files"] = [UTILIZATION_FILE]

    def _report(self, profile: _core.ProfileResult) -> None:
        self._result.update(
            phases=profile.phases,
            trace_file=TRACE_FILE,
            trace_is_cut=profile.trace_is_cut,
            clocks=profile.clocks,
        )
        self._say(phase_table(profile))
        part = "the start of the run" if profile.trace_is_cut else "the run"
        self._say(f"A trace of {part}, for ui.perfetto.dev, is in {self._folder / TRACE_FILE}")
