"""Pipelines of an nn.Sequential and a loss: torch_pipeline_sequential.py FOLDER DEVICE,DEVICE."""

from functools import partial
from pathlib import Path

import torch
from safetensors.torch import load_file
from torch import nn
from torch.nn import functional
from torch.testing import assert_close

from torch_checks import from_all, refused, run_checks
from torch_pipeline_checks import ME, SIZE, Pipeline, close, same_gradients

FIXTURE = Path(__file__).resolve().parent / "fixtures" / "pipeline-checkpoint-v1"


def network():
    torch.manual_seed(0)
    shared = nn.Linear(130, 130)
    layers = [nn.Flatten(), shared, nn.ReLU(inplace=True), nn.Linear(130, 130), shared]
    return nn.Sequential(*layers, nn.Linear(130, 5)).double()


def check_sequential():
    x, y = torch.randn(211, 10, 13, dtype=torch.float64), torch.arange(211) % 5
    x, y[:80] = from_all(x)[0], -100
    weighted = partial(nn.CrossEntropyLoss, torch.arange(1.0, 6).double())
    cases = [
        (y, weighted, {"checkpointing": True}),
        (y, lambda: lambda z, labels: functional.nll_loss(z.log_softmax(1), labels), {}),
        (x[:, 0, :5], nn.MSELoss, {"example": (x[:6], x[:6, 0, :5])}),
    ]
    for labels, loss, options in cases:
        whole = network()
        pipe = Pipeline(network(), {2: (2, 4), 3: (1, 1, 4)}[SIZE], 3, loss=loss(), **options)
        wanted = loss()(whole(x), labels)
        wanted.backward()
        close(pipe.step(x, labels), wanted, 1e-11)
        same_gradients(pipe, whole, 1e-11)
    pipe.save_pretrained("network")
    if ME == 0:
        assert_close(load_file("network/model.safetensors"), whole.state_dict())
    assert refused("disagree on the batch", lambda: pipe.step(x + ME, labels))
    assert refused("evaluate of", lambda: (pipe.step if ME else pipe.evaluate)(x, labels))
    for loss in (nn.MSELoss(reduction="sum"), lambda z, y: (z - y).square().mean().sqrt()):
        pipe = Pipeline(network(), microbatches=3, loss=loss)
        assert refused("must be a mean", partial(pipe.step, x, labels * 0))
    assert refused("another model", lambda: pipe.load_checkpoint(FIXTURE, None))


def check_rounding_does_not_hide_a_loss_that_is_a_mean_over_something_else():
    def over_labels(z, y):
        return functional.cross_entropy(z, y, reduction="sum") / (y != -100).sum()

    def step(loss, dtype, autocast):
        model = nn.Sequential(*[nn.Linear(100, 100, dtype=dtype) for _ in range(SIZE)])
        return Pipeline(model, [1] * SIZE, 2, autocast=autocast, loss=loss).step(x.to(dtype), y)

    torch.manual_seed(0)
    x, y = torch.randn(256, 100), torch.randint(100, (256,))
    y[16:128] = -100
    for types in ((torch.float32, torch.bfloat16), (torch.bfloat16, None)):
        for loss in (over_labels, lambda z, y: over_labels(z.to(torch.bfloat16), y).bfloat16()):
            assert refused("must be a mean", partial(step, loss, *types))
        assert step(nn.CrossEntropyLoss(torch.rand(100, dtype=types[0])), *types) > 0
        assert step(lambda z, _: z.square().mean().bfloat16(), *types) > 0


def check_trying_a_loss_leaves_it_as_it_was_and_takes_a_compiled_one():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = torch.tensor(0)
            self.register_buffer("places", torch.arange(6).expand(4, -1))

        def forward(self, z, y):
            self.rows += len(z)
            return functional.cross_entropy(z, y)

    torch.manual_seed(0)
    x, y = torch.randn(6, 10, 13, dtype=torch.float64), torch.tensor([-100, -100, 0, 1, 2, 3])
    counting, wanted = Counting(), functional.cross_entropy(network()(x), y)
    compiled = torch.compile(nn.CrossEntropyLoss(), backend="aot_eager")
    for loss in (counting, counting.forward, compiled):
        layers = {2: (2, 4), 3: (1, 1, 4)}[SIZE]
        pipe = Pipeline(network(), layers, 2, loss=loss, example=(x, y))
        close(pipe.step(x, y), wanted, 1e-11)
    assert sum(from_all(int(counting.rows))) == 12

    assert refused("has parameters", lambda: Pipeline(network(), loss=nn.Bilinear(5, 5, 1)))

    def is_no_mean(loss):
        """On the CPU, since these losses keep tensors that would not move to a GPU with them."""
        pipe = Pipeline(network(), None, 2, loss=loss, device="cpu")
        return refused("must be a mean", lambda: pipe.step(x, y))

    class Adaptive(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.ones(5, dtype=torch.float64)
            self.mean = nn.CrossEntropyLoss(self.weights[:])

        def forward(self, z, y):
            self.weights[y[-1]] += 1
            return self.mean(z, y)

    adaptive = Adaptive()
    assert is_no_mean(adaptive)
    assert adaptive.weights.tolist() == [1] * 5

    class Normalising(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones((), dtype=torch.bfloat16)
            self.total = torch.ones((), requires_grad=True).clone()

        def forward(self, z, y):
            loss = functional.cross_entropy(z, y)
            self.total += loss
            return loss / self.scale.mul_(0.5).add_(loss.detach())

    moving = Normalising()
    assert is_no_mean(moving)
    assert (moving.scale.item(), moving.total.item()) == (1, 1)

    class Ramping(Counting):
        def forward(self, z, y):
            return super().forward(z, y) * self.rows

    assert is_no_mean(Ramping())


def check_stages_have_their_own_random_numbers_and_hold_what_was_planned():
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Sequential(nn.Linear(99, 99), nn.Dropout()) for _ in range(SIZE)])
    pipe, masks, events = Pipeline(model, [1] * SIZE, 2), [], []

    def note(_, __, output):
        masks.append((output == 0).tolist())
        events.append("forward")
        output.register_hook(lambda _: events.append("backward"))

    x, y = torch.ones(2, 99), torch.arange(2)
    pipe.evaluate(x, y)
    model[ME].register_forward_hook(note)
    before = torch.get_rng_state()
    for _ in range(2):
        pipe.step(x, y)
    assert before.equal(torch.get_rng_state())
    assert len({str(mask) for each in from_all(masks) for mask in each}) == 4 * SIZE
    assert ME < SIZE - 1 or events == ["forward", "backward"] * 4

    optimizer = torch.optim.SGD(pipe.parameters())
    extra = {"schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5]).state_dict()}
    pipe.save_checkpoint("dropout", optimizer, extra)
    pipe.step(x, y)
    loaded = pipe.load_checkpoint("dropout", optimizer)
    assert loaded == extra and list(loaded["schedule"]["milestones"].elements()) == [3, 5]
    pipe.step(x, y)
    assert masks[6:] == masks[4:6]


def check_batch_norm_counts_only_microbatches_and_an_old_checkpoint_loads():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    x, y = torch.randn(32, 2), torch.arange(32) % 2
    pipe = Pipeline(model, {2: (1, 2), 3: (1, 1, 1)}[SIZE], 4, example=(x, y), checkpointing=True)
    optimizer = torch.optim.AdamW(pipe.parameters())
    pipe.step(x, y)
    pipe.evaluate(x, y)
    assert ME != 1 or model[1].num_batches_tracked == 4
    sgd = torch.optim.SGD(pipe.parameters())
    assert refused("of the class AdamW", lambda: pipe.load_checkpoint(FIXTURE, sgd))
    assert abs(pipe.load_checkpoint(FIXTURE, optimizer) - pipe.evaluate(x, y)) < 1e-5
    assert all(state["step"] == 1 for state in optimizer.state.values()) and optimizer.state


run_checks(globals())
