"""`gemmate bench sync`."""

from functools import partial
from itertools import pairwise

from gemmate import _core
from gemmate.cli import options
from gemmate.cli.bench import flags
from gemmate.cli.bench.stage import Case, Entry, Stage, peer_entry, start_stage, timing
from gemmate.launch import local


def _compare(stage: Stage, case: Case) -> Entry:
    pytorch = stage.pytorch()
    ours = _core.time_sync(stage.run.job, case.prepared, case.config, stage.seconds)
    sizes = [
        size for inputs, outputs in pairwise(case.widths) for size in (inputs * outputs, outputs)
    ]

    def theirs(method: str) -> Entry:
        pytorch("open", subject="syncing.Syncing", sizes=sizes, precision=case.precision)
        return timing(pytorch(method, seconds=stage.seconds))

    return {
        **case.entry(),
        "ranks": len(stage.ranks),
        "bytes": ours.bytes,
        "route": ours.route,
        **timing(ours.samples_s),
        "peers": [
            peer_entry(f"DDP {pytorch.backend}", partial(theirs, "time_ddp")),
            peer_entry(f"{pytorch.backend} all_reduce", partial(theirs, "time_all_reduce")),
        ],
    }


def sync(
    workload: flags.Workloads = None,
    precision: flags.Precisions = "f32",
    data: flags.Data = "fashion-mnist",
    device: options.Device = "auto",
    threads: options.Threads = "0",
    route: options.Route = "auto",
    seconds: flags.Seconds = None,
    quick: flags.Quick = False,
    contend: options.Contend = "none",
    profile: options.Profile = False,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT_S,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Time the sum of a network's gradients beside DDP's. Without mpirun, starts two ranks."""
    arguments = dict(locals())
    if not local.under_launcher():
        local.rerun_on_ranks(2)
    with start_stage("sync", arguments) as stage:
        if stage.run.job.size == 1:
            raise _core.InputError("bench sync needs two or more ranks; give mpirun -n 2")
        for case in stage.cases():
            stage.report(_compare(stage, case), "sum")
