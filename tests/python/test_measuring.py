"""--contend, --profile and utilization.csv."""

import csv
import json
import os
import re
import signal
import subprocess
import sys
from pathlib import Path

import pytest
from gemmate._core import usable_cores

from support import pid_of_rank, wait_until

FOREVER = ("--steps", 10**9, "--out", "run")


def alive(pid):
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(") ")[2][0] != "Z"
    except (FileNotFoundError, ProcessLookupError):
        return False


def ready_stressor(folder):
    pid_of_rank(folder, 0)
    log = folder / "rank-0.log"
    return int(wait_until(lambda: re.findall(r"pid (\d+)\): ready", log.read_text()))[0])


def interrupt(folder):
    wait_until(lambda: " step " in (folder / "rank-0.log").read_text())
    os.kill(pid_of_rank(folder, 0), signal.SIGINT)


def samples(done):
    (name,) = done.result["utilization_files"]
    with (done.folder / name).open(newline="") as file:
        return list(csv.DictReader(file))


def spans(done):
    """By rank, then by name."""
    found = {}
    for event in json.loads((done.folder / done.result["trace_file"]).read_text())["traceEvents"]:
        if event["ph"] == "X":
            found.setdefault(event["pid"] - 1, {}).setdefault(event["name"], []).append(event)
    return found


def test_ranks_on_the_same_cores_share_one_stressor_and_are_profiled(train):
    done = train("--steps", 30, "--balance", "even", "--contend", "low", "--profile", ranks=2).ok()
    (stressor,) = done.result["stressors"]
    assert [stressor[key] for key in ("ranks", "level", "size")] == [[0, 1], "low", 1024]
    assert stressor["gflops"] > 0
    assert not alive(stressor["pid"])

    rows = samples(done)
    assert {(row["device"], row["rank"]) for row in rows} == {("cpu", "0")}
    assert all(0 <= float(row["utilization"] or 0) <= 1 for row in rows)
    assert 0 < int(rows[-1]["memory_used_bytes"]) < done.result["environment"]["memory_bytes"]

    phases = {(phase["rank"], phase["name"]): phase for phase in done.result["phases"]}
    for rank in (0, 1):
        traced = spans(done)[rank]["update"]
        assert phases[rank, "update"]["count"] == len(traced) == 30
        total_s = sum(span["dur"] for span in traced) * 1e-6
        assert 0 < phases[rank, "update"]["seconds"] <= total_s + 1e-6
    assert "wait for ranks" in done.stderr


def test_a_stressor_ends_when_its_run_is_killed(train, tmp_path):
    started = train.start(*FOREVER, "--contend", "low")
    stressor = ready_stressor(tmp_path / "run")
    assert os.sched_getaffinity(stressor) == os.sched_getaffinity(started.process.pid)
    started.process.kill()
    wait_until(lambda: not alive(stressor))


def test_a_stressor_ends_though_a_fork_of_its_parent_lives():
    script = """import os, sys, time
from gemmate import _core
placement = _core.Placement()
placement.devices, placement.threads = ["cpu"], [1]
stressors = _core.Stressors(_core.Job.alone(), placement, [_core.Contention.low])
if os.fork() == 0:
    print(stressors.reports()[0].pid, flush=True)
sys.stdin.read()
os._exit(0)"""
    pipe = subprocess.PIPE
    with subprocess.Popen([sys.executable, "-c", script], stdin=pipe, stdout=pipe) as parent:
        stressor = int(parent.stdout.readline())
        assert alive(stressor)
        parent.kill()
        wait_until(lambda: not alive(stressor))


def test_a_run_whose_stressor_died_fails_and_keeps_its_work(train, tmp_path):
    started = train.start(*FOREVER, "--contend", "low")
    os.kill(ready_stressor(tmp_path / "run"), signal.SIGKILL)
    interrupt(tmp_path / "run")
    done = started.finish().failed("stressor on cpu", "ended before the run did")
    assert (done.folder / "model.safetensors").exists()
    assert samples(done)


def test_a_run_that_fails_leaves_nothing_running_for_the_next(gemmate):
    script = """import os
from gemmate.cli.main import app
for kernel in ("warp", "auto"):
    try:
        app([*"matmul --shape 4,4,4 --device cpu --contend low --profile --kernel".split(), kernel])
    except SystemExit as ended:
        print(ended.code)
    try:
        os.waitpid(-1, os.WNOHANG)
    except ChildProcessError:
        print("alone")"""
    assert gemmate(program=("-c", script)).stdout.split() == ["2", "alone", "0", "alone"]


def test_only_the_rank_that_is_named_is_loaded(train, tmp_path):
    if usable_cores() < 2:
        pytest.skip("needs two cores")
    started = train.start(*FOREVER, "--contend", "none,low", ranks=2)
    loaded = os.sched_getaffinity(ready_stressor(tmp_path / "run"))
    ranks = [pid_of_rank(tmp_path / "run", rank) for rank in (0, 1)]
    assert os.sched_getaffinity(ranks[1]) == loaded
    assert not os.sched_getaffinity(ranks[0]) & loaded
    interrupt(tmp_path / "run")
    assert [one["ranks"] for one in started.finish().result["stressors"]] == [[1]]


def test_hosts_whose_clocks_differ_are_traced_on_one(gemmate, digits):
    elsewhere = ["unshare", "--uts", "--time", "--monotonic", "5000", "--fork"]
    if subprocess.run([*elsewhere, "true"], capture_output=True).returncode:
        pytest.skip("needs the right to make a time namespace")
    script = f"""import os, sys
command = [sys.executable, "-m", "gemmate", *sys.argv[1:]]
if "1" in (os.environ.get("OMPI_COMM_WORLD_RANK"), os.environ.get("PMI_RANK")):
    command = [*{elsewhere}, "sh", "-c", 'hostname far; exec "$@"', "-", *command]
os.execvp(command[0], command)"""
    flags = ("--data", digits, "--device", "cpu", "--threads", 1, "--balance", "even", "--steps", 5)
    done = gemmate("train", *flags, "--profile", ranks=2, program=("-c", script)).ok()
    near, far = done.result["clocks"]
    assert (near["offset_s"], far["host"]) == (0, "far")
    assert far["offset_s"] == pytest.approx(5000, abs=far["uncertainty_s"] + 1e-6)
    # No rank updates before the other has begun to compute.
    traced = spans(done)
    for rank in (0, 1):
        assert traced[rank]["update"][-1]["ts"] > traced[1 - rank]["compute"][0]["ts"]


def test_a_gpu_is_sampled_stressed_and_traced(train, cuda):
    done = train("--device", "cuda", "--steps", 200, "--contend", "low", "--profile").ok()
    assert done.result["stressors"][0]["device"] == "cuda:0"
    rows = [row for row in samples(done) if row["device"] == "cuda:0"]
    assert all(float(rows[-1][name]) > 0 for name in ("memory_used_bytes", "clock_mhz"))
    on_gpu = sum(phase["seconds"] for phase in done.result["phases"] if phase["track"] == "cuda:0")
    assert on_gpu == pytest.approx(done.result["ranks"][0]["compute_s"], rel=0.05)


def test_a_product_is_profiled_only_on_request(gemmate):
    product = ("matmul", "--shape", "40,30,20", "--device", "cpu")
    plain = gemmate(*product).ok()
    assert "phases" not in plain.result
    assert not (plain.folder / "trace.json").exists()
    assert {"multiply", "check"} <= spans(gemmate(*product, "--profile").ok())[0].keys()


@pytest.mark.parametrize(
    ("level", "words"), [("heavy", "none, low, medium, high"), ("low,low", "2 values for 1 rank")]
)
def test_bad_levels_are_named(train, level, words):
    train("--contend", level).rejected(words)
