import statistics

import pytest

QUICK = ("bench", "scaling", "--shape", "70,90,50", "--samples", "2")


def workers(done):
    return [(case["kind"], case["workers"]) for case in done.result["cases"]]


def test_it_starts_its_own_ranks(gemmate, mpi):
    done = gemmate(*QUICK, "--threads", "3", "--ranks", "2")
    assert done.status == 0
    assert workers(done) == [("threads", n) for n in (1, 2, 3)] + [("processes", n) for n in (1, 2)]
    medians = {(c["kind"], c["workers"]): c["median_s"] for c in done.result["cases"]}
    for case in done.result["cases"]:
        assert len(case["samples_s"]) == 2
        assert case["median_s"] == pytest.approx(statistics.median(case["samples_s"]))
        assert case["speedup"] == pytest.approx(medians[case["kind"], 1] / case["median_s"])
        assert case["efficiency"] == pytest.approx(case["speedup"] / case["workers"])
    assert [fit["kind"] for fit in done.result["metrics"]["fits"]] == ["threads", "processes"]


def test_under_a_launcher_it_uses_the_ranks_that_it_has(gemmate):
    done = gemmate(*QUICK, "--threads", "1", "--precision", "bf16", ranks=3)
    assert workers(done) == [("threads", 1)] + [("processes", n) for n in (1, 2, 3)]
    assert [fit["kind"] for fit in done.result["metrics"]["fits"]] == ["processes"]


@pytest.mark.parametrize(
    ("shape", "words"),
    [("4,4", "three sizes"), ("4,0,4", "at least 1"), ("9999999,9999999,1", "memory")],
)
def test_bad_shapes_are_named(gemmate, shape, words):
    gemmate("bench", "scaling", "--ranks", "1", "--shape", shape).rejected(words)
