"""`gemmate report`. What a report says is checked before it is drawn, which is the slow part."""

import base64
import csv
import json
import random
import re
import shutil
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import pytest

from conftest import SHARED
from gemmate import InputError
from gemmate.report import compose, drawing, sources, text, write_report
from gemmate.report.document import SpeedupChart, StackChart
from gemmate.report.units import TIMES

FIXTURES = Path(__file__).parent / "fixtures" / "results-v1"
CHARTS = {
    "train": {"loss", "rank-times", "shares"},
    "predict": set(),
    "matmul": {"rank-times", "shares"},
    "bench-gemm": {"ladder-f32", "gemm-speedup-f32", "roofline-f32"},
    "bench-scaling": {"scaling-threads", "scaling-processes"},
}


def report_on(*paths, **options):
    return compose.compose(sources.read([Path(path) for path in paths]), **options)


def named(items, name):
    return next(item for item in items if item.name == name)


def column(report, table, name):
    table = named(report.tables, table)
    return [row[list(table.columns).index(name)] for row in table.rows]


def edited(folder, fixture, change=None, **keys):
    shutil.copytree(FIXTURES / fixture, folder, dirs_exist_ok=True)
    result = json.loads((FIXTURES / fixture / "result.json").read_text()) | keys
    if change:
        change(result)
    (folder / "result.json").write_text(json.dumps(result))
    return folder


def timed(name, *samples, **more):
    return {"name": name, "samples_s": samples, "median_s": samples[len(samples) // 2], **more}


def write_sweep(path, *times):
    path.parent.mkdir(exist_ok=True)
    rows = (
        f"{8 << 10 * i} 2 float sum -1 {time} 1 2 0 {2 * time + 1} 1 2 0\n"
        for i, time in enumerate(times)
    )
    path.write_text("".join(rows))
    return path


@pytest.mark.parametrize("command", CHARTS)
def test_a_version_1_result_of_each_command_opens(command):
    report = report_on(FIXTURES / command)
    assert {chart.name for chart in report.charts} >= CHARTS[command]
    assert report.headlines
    assert report.hardware
    assert "gemmate " + command.replace("-", " ") in report.commands[0]
    assert report.problems == []


def test_nccls_published_slowdowns():
    if not (SHARED / "nccl-tests").is_dir():
        pytest.skip("no nccl-tests output: set GEMMATE_TEST_DATA to a folder that holds it")
    report = report_on(*(SHARED / "nccl-tests").glob("*.txt"))
    assert [one.figure for one in report.headlines[1:]] == [
        f"{x}{TIMES}" for x in (1.3, 10.7, 17.1)
    ]
    assert all("128 MiB, out of place" in one.meaning for one in report.headlines)


def test_each_sweep_is_compared_with_its_own_idle_one(tmp_path):
    for folder, idle, loaded in (("ring", (10, 100), (40, 100)), ("tree", (5, 50), (45, 200))):
        write_sweep(tmp_path / folder / "out.txt", *idle)
        write_sweep(tmp_path / folder / "out_contended_high.txt", *loaded)
    report = report_on(tmp_path / "ring", tmp_path / "tree")
    assert column(report, "allreduce", "sweep") == ["ring", "ring", "tree", "tree"]
    assert column(report, "allreduce", "slowdown") == pytest.approx([None, 1, None, 4])
    means = column(report, "allreduce", "all sizes: geometric mean")
    assert means == pytest.approx([None, 2, None, 6])
    assert named(report.charts, "slowdown-tree").lines[0].y == pytest.approx([9, 4])
    in_place = report_on(tmp_path / "tree", in_place=True)
    assert column(in_place, "allreduce", "slowdown") == pytest.approx([None, 401 / 101])


def test_a_loss_is_as_plain_as_a_win(tmp_path):
    def case(size, ours):
        kernels = [
            timed("auto", *ours, peer=False, with_transfers_s=8),
            timed("slow", 9, 9, 9, peer=True),
            timed("quick", 1.9, 2, 2.1, peer=True),
            {"name": "absent", "peer": True, "skipped": "it is not installed"},
        ]
        shape = {"m": size, "n": size, "k": size}
        return {"precision": "f32", "layout": "nn", **shape, "kernels": kernels}

    cases = [case(1000, (1, 1, 1)), case(2000, (4, 4, 4)), case(3000, (1.5, 2, 3))]
    metrics = {"peak_flops": {"f32": 4e10}, "memory_bytes_per_s": 1e9}
    report = report_on(edited(tmp_path, "bench-gemm", cases=cases, metrics=metrics))
    assert column(report, "gemm", "ratio") == [2, 0.5, 1]
    assert column(report, "gemm", "gemmate is") == ["faster", "slower", "within spread"]
    assert column(report, "gemm", "spread") == [0, 0, 0.1875]
    assert f"least is 0.500{TIMES}, at 2000³" in report.headlines[1].meaning
    assert report.headlines[1].judgement == "faster in 1, slower in 1, within spread in 1"
    assert column(report, "skipped", "why") == ["it is not installed"]
    assert named(report.charts, "ladder-f32").lines[0].y == [2, 4, 27]
    assert named(report.charts, "ladder-transfers-f32").lines[0].y == [0.25, 2, 6.75]
    ours, *_, roof = named(report.charts, "roofline-f32").lines
    assert ours.x[0] == pytest.approx(2000 / 12)
    assert (roof.x[1], roof.y) == (40, [20, 40, 40])


def test_amdahls_curve(tmp_path):
    fits = [{"kind": "threads", "workload": "w", "serial_fraction": 0.2}]
    cases = [
        timed("", 1 / speedup, kind="threads", workload="w", workers=workers)
        | {"speedup": speedup, "efficiency": speedup / workers}
        for workers, speedup in ((1, 1), (16, 3.5))
    ]
    report = report_on(edited(tmp_path, "bench-scaling", cases=cases, metrics={"fits": fits}))
    measured, curve, _ = report.charts[0].lines
    assert (measured.y, curve.x[-1], curve.y[-1]) == ([1, 3.5], 16, pytest.approx(4))


def test_runs_stand_side_by_side(tmp_path):
    def at(rate):
        return lambda result: result["metrics"].update(samples_per_s=rate)

    runs = [edited(tmp_path / f"{rate}" / "run", "train", at(rate)) for rate in (100, 250)]
    report = report_on(*runs, runs[0] / "result.json")
    assert column(report, "training", "run") == ["100/run", "250/run"]
    assert column(report, "training", "over the first") == [1, 2.5]
    assert [line.label for line in named(report.charts, "loss").lines] == ["100/run", "250/run"]


@pytest.mark.parametrize("command", CHARTS)
@pytest.mark.parametrize(
    ("status", "words"), [("failed", "failed: no room"), ("running", "killed")]
)
def test_a_run_that_measured_nothing_says_why(tmp_path, command, status, words):
    result = {"format": 1, "command": command, "status": status, "error": "no room", "metrics": {}}
    (tmp_path / "result.json").write_text(json.dumps(result))
    report = report_on(tmp_path)
    assert (report.headlines, report.charts) == ([], [])
    assert words in text.terminal(report)


def test_a_stage_that_fails_loses_no_other(tmp_path):
    edited(tmp_path / "good", "bench-scaling")
    edited(tmp_path / "part", "bench-gemm", status="failed", error="a wrong product")
    edited(tmp_path / "damaged", "bench-gemm", cases=[{"m": "many"}])
    stages = [
        *({"name": name, "folder": name} for name in ("good", "part", "damaged", "lost")),
        {"name": "dead", "folder": "dead", "error": "killed by SIGSEGV"},
        {"name": "outside", "folder": "../good"},
        {"name": "sync", "skipped": "no MPI"},
    ]
    result = {"format": 1, "command": "bench-all", "status": "failed", "stages": stages}
    (tmp_path / "result.json").write_text(json.dumps(result))
    report = report_on(tmp_path)
    assert {"scaling-threads", "ladder-f32"} <= {chart.name for chart in report.charts}
    for words in ("a wrong product", "damaged", "lost", "SIGSEGV", "not inside"):
        assert sum(words in problem for problem in report.problems) == 1
    assert "no MPI" in column(report, "skipped", "why")


@pytest.mark.parametrize(
    ("content", "words"),
    [
        ('{"format": 2}', "newer gemmate"),
        ('{"accuracy": 0.9}', "not written by a gemmate run"),
        ("[1]", "not written by a gemmate run"),
        ('{"format": 1, "comm', "not whole JSON"),
        ('{"format": 1, "command": "train", "metrics": {"steps": 1}}', "unedited copy"),
    ],
)
def test_a_result_that_cannot_be_read_is_refused(tmp_path, content, words):
    (tmp_path / "result.json").write_text(content)
    with pytest.raises(InputError, match=words):
        report_on(tmp_path)


@pytest.mark.parametrize("command", CHARTS)
def test_any_damage_gives_a_report_or_a_message(tmp_path, command):
    chance = random.Random(command)

    def damage(result):
        holder = result
        while True:
            key = chance.choice(list(holder) if isinstance(holder, dict) else range(len(holder)))
            if not (holder[key] and isinstance(holder[key], dict | list)) or chance.random() < 0.2:
                holder[key] = chance.choice([None, "text", 0, -1, [], {}, [None]])
                return
            holder = holder[key]

    for _ in range(25):
        try:
            assert text.markdown(report_on(edited(tmp_path, command, damage)))
        except InputError as error:
            assert "result.json" in str(error)


class Page(HTMLParser):
    def __init__(self, path):
        super().__init__()
        self.tags, self.text, self.sources = set(), "", []
        self.feed(path.read_text(encoding="utf-8"))

    def handle_starttag(self, tag, attributes):
        self.tags.add(tag)
        self.sources += [value for name, value in attributes if name in ("src", "href")]

    def handle_data(self, data):
        self.text += data


def test_names_stay_text(tmp_path):
    name = '=<script>"$x^$|[a](b)&名\x1b[2J'
    shown = name.replace("\x1b", "\\x1b")
    runs = [edited(tmp_path / one, "train", ranks=[], error=name) for one in (name, "_b\udcff")]
    out = tmp_path / "report"
    terminal = write_report(runs, out)
    assert shown in terminal
    assert "\x1b" not in terminal

    page = Page(out / "index.html")
    assert "script" not in page.tags
    assert shown in page.text
    assert all(source.startswith(("data:", "#")) for source in page.sources)
    svg = (out / "loss.svg").read_bytes()
    assert f"data:image/svg+xml;base64,{base64.b64encode(svg).decode()}" in page.sources
    assert {shown, "_b\\udcff"} <= set(ElementTree.fromstring(svg).itertext())

    with (out / "training.csv").open(encoding="utf-8") as file:
        assert next(csv.DictReader(file))["run"] == f"'{shown}"
    markdown = (out / "summary.md").read_text(encoding="utf-8")
    assert '| =\\<script\\>"\\$x^\\$\\|\\[a\\](b)\\&名' in markdown
    links = re.findall(r"^(?!    ).*(?<!\\)]\((.*?)\)", markdown, re.MULTILINE)
    assert "loss.png" in links
    assert all((out / link).exists() for link in links)


def test_each_kind_of_chart_is_drawn():
    report = report_on(FIXTURES / "bench-gemm", FIXTURES / "matmul")
    for kind in (SpeedupChart, StackChart):
        chart = next(chart for chart in report.charts if isinstance(chart, kind))
        picture = drawing.draw(chart)
        assert picture.png.startswith(b"\x89PNG")
        assert chart.title in ElementTree.fromstring(picture.svg).itertext()


def test_the_command_never_overwrites(gemmate, tmp_path):
    done = gemmate("report", FIXTURES / "predict").ok()
    assert "95.90% right" in done.stdout
    assert {"index.html", "summary.md", "prediction.csv"} <= {f.name for f in done.folder.iterdir()}

    mine = tmp_path / "mine"
    mine.mkdir()
    (mine / "summary.md").write_text("my notes")
    gemmate("report", FIXTURES / "train", "--out", mine).rejected("summary.md", "exists")
    assert [(file.name, file.read_text()) for file in mine.iterdir()] == [
        ("summary.md", "my notes")
    ]


@pytest.mark.parametrize(
    ("content", "words"),
    [
        (None, "No such file"),
        (b"", "is not a run's folder"),
        (b"\x89PNG\0\xff", "is not a run's folder"),
        (b"# Using devices\nTest NCCL failure", "ended before its first row"),
        (b"timestamp, utilization.gpu [%]\n", "no samples"),
    ],
)
def test_other_files_are_refused(tmp_path, content, words):
    if content is not None:
        (tmp_path / "file").write_bytes(content)
    with pytest.raises(InputError, match=words):
        write_report([tmp_path / "file"], tmp_path / "report")
    assert not (tmp_path / "report").exists()
