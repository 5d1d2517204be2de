"""torch_slow_links.py DEVICE: `sync` and `send_bits` on 2 or 3 ranks, against a simulation."""

import copy
import math
import sys
import time
from contextlib import nullcontext
from functools import partial
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.functional import cross_entropy

import gemmate.torch
from gemmate import _core, settings
from gemmate.torch import BalancedBatchSampler, Balancer
from gemmate.torch.joining import launcher_job
from slow_link_simulation import flat, simulate
from torch_checks import from_all, own_clock, refused, run_checks, warns

gemmate.torch.init_process_group()
RANK, RANKS = dist.get_rank(), dist.get_world_size()
DEVICE = torch.device(sys.argv[1] if RANK == 0 else "cpu")
torch.set_num_threads(1)
torch.manual_seed(0)
X, Y = torch.randn(84, 15, dtype=torch.float64), torch.randint(0, 16, (84,))
ROWS = {2: (9, 3), 3: (6, 2, 4)}[RANKS]
EPOCH = [[rows.tolist() for rows in batch.split(ROWS)] for batch in torch.arange(84).split(12)]
ADAMW = partial(torch.optim.AdamW, lr=0.01)
# Rounds of three steps, in two epochs of seven. `train` runs on over an epoch's end.
BY_EPOCH, THROUGHOUT = (3, 6, 7, 10, 13, 14), (3, 6, 9, 12, 14)


class Perceptron(nn.Module):
    """Its parameters lie as `gemmate train` lays them out, in one tensor or in several."""

    def __init__(self, pieces=1):
        super().__init__()
        values = torch.randn(640, dtype=torch.float64, generator=torch.Generator().manual_seed(1))
        values[528:] = 0
        self.pieces = nn.ParameterList(each.clone() for each in (values / 4).chunk(pieces))

    def layers(self):
        first, second = torch.cat(list(self.pieces))[:528].view(33, 16).split([16, 17])
        return [(first[:-1], first[-1:]), (second[:-1], second[-1:])]

    def forward(self, x):
        (first, first_bias), (second, second_bias) = self.layers()
        return torch.tanh(x @ first + first_bias) @ second + second_bias


def loss_of(model, rows, **options):
    device = next(model.parameters()).device
    return cross_entropy(model(X[rows].to(device)), Y[rows].to(device), **options)


def identical(module):
    values = [each.cpu().double().flatten() for each in module.state_dict().values()]
    first, *others = from_all(torch.cat(values))
    return all(torch.equal(first, each) for each in others)


def assert_close(ours, theirs):
    torch.testing.assert_close(ours, theirs, rtol=0, atol=1e-11)


class Loop:
    def __init__(self, module, sampler=None, make_optimizer=ADAMW, **options):
        self.module = module.to(DEVICE)
        self.model = nn.parallel.DistributedDataParallel(self.module, bucket_cap_mb=1e-3)
        self.optimizer = make_optimizer(self.model.parameters())
        self.sampler = sampler or BalancedBatchSampler(84, 12, shares=ROWS, shuffle=False)
        self.balancer = Balancer(self.model, self.optimizer, self.sampler, **options)

    def step(self, rows, gives_count=False):
        self.optimizer.zero_grad()
        if gives_count:
            self.balancer.backward(loss_of(self.model, rows, reduction="sum"), len(rows))
        else:
            loss_of(self.model, rows).backward()
        self.optimizer.step()


def check_train_follows_the_simulation():
    if launcher_job().size != RANKS:
        return
    samples = _core.SampleArrays(X.numpy(), Y.int().numpy())
    data, start = _core.Dataset.of_arrays(samples, samples, 16, False), _core.TrainState()
    given = {"hidden": [16], "activation": "tanh", "precision": "f64", "batch": 12, "lr": 0.01}
    given |= {"epochs": 2, "shuffle": False, "standardize": False}
    for sync, bits in (("step", 16), ("step", 8), ("step", 4), ("3", 32), ("3", 16), ("3", 4)):
        config = settings.train_config(settings.resolve(given | {"sync": sync, "send_bits": bits}))
        config.placement.devices, config.placement.threads = [DEVICE.type], [1]
        config.balance = _core.Balance.parse(",".join(map(str, ROWS)))
        if not start.model.layers:
            start.model = _core.train(launcher_job(), data, config).state.model
            arrays = [[each.detach().numpy() for each in pair] for pair in Perceptron().layers()]
            start.model.layers = [_core.Layer(weight.T, bias) for weight, bias in arrays]
        layers = _core.train(launcher_job(), data, config, start).state.model.layers
        ours = [torch.tensor(each).flatten() for one in layers for each in (one.weight.T, one.bias)]
        rounds = None if sync == "step" else THROUGHOUT
        longer = 12 / math.hypot(*ROWS) if rounds else 1
        adamw = partial(ADAMW, lr=0.01 * longer, weight_decay=0.01 / longer)
        theirs = simulate(Perceptron(), adamw, loss_of, EPOCH * 2, bits, rounds)
        assert_close(torch.cat(ours), theirs[:528])


def check_quantized_gradients_follow_the_simulation():
    for bits in (16, 8, 4):
        loop = Loop(Perceptron(), send_bits=bits)
        for rows in [*loop.sampler, *loop.sampler]:
            loop.step(rows)
        assert_close(flat(loop.module), simulate(Perceptron(), ADAMW, loss_of, EPOCH * 2, bits))


def check_local_steps_follow_the_simulation():
    for bits, max_rows, gives_count in ((32, None, False), (4, 2, False), (8, 2, True)):
        sampler = BalancedBatchSampler(84, 12, shares=ROWS, shuffle=False, max_rows=max_rows)
        loop, own = Loop(Perceptron(5), sampler, sync=3, send_bits=bits), [[]]
        for _ in range(2):
            for rows in sampler:
                with warns(None):
                    loop.step(rows, gives_count)
                own[-1] += rows
                if loop.balancer.last_pass:
                    assert identical(loop.module) == (len(own) in BY_EPOCH)
                    own.append([])
        assert identical(loop.module)
        steps = list(zip(*from_all(own[:-1]), strict=True))
        theirs = simulate(Perceptron(), ADAMW, loss_of, steps, bits, BY_EPOCH)
        assert_close(flat(loop.module), theirs)
        assert "Local steps between averages: 3" in str(loop.balancer.report())


def check_accumulation_and_an_early_average():
    loop = Loop(Perceptron(2), sync=100, send_bits=4)
    batches = list(loop.sampler)[:6]
    for index, rows in enumerate(batches):
        with nullcontext() if index % 2 else loop.model.no_sync():
            (loss_of(loop.model, rows) / 2).backward()
        if index % 2:
            loop.optimizer.step()
            loop.optimizer.zero_grad()
    loop.balancer.average()
    loop.balancer.average()
    steps = [[a + b for a, b in zip(*EPOCH[at : at + 2], strict=True)] for at in (0, 2, 4)]
    assert_close(flat(loop.module), simulate(Perceptron(), ADAMW, loss_of, steps, 4, [3]))


def check_an_epoch_ends_with_an_average_whether_or_not_a_step_follows():
    """The seventh batch is left over from accumulation, or makes a step by itself."""
    pairs = [[a + b for a, b in zip(*EPOCH[at : at + 2], strict=True)] for at in (0, 2, 4)]
    for uses_no_sync, steps in ((True, pairs), (False, pairs), (False, [*pairs, EPOCH[6]])):
        loop = Loop(Perceptron(2), sync=100)
        for number, rows in enumerate(loop.sampler, 1):
            with loop.model.no_sync() if uses_no_sync and number % 2 else nullcontext():
                (loss_of(loop.model, rows) / (2 if number < 7 else 1)).backward()
            if number % 2 == 0 or (number, len(steps)) == (7, 4):
                loop.optimizer.step()
                loop.optimizer.zero_grad()
        assert_close(
            flat(loop.module), simulate(Perceptron(), ADAMW, loss_of, steps, 32, [len(steps)])
        )


def check_an_overflow_in_an_epoch_s_last_step_does_not_put_its_average_off():
    loop, scaler = Loop(Perceptron(), sync=100), torch.amp.GradScaler(DEVICE.type)
    for number, rows in enumerate(loop.sampler, 1):
        loop.optimizer.zero_grad()
        factor = torch.inf if (number, RANK) == (7, 1) else 1
        scaler.scale(loss_of(loop.model, rows) * factor).backward()
        assert number < 7 or identical(loop.module)
        scaler.step(loop.optimizer)
        scaler.update()
    loop.balancer.average()
    assert identical(loop.module)


def check_a_broadcast_keeps_what_rank_0_has_loaded():
    loop = Loop(Perceptron(2), sync=100, send_bits=4)
    own = next(iter(loop.sampler))
    loop.step(own)
    loop.balancer.broadcast()
    assert_close(flat(loop.module), simulate(Perceptron(), ADAMW, loss_of, EPOCH[:1], 4, [1]))
    loop.step(own)
    if RANK == 0:
        loop.module.load_state_dict(Perceptron(2).state_dict())
    loop.balancer.broadcast()
    assert torch.equal(flat(loop.module), flat(Perceptron()))


def check_a_later_balancer_ends_the_round():
    loop = Loop(Perceptron(), sync=100)
    loop.step(next(iter(loop.sampler)))
    assert not identical(loop.module)
    Balancer(loop.model, loop.optimizer, loop.sampler)
    assert identical(loop.module)


def check_error_feedback_survives_several_buckets():
    """With a rate of 0 the gradient is constant, so the mean of its rounded sums closes in."""
    loop = Loop(Perceptron(4), None, partial(torch.optim.SGD, lr=0), send_bits=4)
    alone, sums, own = Perceptron(), [], next(iter(loop.sampler))
    loss_of(alone, list(range(12))).backward()
    for _ in range(40):
        loop.step(own)
        sums.append(torch.cat([each.grad.cpu() for each in loop.module.parameters()]))
    errors = torch.stack(sums) - alone.pieces[0].grad
    assert len(loop.balancer._sums._buckets) > 1
    assert errors.mean(0).norm() < errors[-1].norm() / 10


def check_a_scaler_may_skip_a_step_of_one_rank():
    for options in ({"send_bits": 4}, {"sync": 2, "send_bits": 4}):
        loop = Loop(Perceptron(3).float(), **options)
        scaler = torch.amp.GradScaler(DEVICE.type)
        for number, rows in enumerate(loop.sampler, 1):
            loop.optimizer.zero_grad()
            loss = cross_entropy(loop.model(X[rows].float().to(DEVICE)), Y[rows].to(DEVICE))
            scaler.scale(loss * (1e38 if (number, RANK) == (2, 1) else 1)).backward()
            scaler.unscale_(loop.optimizer)
            assert nn.utils.clip_grad_norm_(loop.model.parameters(), 1) < 100 or number == 2
            scaler.step(loop.optimizer)
            scaler.update()
            from_all(None)  # the script's own collective
        assert "sync" not in options or identical(loop.module)
        assert flat(loop.module).isfinite().all()
        assert (scaler.get_scale() < 2**16) == (RANK == 1 or "sync" not in options)


def check_weights_may_be_loaded_at_any_time():
    """The jump to them is no change to be rounded, even if each rank loads its own."""
    loop = Loop(Perceptron(2), None, partial(torch.optim.SGD, lr=0), sync=100, send_bits=4)
    own, saved = next(iter(loop.sampler)), copy.deepcopy(loop.module.state_dict())
    for shift, is_last in ((5, False), (7, True), (RANK, False)):
        loop.step(own)
        loop.module.load_state_dict({name: each + shift for name, each in saved.items()})
        if not is_last:
            loop.step(own)
        loop.balancer.average()
        mean = sum(map(int.__mul__, ROWS, from_all(shift))) / 12
        assert_close(flat(loop.module), flat(Perceptron()) + mean)


def check_buffers_and_two_optimizers():
    torch.manual_seed(2)
    module = nn.Sequential(nn.Linear(15, 5), nn.BatchNorm1d(5), nn.Linear(5, 16)).double()
    module.register_buffer("mask", torch.full((3,), -torch.inf))
    loop = Loop(module, None, lambda _: ADAMW(module[0].parameters()), sync=2, send_bits=4)
    second = ADAMW(module[1:].parameters())
    with warns("batch norm" if ROWS[RANK] < 8 else None):
        for number, rows in enumerate(loop.sampler, 1):
            second.zero_grad()
            loop.step(rows)
            second.step()
            assert identical(module) == (number in (2, 4, 6, 7))
    assert module[1].num_batches_tracked == 7
    module[1].running_mean.fill_(RANK + 3)  # as if each had loaded its own
    loop.balancer.broadcast()
    assert module[1].running_mean.tolist() == [3] * 5


def check_local_steps_balance_and_follow_the_link():
    sampler = BalancedBatchSampler(84, 12, min_rows=1)
    loop, seen = Loop(Perceptron(), sampler, sync="local"), []

    def work(_, __, output):
        clock.seconds += len(output) * (0.02 if RANK == 1 else 0.002)

    with own_clock() as clock, loop.module.register_forward_hook(work):
        for _ in range(3):
            for rows in sampler:
                loop.step(rows)
                seen += rows
    assert sorted(row for each in from_all(seen) for row in each) == sorted([*range(84)] * 3)
    assert sampler.rows[1] < sampler.rows[0]
    assert len(set(from_all(loop.balancer.report().local_steps))) == 1
    assert identical(loop.module)


def check_a_slow_link_is_named():
    def slow_sum(tensor):
        time.sleep(0.15)
        return stock(tensor)

    loop = Loop(Perceptron())
    stock = loop.balancer._link.sum
    words = 'sync="local", send_bits=4' if RANK == 0 else None
    with patch.object(loop.balancer._link, "sum", slow_sum), warns(words):
        for rows in loop.sampler:
            loop.step(rows)
    assert "The link is the limit" in str(loop.balancer.report())


def check_mistakes():
    for words, options in {
        "not 'often'": {"sync": "often"},
        "not '0'": {"sync": 0},
        "not 2": {"send_bits": 2},
        "disagree on sync": {"sync": 1 + RANK},
    }.items():
        assert refused(words, partial(Loop, Perceptron(), **options))
    loop = Loop(Perceptron(), sync=2)

    def step_in_join():
        with loop.model.join():
            loop.step([0])

    assert refused("join()", step_in_join)
    sharded = partial(ZeroRedundancyOptimizer, optimizer_class=torch.optim.SGD)
    for name, make in (("ZeroRedundancyOptimizer", sharded), ("LBFGS", torch.optim.LBFGS)):
        assert refused(name, partial(Loop(Perceptron(5), None, make, sync=2).step, [0]))


run_checks(globals())
