"""`gemmate bench pipeline`."""

import math
import os
from collections.abc import Callable
from functools import partial
from itertools import accumulate
from typing import Annotated

from typer import Option

from gemmate import _core, results
from gemmate.cli import options
from gemmate.cli.bench import flags
from gemmate.cli.bench.forms import Form, Rival, forms_of
from gemmate.cli.bench.memory import PeakMemory
from gemmate.cli.bench.stage import Case, Entry, Stage, peer_entry, start_stage, timing


def _ours(stage: Stage, case: Case) -> Entry:
    run = stage.run

    def show(record: _core.EpochRecord) -> None:
        run.log(f"accuracy {record.accuracy:.2%} after {record.seconds:.3f} s")

    steps = _core.time_steps(run.job, case.prepared, case.config, 2 * stage.seconds)
    with PeakMemory(os.getpid()) as memory:
        learning = _core.learn_by_epochs(run.job, case.prepared, case.config, show)
    return {
        **stage.conditions(steps),
        **timing(steps.samples_s),
        "accuracy_history": results.plain(learning.epochs),
        "peak_memory_bytes": memory.bytes,
        "peak_device_bytes": learning.device_bytes or None,
    }


def _theirs(stage: Stage, case: Case, rival: Rival, form: Form) -> Entry:
    losses = rival.prepare(form)
    stage.run.say(f"Training with {form.name}")
    with PeakMemory(stage.pytorch().pid) as memory:
        learning = stage.pytorch()("learn", form=form.name, epochs=case.config.epochs)
    steps = case.prepared.data.train.size // case.batch
    history = zip(accumulate(learning["seconds"]), learning["accuracies"], strict=True)
    return {
        **timing([seconds / steps for seconds in learning["seconds"]]),
        "first_losses": losses,
        "accuracy_history": [{"seconds": time, "accuracy": score} for time, score in history],
        "peak_memory_bytes": memory.bytes,
        "peak_device_bytes": learning["device_bytes"],
    }


def _compare(stage: Stage, case: Case, target: float | None) -> Entry:
    rival = Rival(stage, case)
    peers = [
        peer_entry(form.name, partial(_theirs, stage, case, rival, form))
        for form in forms_of(stage)
    ]
    stage.end_pytorch()  # so that this case's memory does not count in the next
    stage.run.say("Training with gemmate")
    entry = {**case.entry(), **_ours(stage, case), "first_losses": rival.losses, "peers": peers}
    sides = [side for side in (entry, *peers) if side["median_s"]]
    if target is None and sides:
        bests = (max(point["accuracy"] for point in side["accuracy_history"]) for side in sides)
        target = math.floor(min(bests) * 100) / 100
    for side in sides:
        history = side["accuracy_history"]
        reached = (point["seconds"] for point in history if point["accuracy"] >= target)
        side["time_to_accuracy_s"] = next(reached, None)
        side["samples_per_s"] = case.batch / side["median_s"]
    return {**entry, "epochs": case.config.epochs, "target_accuracy": target}


def _columns(entry: Entry) -> dict[str, Callable[[Entry], str]]:
    def cell(key: str, text: str, unit: float = 1) -> Callable[[Entry], str]:
        return lambda side: "-" if side[key] is None else text.format(side[key] / unit)

    return {
        "samples/s": cell("samples_per_s", "{:,.0f}"),
        f"to {entry['target_accuracy'] or 0:.1%}": cell("time_to_accuracy_s", "{:.3g} s"),
        "accuracy": lambda side: f"{side['accuracy_history'][-1]['accuracy']:.2%}",
        "host MiB": cell("peak_memory_bytes", "{:,.0f}", 2**20),
        "GPU MiB": cell("peak_device_bytes", "{:,.0f}", 2**20),
    }


def pipeline(
    workload: Annotated[
        str, Option(metavar="LIST", help="Any of small, medium and wide.")
    ] = "small",
    precision: flags.Precisions = "f32",
    data: flags.Data = "fashion-mnist",
    epochs: Annotated[
        int | None,
        Option(min=1, max=10**4, metavar="N", help="Of each side.  [default: 10; if quick, 3]"),
    ] = None,
    accuracy: Annotated[
        float | None,
        Option(
            min=0,
            max=1,
            metavar="X",
            help="The test accuracy to reach.  [default: the last whole percent that all reach]",
        ),
    ] = None,
    device: options.Device = "auto",
    threads: options.Threads = "0",
    kernel: options.Kernel = "auto",
    balance: options.Balance = "even",
    route: options.Route = "auto",
    data_location: flags.DataLocation = "device",
    compile: flags.Compile = None,
    seconds: flags.Seconds = None,
    quick: flags.Quick = False,
    contend: options.Contend = "none",
    profile: options.Profile = False,
    timeout: options.Timeout = options.DEFAULT_TIMEOUT_S,
    out: options.Out = None,
    json: options.Json = False,
) -> None:
    """Train beside PyTorch or DDP: samples a second, time to accuracy and peak memory."""
    with start_stage("pipeline", dict(locals())) as stage:
        for case in stage.cases():
            if case.prepared.data.test.size == 0:
                raise _core.InputError(f"{data} has no test samples, which the accuracy needs")
            case.config.epochs = epochs or (3 if quick else 10)
            entry = _compare(stage, case, accuracy)
            stage.report(entry, "step", _columns(entry))
