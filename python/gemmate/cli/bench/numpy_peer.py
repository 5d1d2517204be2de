"""NumPy on the CPU, as one more peer in the cases of `bench gemm`."""

import sys
from contextlib import closing
from functools import partial

from gemmate import _core, results
from gemmate.cli.bench.peer import Peer, Skipped
from gemmate.cli.bench.stage import Entry, peer_entry, timing, verdict
from gemmate.cli.run import Run

_TYPES = {"f64": "float64", "f32": "float32", "tf32": "float32"}
_THREAD_VARIABLES = ("OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "OMP_NUM_THREADS")


def _time(numpy: Peer, case: _core.GemmBenchCase, samples: int) -> Entry:
    if case.precision not in _TYPES:
        raise Skipped(f"it has no BLAS for {case.precision}")
    shape, dtype = [case.m, case.n, case.k], _TYPES[case.precision]
    entry = timing(numpy("time", shape=shape, layout=case.layout, dtype=dtype, samples=samples))
    return {**entry, "gflops": 2e-9 * case.m * case.n * case.k / entry["median_s"]}


def _outcome(case: _core.GemmBenchCase, peer: Entry) -> str:
    if peer["skipped"]:
        return f"skipped: {peer['skipped']}"
    ours = max((one for one in case.kernels if not one.peer), key=lambda one: one.gflops)
    rate = peer["gflops"]
    return f"{rate / 1e3:.4g} TFLOP/s; {ours.name} is {verdict(ours.gflops / rate)}"


def add_numpy(run: Run, threads: int, samples: int) -> None:
    """Its process starts only now, so that its threads cannot disturb the others' timings."""
    cases: list[_core.GemmBenchCase] = run.result["cases"]
    run.result["cases"] = results.plain(cases)
    with closing(Peer(run, "NumPy")) as numpy:
        count = str(threads or _core.usable_cores())
        numpy.start(sys.executable, dict.fromkeys(_THREAD_VARIABLES, count))
        with numpy.needed():
            numpy("open", subject="products.Products")
            run.result["environment"]["numpy"] = numpy("version")
        for case, entry in zip(cases, run.result["cases"], strict=True):
            peer = peer_entry("NumPy (CPU)", partial(_time, numpy, case, samples))
            entry["kernels"].append({**dict.fromkeys(entry["kernels"][0]), **peer, "peer": True})
            run.say(f"{case.name}, {peer['name']}: {_outcome(case, peer)}")
