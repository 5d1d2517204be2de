import statistics

import pytest

from gemmate.cli.bench import nccl_format

QUICK = ("bench", "allreduce", "--device", "cpu", "--threads", 1)


def rows_of(text):
    return [line.split() for line in text.splitlines() if line.strip() and line[0] != "#"]


def test_the_table_is_that_of_nccl_tests(gemmate, mpi):
    done = gemmate(*QUICK, "-g", 2, "-b", 8, "-e", "2M", "-f", 64, "-n", 12, "-w", 0).ok()
    assert done.stdout == (done.folder / "auto" / "results_2gpu_allreduce.txt").read_text()
    rows, cases = rows_of(done.stdout), done.result["cases"]
    sizes = [8, 512, 32768, 2097152]
    assert [row[:5] for row in rows] == [[f"{n}", f"{n // 4}", "float", "sum", "-1"] for n in sizes]
    halves = [half for row in rows for half in (row[5:9], row[9:])]
    for half, case in zip(halves, cases, strict=True):
        samples = case["samples_s"]
        assert len(samples) == len(case["peers"][0]["samples_s"]) == 12
        mean_s = statistics.fmean(samples)
        bandwidth = case["bytes"] / mean_s * 1e-9
        assert float(half[0]) == pytest.approx(mean_s * 1e6, rel=1e-4, abs=0.01)
        assert [float(cell) for cell in half[1:]] == pytest.approx([bandwidth] * 2 + [0], abs=0.01)
        assert (case["p50_s"], case["p99_s"]) == (statistics.median(samples), max(samples))
    lines = done.stdout.splitlines()
    assert "# Out of bounds values : 0 OK" in lines
    assert f"# Avg bus bandwidth    : {statistics.fmean(c['busbw'] for c in cases):g} " in lines
    # The heading of all_reduce_perf 2.17, to the space.
    heading = "#       size         count      type   redop    root"
    assert heading + "     time   algbw   busbw  #wrong" * 2 + " " in lines


def test_wrong_values_show_in_the_row_and_the_footer():
    right = {"bytes": 8, "count": 2, "dtype": "float", "op": "sum", "mean_s": 0.1234567}
    right |= {"algbw": 1.0, "busbw": 1.5, "wrong": 0}
    wrong = {**right, "wrong": 2}
    assert nccl_format.row(right, wrong).split()[5:] == [
        *("123457", "1.00", "1.50", "0"),
        *("123457", "1.00", "1.50", "2"),
    ]
    assert nccl_format.foot([right, wrong]).startswith("# Out of bounds values : 1 FAILED\n")


def test_every_type_and_operation_is_right_on_three_ranks(gemmate):
    flags = ("-d", "all", "-o", "all", "-b", 70001, "-e", 70001, "-n", 1, "-w", 0, "--json")
    done = gemmate(*QUICK, *flags, ranks=3).ok()
    assert done.stdout.startswith("{")
    cases = done.result["cases"]
    assert len({(case["dtype"], case["op"]) for case in cases}) == 50
    for case in cases:
        assert case["wrong"] == 0
        assert case["busbw"] == pytest.approx(case["algbw"] * 4 / 3)


def test_levels_sweep_each_usable_route(gemmate):
    flags = ("--levels", "none,low", "-e", 16, "-n", 2, "-c", 0)
    done = gemmate(*QUICK, *flags, ranks=2).ok()
    files = {str(path.relative_to(done.folder)) for path in done.folder.glob("*/*.txt")}
    assert files == {
        f"{route}/results_2gpu_allreduce{suffix}.txt"
        for route in ("staged", "direct", "auto")
        for suffix in ("", "_contended_low")
    }
    assert [sweep["route"] for sweep in done.result["sweeps"] if "skipped" in sweep] == ["ccl"]
    assert [row[8::4] for row in rows_of(done.stdout)] == [["N/A", "N/A"]] * 12
    assert [len(level["stressors"]) for level in done.result["levels"]] == [0, 1]

    def mean_time(level):
        return statistics.geometric_mean(
            case["mean_s"]
            for case in done.result["cases"]
            if (case["route"], case["level"], case["in_place"]) == ("auto", level, False)
        )

    slowdown = done.result["metrics"]["comparisons"][-1]["slowdown"]
    assert slowdown == pytest.approx(mean_time("low") / mean_time("none"))


def test_a_gpu_is_compared_with_a_round_trip(gemmate, cuda):
    flags = ("--device", "cuda", "-b", 8, "-e", "8M", "-f", 32, "-d", "f32,bf16")
    for case in gemmate(*QUICK, *flags, ranks=2).ok().result["cases"]:
        assert (case["wrong"], case["peers"][0]["name"]) == (0, "pinned round trip")


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("-e", "1M"), "give -b and -e"),
        (("-b", "0", "-f", "2"), "never grow"),
        (("-b", "lots"), "-b takes a size"),
        (("-d", "f8e4m3"), "bfloat16 or all"),
        (("-b", "900T", "-e", "900T"), "memory"),
        (("--route", "ccl"), "ccl"),
        (("--levels", "low", "--contend", "low"), "drop --contend"),
    ],
)
def test_bad_arguments_are_named(gemmate, flags, words):
    gemmate(*QUICK, *flags).rejected(words)
