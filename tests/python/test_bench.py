import statistics

import pytest

QUICK = ("bench", "gemm", "--samples", "2", "--threads", "1", "--shape", "33,20,50")


def by_name(case):
    return {kernel["name"]: kernel for kernel in case["kernels"]}


def test_every_kernel_is_checked_and_timed(gemmate):
    done = gemmate(*QUICK, "--device", "cpu")
    assert done.status == 0
    (case,) = done.result["cases"]
    assert case["name"] == "f32 nn 33x20x50"
    kernels = by_name(case)
    assert {"naive", "tiled", "auto", "vendor"} <= kernels.keys()
    ran = [kernel for kernel in kernels.values() if not kernel["skipped"]]
    best_peer = max((kernel["gflops"] for kernel in ran if kernel["peer"]), default=None)
    for kernel in ran:
        assert len(kernel["samples_s"]) == 2
        assert kernel["median_s"] == pytest.approx(statistics.median(kernel["samples_s"]))
        assert kernel["gflops"] == pytest.approx(2e-9 * 33 * 20 * 50 / kernel["median_s"])
        assert kernel["ratio"] == pytest.approx(kernel["gflops"] / best_peer if best_peer else 0)
        assert 1e-9 < kernel["rms_error"] <= kernel["max_error"] < 1e-6
        assert kernel["peak_share"] == pytest.approx(kernel["gflops"] / case["peak_gflops"])
        assert kernel["name"] in done.stderr
    metrics = done.result["metrics"]
    assert metrics["peak_flops"] == {"f32": pytest.approx(case["peak_gflops"] * 1e9)}
    assert metrics["memory_bytes_per_s"] > 0
    (load,) = done.result["host_loads"]
    assert (load["threads"], 0 < load["core_share"] <= 1) == (1, True)


def test_cases_are_each_precision_layout_and_shape(gemmate):
    flags = ("--shape", "1,1,1", "--precision", "f64,f16", "--layout", "tn", "--kernel", "fastest")
    done = gemmate(*QUICK, "--device", "cpu", *flags)
    cases = done.result["cases"]
    assert [case["name"] for case in cases] == [
        f"{precision} tn {shape}" for precision in ("f64", "f16") for shape in ("33x20x50", "1x1x1")
    ]
    for case in cases:
        assert [kernel["name"] for kernel in case["kernels"] if not kernel["peer"]] == ["fastest"]


def test_a_gpu_is_also_timed_with_transfers(gemmate, cuda):
    (case,) = gemmate(*QUICK, "--device", "cuda", "--precision", "bf16").result["cases"]
    assert by_name(case)["auto"]["with_transfers_s"] > 0


@pytest.mark.parametrize(
    ("flags", "words"),
    [
        (("--shape", "4,4"), "three sizes"),
        (("--shape", "4,0,4"), "sizes from 1"),
        (("--shape", "2000000,2000000,4"), "memory"),
        (("--precision", "f8"), "unknown precision 'f8'"),
        (("--seconds", "nan"), "above 0"),
        (("--layout", "nx"), "unknown layout 'nx'"),
        (("--kernel", "warp"), "no kernel 'warp'"),
    ],
)
def test_bad_arguments_are_named(gemmate, flags, words):
    gemmate("bench", "gemm", "--device", "cpu", *flags).rejected(words)


def test_a_precision_without_a_peer_says_so(gemmate):
    flags = ("--device", "cpu", "--precision", "bf16", "--kernel", "auto", "--shape", "8,8,8")
    done = gemmate("bench", "gemm", *flags, "--samples", 1).ok()
    assert "no ratios" in done.stdout + done.stderr
