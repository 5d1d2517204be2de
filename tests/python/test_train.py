import json
import os
import pty
import re
import subprocess
import sys

import pytest

from support import TEST_SAMPLES, Gemmate, Training, read_result


@pytest.fixture(scope="module")
def usual_weights_hash(tmp_path_factory, digits):
    return Training(Gemmate(tmp_path_factory.mktemp("usual")), digits)("--steps", 4).weights_hash


def test_a_run_leaves_its_result_log_and_model(train):
    done = train("--json", "--lr", 0.01).ok()
    result = done.result
    assert json.loads(done.stdout) == result
    assert re.fullmatch(r"\d{8}-\d{6}-train", done.folder.name)
    files = {"result.json", "rank-0.log", "model.safetensors", "checkpoint.safetensors"}
    assert {path.name for path in done.folder.iterdir()} == files | {"utilization.csv"}
    assert len({path.stat().st_mode for path in done.folder.iterdir()}) == 1

    assert (result["format"], result["command"], result["status"]) == (1, "train", "ok")
    assert (result["config"]["hidden"], result["config"]["epochs"]) == ([24, 12], 10)
    metrics = result["metrics"]
    assert metrics["test_accuracy"] > 0.95
    assert metrics["test_samples"] == TEST_SAMPLES
    assert metrics["steps"] == len(done.losses) == 50
    assert metrics["final_loss"] < done.losses[0] / 10
    assert metrics["step_us"] > 0
    assert metrics["samples_per_s"] > 0
    (rank,) = result["ranks"]
    assert (rank["rank"], rank["device"], rank["threads"], rank["share"]) == (0, "cpu", 1, 1)
    assert {"host", "kernel", "compute_s", "comm_s", "wait_s", "utilization"} <= set(rank)
    assert f"accuracy {metrics['test_accuracy']:.2%}" in done.stderr
    assert "step 50/50" in done.stderr
    assert "\x1b" not in done.stderr


def test_a_terminal_gets_a_bar(gemmate, digits):
    terminal, stderr = pty.openpty()
    command = [sys.executable, "-m", "gemmate", "train", "--data", digits, "--epochs", "2"]
    env = {**gemmate.env, "TERM": "xterm", "COLUMNS": "120"}
    subprocess.run(command, cwd=gemmate.cwd, env=env, stderr=stderr, check=True)
    shown = os.read(terminal, 1 << 16).decode()
    assert re.search(r"100%.*epoch 2/2  loss [\d.]+  [\d,]+ samples/s", shown)


@pytest.mark.parametrize(
    "flags",
    [
        "--seed 1",
        "--activation tanh",
        "--dropout 0.2",
        "--no-shuffle",
        "--no-standardize",
        "--optimizer sgd",
        "--schedule cosine",
        "--lr 0.002",
        "--weight-decay 0.5",
        "--momentum 0.5",
        "--beta2 0.9",
        "--epsilon 0.01",
        "--accumulate 2",
        "--precision f64",
        "--batch 127",
        "--hidden none",
    ],
)
def test_each_setting_reaches_the_training(train, usual_weights_hash, flags):
    assert train("--steps", 4, *flags.split()).ok().weights_hash != usual_weights_hash


def test_the_same_settings_give_the_same_weights(train, usual_weights_hash):
    assert train("--steps", 4).ok().weights_hash == usual_weights_hash


def test_flags_replace_parts_of_a_workload(gemmate, digits):
    done = gemmate("train", "--data", digits, "--workload", "medium", "--batch", 9, "--steps", 1)
    config = done.ok().result["config"]
    assert (config["hidden"], config["batch"]) == ([1024, 1024], 9)


def test_an_earlier_run_is_never_overwritten(train, tmp_path):
    first = train("--steps", 1, "--out", "run").ok().result
    train("--steps", 2, "--out", "run").rejected("earlier run", "--out")
    assert read_result(tmp_path / "run") == first


def test_a_failed_run_may_be_tried_again_in_its_folder(train, tmp_path):
    train("--data", "mistyped", "--out", "run").rejected("mistyped")
    train("--steps", 1, "--out", "run").ok()
    assert "mistyped" in (tmp_path / "run" / "result.1.json").read_text()


def test_runs_started_together_get_a_folder_each(train, tmp_path):
    for started in [train.start("--steps", 1) for _ in range(3)]:
        started.finish().ok()
    assert len(list(tmp_path.glob("results/*/model.safetensors"))) == 3


def test_a_loss_that_is_not_a_number_stops_the_run(train):
    done = train("--optimizer", "sgd", "--lr", 1e30, "--json").failed("step")
    assert re.search(r"step \d", done.result["error"])
    assert json.loads(done.stdout)["status"] == "failed"
    assert not (done.folder / "model.safetensors").exists()


def test_fashion_mnist_with_the_defaults(gemmate, fashion_mnist):
    metrics = gemmate("train", "--device", "cpu", "--threads", 1).ok().result["metrics"]
    assert metrics["test_samples"] == 10_000
    assert metrics["test_accuracy"] >= 0.87


def test_mnist(gemmate, mnist):
    done = gemmate("train", "--data", mnist, "--device", "cpu", "--threads", 1).ok()
    assert done.result["metrics"]["test_accuracy"] >= 0.973
