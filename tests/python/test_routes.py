"""--route, and collectives from Python."""

from pathlib import Path

import pytest

RANKS = [Path(__file__).with_name("collectives_ranks.py")]
PRODUCT = ("matmul", "--shape", "150,70,90", "--threads", 1, "--balance", "even", "--repeat", 2)


def routes_of(done):
    return [rank["route"] for rank in done.ok().result["ranks"]]


def test_collectives_of_numpy_arrays(gemmate):
    assert gemmate("cpu", "staged", program=RANKS, ranks=3).ok().stdout.count("right") == 3


def test_collectives_of_gpu_arrays_wait_for_the_callers_stream(gemmate, cuda):
    pytest.importorskip("cupy")
    assert gemmate("cuda", "staged", program=RANKS, ranks=2).ok().stdout.count("right") == 2


def test_training_records_its_route_and_gives_the_same_bits_on_each(train):
    flags = ("--steps", 20, "--balance", "even")
    auto, direct = (train(*flags, "--route", route, ranks=2) for route in ("auto", "direct"))
    assert (routes_of(auto), routes_of(direct)) == (["staged"] * 2, ["direct"] * 2)
    assert direct.result["config"]["route"] == "direct"
    assert "Route: direct" in direct.stderr
    assert direct.weights_hash == auto.weights_hash


def test_a_product_records_its_route(gemmate):
    done = gemmate(*PRODUCT, "--device", "cpu", "--route", "direct", ranks=2)
    assert routes_of(done) == ["direct"] * 2


def test_a_route_that_cannot_be_used_is_refused(train, gemmate):
    train("--route", "ccl").rejected("ccl route", "--route staged")
    gemmate(*PRODUCT, "--device", "cpu", "--route", "ccl").rejected("ccl route", "cpu")


def test_nccl_on_a_shared_gpu_needs_leave(gemmate, cuda):
    args = (*PRODUCT, "--device", "cuda:0", "--route", "ccl")
    gemmate(*args, ranks=2).rejected("shares its GPU", "GEMMATE_CCL_LOOPBACK=1")
