"""`gemmate bench gemm`."""

from collections import defaultdict
from statistics import geometric_mean
from typing import Annotated, Any

from typer import Option

from gemmate import _core
from gemmate._core import GemmBenchCase, InputError, KernelTiming
from gemmate.cli import options, summary
from gemmate.cli.bench import flags
from gemmate.cli.bench.numpy_peer import add_numpy
from gemmate.cli.failure import printable
from gemmate.cli.run import start_run
from gemmate.peers import REFERENCE_BLAS

_ONLY_THE_REFERENCE = "The ratio column is to the untuned reference BLAS; install OpenBLAS instead"


def _precisions(text: str) -> list[_core.Precision]:
    known = _core.Precision.__members__
    for word in options.words(text):
        if word not in known:
            raise InputError(f"unknown precision '{word}'; use one of {', '.join(known)}")
    return [known[word] for word in options.words(text)]


def _row(case: GemmBenchCase, kernel: KernelTiming) -> list[str]:
    if kernel.skipped:
        return [kernel.name, *"-" * 7, f"skipped: {kernel.skipped}"]
    teraflop = 2e-12 * case.m * case.n * case.k
    return [
        kernel.name,
        f"{kernel.median_s * 1e6:,.1f}",
        f"{teraflop / kernel.median_s:.4g}",
        f"{kernel.ratio:.3f}" if kernel.ratio else "-",
        # On a busy machine, the peak may come out below a kernel's speed.
        f"{kernel.peak_share:.0%}" if 0 < kernel.peak_share <= 1 else "-",
        f"{kernel.rms_error:.1e}",
        f"{kernel.max_error:.1e}",
        f"{teraflop / kernel.with_transfers_s:.4g}" if kernel.with_transfers_s else "-",
        kernel.plan,
    ]


def _case_table(case: GemmBenchCase) -> str:
    header: tuple[str, ...] = (
        "kernel",
        "us",
        "TFLOP/s",
        "ratio",
        "of peak",
        "RMS error",
        "max error",
    )
    header += ("with copies", "plan")
    rows = [_row(case, kernel) for kernel in case.kernels]
    return f"{case.name}\n{summary.table(header, rows)}\n"


def _ratios(cases: list[GemmBenchCase]) -> list[dict[str, Any]]:
    """Over the shapes, for each of our kernels that ran on all of them beside a peer."""
    found = defaultdict(list)
    for case in cases:
        for kernel in case.kernels:
            if not kernel.peer:
                found[case.precision, case.layout, kernel.name].append(kernel.ratio)
    return [
        {
            "precision": precision,
            "layout": layout,
            "kernel": name,
            "geometric_mean": geometric_mean(ratios),
            "least": min(ratios),
        }
        for (precision, layout, name), ratios in found.items()
        if all(ratios)
    ]


def _peak_flops(cases: list[GemmBenchCase]) -> dict[str, float]:
    """The highest for each precision."""
    rising = sorted(cases, key=lambda case: case.peak_gflops)
    return {case.precision: case.peak_gflops * 1e9 for case in rising if case.peak_gflops}


def _plans_of_peers(cases: list[GemmBenchCase]) -> list[str]:
    return [one.plan for case in cases for one in case.kernels if one.peer and not one.skipped]


def _has_tuned_peer(cases: list[GemmBenchCase]) -> bool:
    plans = _plans_of_peers(cases)
    return any(not any(f"/{name}.so" in plan for name in REFERENCE_BLAS) for plan in plans)


def _ratio_table(ratios: list[dict[str, Any]]) -> str:
    rows = [
        [f"{value:.3f}" if isinstance(value, float) else value for value in entry.values()]
        for entry in ratios
    ]
    header = ("precision", "layout", "kernel", "geometric mean", "least")
    return f"Speed over the fastest peer's\n{summary.table(header, rows)}"


def gemm(
    shape: Annotated[
        list[str] | None,
        Option(metavar="M,N,K", help="May be repeated. [default: the device's shape set]"),
    ] = None,
    precision: Annotated[
        str, Option(metavar="LIST", help="Any of f64, f32, tf32, bf16 and f16.")
    ] = "f32",
    layout: Annotated[
        str, Option(metavar="LIST", help="Any of nn, nt, tn and tt; t is a transposed A or B.")
    ] = "nn",
    kernel: Annotated[
        str | None,
        Option(metavar="LIST", help="The peers always run. [default: all that are quick enough]"),
    ] = None,
    samples: Annotated[
        int, Option(min=1, max=10**6, metavar="N", help="Timings for each median.")
    ] = 15,
    seconds: Annotated[
        float, Option(metavar="S", help="A kernel gets no more timings once they add up to this.")
    ] = 0.5,
    transfers: Annotated[
        bool, Option(help="On a GPU, also time with copies from and to the host.")
    ] = True,
    numpy: Annotated[bool, Option(help="Afterwards, also time NumPy on the CPU.")] = False,
    device: flags.OneDevice = "auto",
    threads: Annotated[
        int, Option(min=0, max=1024, metavar="N", help="CPU threads; 0 takes all cores.")
    ] = 0,
    contend: options.Contend = "none",
    profile: options.Profile = False,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Check and time a device's GEMM kernels, beside the vendor's."""
    config = {name: value for name, value in locals().items() if name not in ("out", "json")}
    timeout = options.DEFAULT_TIMEOUT_S
    with start_run("bench-gemm", config, out=out, json=json, timeout=timeout) as run:
        if run.job.size > 1:
            raise InputError("bench gemm times one device; run it without mpirun")
        settings = _core.GemmBenchOptions()
        settings.device, settings.threads = printable(device), threads
        settings.precisions = _precisions(precision)
        settings.shapes = [options.shape(text) for text in shape or []]
        settings.layouts = options.words(layout)
        settings.kernels = [] if kernel is None else options.words(kernel)
        settings.samples, settings.seconds, settings.transfers = samples, seconds, transfers
        cases: list[GemmBenchCase] = run.result.setdefault("cases", [])

        def report(case: GemmBenchCase) -> None:
            cases.append(case)
            run.say(_case_table(case))

        run.start_measuring(options.placement(device, str(threads), "auto"))
        info = _core.bench_gemm(settings, report)
        run.result["environment"]["device"] = info
        ratios = run.result["metrics"]["ratios"] = _ratios(cases)
        run.result["metrics"].update(
            peak_flops=_peak_flops(cases),
            memory_bytes_per_s=_core.bench_memory(settings.device, threads),
        )
        if numpy:
            add_numpy(run, threads, samples)
        if ratios:
            run.say(_ratio_table(ratios) if _has_tuned_peer(cases) else _ONLY_THE_REFERENCE)
        elif not _plans_of_peers(cases):
            run.say("There are no ratios, since no peer that is installed has these precisions")
        run.say(f"On {info.name} ({info.architecture})")
