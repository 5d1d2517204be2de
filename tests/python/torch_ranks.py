"""torch_ranks.py DEVICE,DEVICE [then-fail]: one of two ranks that try gemmate.torch."""

import copy
import os
import sys
import time
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.functional import cross_entropy
from torch.utils.data import DataLoader, TensorDataset

import gemmate.torch
from gemmate.torch import BalancedBatchSampler, Balancer
from torch_checks import from_all, refused, run_checks

gemmate.torch.init_process_group()
RANK = dist.get_rank()
DEVICE = torch.device(sys.argv[1].split(",")[RANK])
torch.set_num_threads(1)
torch.manual_seed(0)
X, Y = torch.randn(403, 1, 6, 6, dtype=torch.float64), torch.randint(0, 3, (403,))


def network(*more):
    torch.manual_seed(1)
    layers = [nn.Conv2d(1, 4, 3), nn.Tanh(), nn.Conv2d(4, 4, 3), nn.Flatten(), *more]
    return nn.Sequential(*layers, nn.Linear(16, 3)).double()


def gradient(module):
    return torch.cat([each.grad.flatten().cpu() for each in module.parameters()])


class Trial:
    """A model with two buckets, whose gradients are compared with one process's."""

    def __init__(self, sampler, module=None, **options):
        self.module = (module or network()).to(DEVICE)
        self.model = nn.parallel.DistributedDataParallel(self.module, bucket_cap_mb=1e-3)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.balancer = Balancer(self.model, self.optimizer, sampler, **options)

    def backward(self, batches, no_sync=True, pause_s=0):
        self.optimizer.zero_grad()
        for index, rows in enumerate(batches, 1):
            with self.model.no_sync() if no_sync and index < len(batches) else nullcontext():
                loss = cross_entropy(self.model(X[rows].to(DEVICE)), Y[rows].to(DEVICE))
                time.sleep(pause_s)
                (loss / len(batches)).backward()

    def check_step(self, *batches, **options):
        """Returns the samples of all ranks."""
        self.backward(batches, **options)
        all_batches, gradients = zip(*from_all((batches, gradient(self.module))), strict=True)
        everyones = [row for rank in all_batches for rows in rank for row in rows]
        alone = copy.deepcopy(self.module).cpu()
        alone.zero_grad()
        cross_entropy(alone(X[everyones]), Y[everyones]).backward()
        torch.testing.assert_close(gradient(self.module), gradient(alone), rtol=0, atol=1e-13)
        assert torch.equal(*gradients)
        self.optimizer.step()
        return everyones


def check_seven_and_one_give_the_gradient_of_eight():
    sampler = BalancedBatchSampler(29, 8, shares=(7, 1), shuffle=False)
    trial = Trial(sampler)
    assert [len(rows) for rows in sampler] == [[7, 7, 7, 4], [1, 1, 1, 1]][RANK]
    assert [row for rows in sampler for row in trial.check_step(rows)] == list(range(29))
    assert trial.balancer._worker._threads  # so a bucket was reduced beside the backward pass
    by_torchrun = "TORCHELASTIC_RUN_ID" in os.environ
    assert (trial.balancer.route == dist.get_backend()) == by_torchrun


def check_accumulation():
    sampler = BalancedBatchSampler(29, 8, shares=(5, 3))
    trial, batches = Trial(sampler), list(sampler)
    trial.check_step(*batches[:2], no_sync=False)
    trial.check_step(*batches)
    trial.check_step(*reversed(batches))
    with trial.model.no_sync():  # thrown away, as at the end of an epoch
        trial.model(X[batches[3]].to(DEVICE)).sum().backward()
    trial.check_step(batches[0])


def check_rows_counted_by_the_caller():
    sampler = BalancedBatchSampler(29, 8)
    trial = Trial(sampler, count_rows=len)
    trial.check_step([[0, 1, 2], []][RANK])
    trial.check_step([[0], [1, 2, 3]][RANK], [[4, 5], []][RANK], [[6], [7, 8]][RANK])
    assert refused("count_rows", lambda: Trial(sampler).backward([[0, 1, 2]]))


def check_the_split_follows_the_speed_under_unequal_prefetching():
    sampler = BalancedBatchSampler(len(X), 16)
    workers = {"num_workers": 1, "prefetch_factor": 5} if RANK == 0 else {}
    loader = DataLoader(TensorDataset(torch.arange(len(X))), batch_sampler=sampler, **workers)
    trial, orders = Trial(sampler), []
    if RANK == 0:
        next(iter(loader))  # a look at the data must not put the ranks out of step
    for slow_rank in (1, 0):
        orders.append([])
        for (rows,) in loader:
            pause_s = len(rows) * (0.008 if slow_rank == RANK else 0.001)
            orders[-1] += trial.check_step(rows.tolist(), pause_s=pause_s)
        assert sorted(orders[-1]) == list(range(len(X)))
        assert sampler.rows[slow_rank] < sampler.rows[1 - slow_rank]
    assert orders[0] != orders[1]


def check_every_rank_has_rows_in_every_batch():
    for samples in range(4, 27):
        sampler = BalancedBatchSampler(samples, 8, seed=samples)
        batches = from_all(list(sampler))
        assert len(batches[0]) == len(batches[1]) == len(sampler)
        assert min(len(rows) for rank in batches for rows in rank) >= 2
        assert sorted(row for rank in batches for rows in rank for row in rows) == [*range(samples)]
    assert [len(rows) for rows in BalancedBatchSampler(23, 8, drop_last=True)] == [4, 4]


def check_weights_that_a_file_left_unaligned_are_broadcast():
    module = network()
    bias = module[-1].bias
    mapped = torch.frombuffer(bytearray(bias.nbytes + 1), dtype=bias.dtype, offset=1)
    bias.data = mapped.copy_(bias.detach())
    sampler = BalancedBatchSampler(29, 8)
    trial = Trial(sampler, module, broadcast_every=1)
    trial.backward([next(iter(sampler))])
    bias.data += RANK
    trial.optimizer.step()
    assert torch.equal(*from_all(bias.detach().cpu().clone()))


def check_replicas_are_identical_after_each_broadcast():
    sampler = BalancedBatchSampler(50, 8)
    module = network(nn.BatchNorm1d(16))
    module[2].to(memory_format=torch.channels_last)
    trial = Trial(sampler, module, broadcast_every=3)
    for step, rows in enumerate(sampler, 1):
        trial.backward([rows])
        with torch.no_grad():
            for each in module.parameters():
                each += RANK * 1e-9
        trial.optimizer.step()
        weights = torch.cat([each.detach().flatten().cpu() for each in module.parameters()])
        assert torch.equal(*from_all(weights)) == (step % 3 == 0)


def check_mistakes():
    assert refused("one a rank", lambda: BalancedBatchSampler(9, 8, shares=(1, 2, 3)))
    assert refused("shares", lambda: BalancedBatchSampler(9, 8, shares=(1, -2)))
    assert refused("2 ranks", lambda: BalancedBatchSampler(9, 1))
    assert refused("too few", lambda: BalancedBatchSampler(1, 8))
    assert refused("disagree", lambda: Trial(BalancedBatchSampler(9, 8, seed=RANK)))
    sampler = BalancedBatchSampler(16, 8)
    sampler.set_epoch(RANK)
    assert refused("set_epoch", lambda: Trial(sampler).backward([next(iter(sampler))]))


run_checks(globals())
dist.destroy_process_group()
if sys.argv[2:] == ["then-fail"]:
    if RANK == 1:
        raise KeyError("a mistake in the script")
    time.sleep(600)
