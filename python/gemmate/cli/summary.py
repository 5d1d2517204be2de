"""Tables for the end of a run."""

from collections.abc import Sequence

from gemmate._core import RankReport


def table(header: Sequence[str], rows: Sequence[Sequence[object]]) -> str:
    """Plain text that is never wrapped or cut, for terminals and logs alike."""
    cells = [[str(cell) for cell in row] for row in (header, *rows)]
    widths = [max(map(len, column)) for column in zip(*cells, strict=True)]
    return "\n".join("  ".join(map(str.ljust, row, widths)).rstrip() for row in cells)


def rank_table(ranks: Sequence[RankReport]) -> str:
    """Each rank's share and times, and why any got no work."""
    header = ("rank", "host", "device", "threads", "kernel", "share", "compute", "comm", "wait")
    rows = [
        (
            *(report.rank, report.host, report.device, report.threads, report.kernel),
            f"{report.share:.1%}",
            *(f"{seconds:.3f} s" for seconds in (report.compute_s, report.comm_s, report.wait_s)),
            f"{report.utilization:.0%}",
        )
        for report in ranks
    ]
    idle = [
        f"Rank {report.rank} is idle: {report.idle_reason}"
        for report in ranks
        if report.idle_reason
    ]
    routes = sorted({name for report in ranks for name in report.route.split("+") if name})
    route = [f"Route: {', '.join(routes)}"] if routes else []
    return "\n".join([table((*header, "utilisation"), rows), *route, *idle])
