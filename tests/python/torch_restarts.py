"""One small training in four kinds of loop, which counts how often each sample was trained on.

`check` interrupts and resumes each, on two ranks. `KIND EPOCHS STEP_SECONDS` runs one, for
benchmarks/restarts.py.
"""

import json
import os
import signal
import sys
import time
import warnings
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import torch
import torch.distributed as dist
from gemmate._core import InputError, RunError
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

import gemmate.torch
from gemmate import attempt
from gemmate.torch.checkpoint_file import Checkpoint

SAMPLES, BATCH = 120, 12
FIXTURE = Path(__file__).with_name("fixtures") / "checkpoint-v1.pt"
QUIET = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar"), False)
_inputs = torch.randn(SAMPLES, 5, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
DATA = [{"x": x, "ids": n, "labels": x.sum().sin()} for n, x in enumerate(_inputs)]


class Model(torch.nn.Module):
    def __init__(self, on_step, width=8):
        super().__init__()
        torch.manual_seed(1)
        layers = torch.nn.Linear(5, width), torch.nn.Tanh(), torch.nn.Linear(width, 1)
        self.layers, self.on_step = torch.nn.Sequential(*layers).double(), on_step
        self.visits = torch.nn.Parameter(torch.zeros(SAMPLES, dtype=torch.float64))

    def forward(self, x, ids, labels):
        self.on_step()
        errors = (self.layers(x)[:, 0] - labels) ** 2
        return {"loss": (errors - self.visits[ids]).mean()}


def optimizer_and_schedule(model):
    """Each visit adds 1 to the sample's entry in `visits`."""
    layers = {"params": model.layers.parameters(), "lr": 0.02, "momentum": 0.9}
    optimizer = torch.optim.SGD([layers, {"params": [model.visits], "lr": BATCH}])
    rates = [lambda step: 1 / (1 + step / 50), lambda _: 1]
    return optimizer, torch.optim.lr_scheduler.LambdaLR(optimizer, rates)


def rows_of_a_rank():
    return BATCH // attempt.all_ranks(dist.get_world_size())


def loop(model, epochs, folder):
    ddp, (optimizer, schedule) = DistributedDataParallel(model), optimizer_and_schedule(model)
    sampler = gemmate.torch.BalancedBatchSampler(DATA, BATCH)
    gemmate.torch.Balancer(ddp, optimizer, sampler)
    objects = {"model": model, "optimizer": optimizer, "schedule": schedule, "sampler": sampler}
    with gemmate.torch.Checkpoints(folder, **objects) as checkpoints:
        for _ in range(checkpoints.epoch, epochs):
            for batch in DataLoader(DATA, batch_sampler=sampler):
                optimizer.zero_grad()
                ddp(**batch)["loss"].backward()
                optimizer.step()
                schedule.step()
                checkpoints.step()


def accelerator(model, epochs, folder):
    from gemmate.torch.huggingface import Accelerator

    own = Accelerator(cpu=True)
    loader = DataLoader(DATA, rows_of_a_rank(), shuffle=True)
    ddp, optimizer, schedule, loader = own.prepare(model, *optimizer_and_schedule(model), loader)
    with own.checkpoints(folder) as checkpoints:
        for _ in range(checkpoints.epoch, epochs):
            for batch in loader:
                own.backward(ddp(**batch)["loss"])
                optimizer.step()
                schedule.step()
                optimizer.zero_grad()
                checkpoints.step()
    return schedule.state_dict()["last_epoch"]


def trainer(model, epochs, folder):
    import transformers

    from gemmate.torch.huggingface import Trainer

    arguments = transformers.TrainingArguments(
        "output",
        per_device_train_batch_size=rows_of_a_rank(),
        num_train_epochs=epochs,
        max_grad_norm=0,
        save_strategy="no",
        logging_strategy="no",
        disable_tqdm=True,
        use_cpu=True,
    )
    optimizers = optimizer_and_schedule(model)
    Trainer(model, arguments, train_dataset=DATA, optimizers=optimizers, checkpoints=folder).train()


def lightning(model, epochs, folder):
    from lightning import LightningModule, Trainer

    from gemmate.torch.lightning import BalancedStrategy

    class Module(LightningModule):
        def __init__(self):
            super().__init__()
            self.model = model

        def training_step(self, batch):
            return self.model(**batch)["loss"]

        def configure_optimizers(self):
            optimizer, schedule = optimizer_and_schedule(model)
            return [optimizer], [{"scheduler": schedule, "interval": "step"}]

    strategy = BalancedStrategy(checkpoints=folder)
    fitter = Trainer(accelerator="cpu", strategy=strategy, max_epochs=epochs, **QUIET)
    fitter.fit(Module(), DataLoader(DATA, rows_of_a_rank(), shuffle=True))


KINDS = {kind.__name__: kind for kind in (loop, accelerator, trainer, lightning)}


def weights_of(model):
    return torch.nn.utils.parameters_to_vector(model.layers.parameters()).detach()


@contextmanager
def raises(kind, words=""):
    try:
        yield
    except kind as error:
        assert words in str(error), error
    else:
        raise AssertionError(f"no {kind.__name__}")


def check_kind(kind):
    """Rank 1 alone is asked to stop, twice. Each rank has a folder of its own, as on two hosts."""
    folder = Path(f"{kind.__name__}-{dist.get_rank()}")
    steps = []

    def on_step():
        steps.append(None)
        if len(steps) in (2, 14) and dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)

    unbroken = Model(lambda: None)
    expected = kind(unbroken, 3, f"{folder}-unbroken")
    for start in range(2):
        with raises(SystemExit):
            kind(Model(on_step), 3, folder)
        if dist.get_rank() == start:
            for file in folder.glob("*.pt"):
                file.unlink()
    with raises(InputError, "of another run"):
        kind(Model(on_step, width=9), 3, folder)
    resumed = Model(on_step)
    assert kind(resumed, 3, folder) == expected
    assert len(steps) == 3 * SAMPLES // BATCH, len(steps)
    assert (resumed.visits - 3).abs().max() < 1e-9
    assert (weights_of(resumed) - weights_of(unbroken)).abs().max() < 1e-12
    return expected


def check_the_end_of_an_epoch():
    """A request to stop comes in an epoch's last step, before the loop's work after that epoch."""

    def fit(batch, last_step):
        optimizer = torch.optim.SGD(torch.nn.Linear(1, 1).parameters())
        schedule = torch.optim.lr_scheduler.StepLR(optimizer, 1)
        sampler = gemmate.torch.BalancedBatchSampler(DATA, batch)
        with gemmate.torch.Checkpoints(f"by-{batch}", schedule=schedule, sampler=sampler) as own:
            for epoch in range(own.epoch, 3):
                sampler.set_epoch(epoch)
                for _ in sampler:
                    if own.steps + 1 == last_step:
                        os.kill(os.getpid(), signal.SIGTERM)
                    own.step()
                schedule.step()
        return schedule.last_epoch

    with raises(SystemExit):
        fit(BATCH, SAMPLES // BATCH)
    assert fit(BATCH, None) == 3
    with raises(SystemExit):  # each step ends an epoch
        fit(SAMPLES, 1)


def check_a_late_request_to_stop():
    """It comes after the last step, and to one rank."""
    model, before = torch.nn.Linear(1, 1), signal.getsignal(signal.SIGTERM)
    with raises(SystemExit), gemmate.torch.Checkpoints("late", model=model) as own:
        own.step()
        if dist.get_rank() == 1:
            os.kill(os.getpid(), signal.SIGTERM)
    assert Checkpoint.read(Path("late/checkpoint.pt")).step == 1
    assert signal.getsignal(signal.SIGTERM) == before


def check_lightning_between_epochs():
    """It is stopped after each step in turn. An epoch may end without a validation."""
    from lightning import LightningModule, Trainer
    from lightning.pytorch.callbacks import LambdaCallback

    from gemmate.torch.lightning import BalancedStrategy

    class Module(LightningModule):
        def __init__(self, stops):
            super().__init__()
            self.model, self.stops = Model(lambda: None), stops

        def training_step(self, batch):
            if self.stops:
                os.kill(os.getpid(), signal.SIGTERM)
            if self.trainer.limit_val_batches == 0 and self.trainer.max_epochs == 2:
                self.log("flat", 1.0, batch_size=1, on_step=False, on_epoch=True)
            return self.model(**batch)["loss"]

        def validation_step(self, _):
            self.log("flat", 1.0, batch_size=1)

        def on_train_epoch_end(self):
            if self.trainer.limit_val_batches == 0 and self.trainer.max_epochs == 3:
                self.log("flat", 1.0)

        def on_train_end(self):
            os.kill(os.getpid(), signal.SIGUSR2)  # too late to save, so the script must go on

        def configure_callbacks(self):
            return LambdaCallback(on_fit_end=lambda *_: self.on_train_end())

        def configure_optimizers(self):
            optimizer = torch.optim.SGD(self.parameters(), 0.02, momentum=0.9)
            plateau = torch.optim.lr_scheduler.ReduceLROnPlateau(optimizer, factor=0.5, patience=0)
            each_epoch = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
            return [optimizer], [each_epoch, {"scheduler": plateau, "monitor": "flat"}]

    def fit(folder, stops, samples, options):
        module, strategy = Module(stops), BalancedStrategy(checkpoints=folder)
        loaders = (DataLoader(DATA[:n], rows_of_a_rank(), shuffle=True) for n in (samples, BATCH))
        fitter = Trainer(accelerator="cpu", strategy=strategy, **QUIET, **options)
        signal.signal(signal.SIGUSR2, signal.SIG_DFL)
        fitter.fit(module, *loaders)
        os.kill(os.getpid(), signal.SIGUSR2)
        return torch.nn.utils.parameters_to_vector(module.parameters())

    for samples, steps, options in (
        (BATCH, 4, {"max_steps": 4}),
        (4 * BATCH, 6, {"max_epochs": 3, "accumulate_grad_batches": 2}),
        (5 * BATCH, 10, {"max_epochs": 2, "val_check_interval": 3}),
        (3 * BATCH, 9, {"max_epochs": 3, "limit_val_batches": 0}),
    ):
        unbroken = fit(f"unbroken-{steps}", False, samples, options)
        for step in range(1, steps):
            with raises(SystemExit):
                fit(f"broken-{steps}", True, samples, options)
            assert Checkpoint.read(Path(f"broken-{steps}/checkpoint.pt")).step == step
        assert (fit(f"broken-{steps}", False, samples, options) - unbroken).abs().max() < 1e-12
    assert signal.getsignal(signal.SIGTERM) == signal.SIG_DFL

    options = {"max_epochs": 2, "limit_val_batches": 0}
    with raises(SystemExit):
        fit("means", True, 4 * BATCH, options)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        fit("means", False, 4 * BATCH, options)
    assert sum("mean of flat covers only" in str(each.message) for each in caught) == 1


def check_files():
    model = torch.nn.Linear(2, 1)
    assert Checkpoint.read(FIXTURE).states["model"]["weight"].tolist() == [[1, 2]]
    with raises(RunError, "NaN"):
        Checkpoint(1, {}, {"model": {"weight": torch.full([2], torch.nan)}}).write(Path("x"), False)
    with gemmate.torch.Checkpoints("damaged", model=model):
        model.weight.data.fill_(0.123)
    dist.barrier()
    if dist.get_rank() == 0:
        file, weight = Path("damaged/checkpoint.pt"), model.weight.detach().numpy().tobytes()
        file.write_bytes(file.read_bytes().replace(weight, bytes(len(weight))))
    dist.barrier()
    with raises(InputError, "damaged"), gemmate.torch.Checkpoints("damaged", model=model):
        pass


def check():
    check_files()
    # As after the loss of a third rank. The ranks meet at each step, so that the counts are known.
    now = attempt.Attempt("job", 1, "", "", [True, False, True], has_saved=False, may_lead=True)
    with (
        patch.object(attempt, "current", lambda: now),
        patch.object(gemmate.torch.checkpoints, "_MEETING_S", 0),
    ):
        assert gemmate.torch.BalancedBatchSampler(DATA, BATCH, shares=(1, 9, 2)).rows == [4, 8]
        check_the_end_of_an_epoch()
        check_a_late_request_to_stop()
        check_lightning_between_epochs()
        results = {name: check_kind(kind) for name, kind in KINDS.items()}
    assert results["accelerator"] == 3 * (3 * SAMPLES // BATCH)


def run(kind, epochs, step_seconds):
    model = Model(lambda: time.sleep(float(step_seconds)))
    KINDS[kind](model, int(epochs), None)
    if dist.get_rank() == 0:
        outcome = {"visits": model.visits.tolist(), "weights": weights_of(model).tolist()}
        Path("outcome.json").write_text(json.dumps(outcome))


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    gemmate.torch.init_process_group()
    check() if sys.argv[1] == "check" else run(*sys.argv[1:])
