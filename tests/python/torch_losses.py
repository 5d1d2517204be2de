"""torch_losses.py DEVICE: a rank of plain loops, whose weights must be those of one process."""

import copy
import io
import sys
import threading
from contextlib import nullcontext
from functools import partial
from itertools import islice
from unittest.mock import patch

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.nn.functional import all_reduce
from torch.nn.functional import cross_entropy
from torch.nn.parallel import DistributedDataParallel
from torch.utils import data

import gemmate.torch
from gemmate.torch import BalancedBatchSampler, Balancer, links
from gemmate.torch.replica import Replica
from torch_checks import from_all, own_clock, refused, run_checks, warns

gemmate.torch.init_process_group()
RANK, RANKS = dist.get_rank(), dist.get_world_size()
DEVICE = torch.device(sys.argv[1] if RANK == 0 else "cpu")
SHARES, LIMITS = (7, 2, 3)[:RANKS], (2, 5, 2)[:RANKS]
torch.set_default_dtype(torch.float64)
torch.manual_seed(0)
X, Y = torch.randn(53, 5, 3), torch.randint(0, 4, (53, 5))
MASKED = Y.masked_fill(torch.arange(5) < torch.randint(0, 6, (53, 1)), -100)
LAST_KEPT = torch.cat([MASKED[:, :-1], Y[:, -1:]], 1)
CLASS_WEIGHTS = torch.tensor([1.0, 9, 2, 0.5])


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(1)
        self.first, self.last = nn.Linear(3, 6), nn.Linear(6, 4)
        self.total = None

    def forward(self, x, labels=None):
        hidden = self.first(x).tanh()
        if self.total:  # as batch norm over all ranks does
            hidden = hidden - self.total(hidden.sum(0)) / 12
        logits = self.last(hidden)
        return logits if labels is None else {"logits": logits, "loss": mean(logits, labels)}


def mean(logits, labels, **options):
    return cross_entropy(logits.flatten(0, 1), labels.flatten().to(logits.device), **options)


def masked_sum(model, rows):
    labels = MASKED[rows]
    return mean(model(X[rows]), labels, reduction="sum"), (labels != -100).sum()


def weighted_sum(model, rows):
    logits = model(X[rows])
    weights = CLASS_WEIGHTS.to(logits.device)
    return mean(logits, Y[rows], weight=weights, reduction="sum"), CLASS_WEIGHTS[Y[rows]].sum()


def row_mean(model, rows):
    return mean(model(X[rows]), Y[rows])


def own_mean(model, rows):
    return model(X[rows], MASKED[rows])["loss"]


def joined(lists):
    return [row for rows in lists for row in rows]


def new_optimizer(model):
    return torch.optim.SGD(model.parameters(), 0.5, momentum=0.5, weight_decay=0.01)


class Job:
    """Records the global batches that it trains on, and then repeats them in one process."""

    def __init__(self, sampler, total=None, **options):
        self.alone, module = Network(), Network().to(DEVICE)
        module.total, self.alone.total = total, total and (lambda each: each)
        ids = [DEVICE] if DEVICE.type == "cuda" else None
        self.model = DistributedDataParallel(module, ids, bucket_cap_mb=1e-4)
        self.optimizer, self.reference = new_optimizer(self.model), new_optimizer(self.alone)
        self.sampler = sampler
        self.balancer = Balancer(self.model, self.optimizer, sampler, **options)
        self.passes = []

    def train(self, loss_of, loader=None, accumulate=1, no_sync=True, zero_late=False):
        """Returns the samples of each step."""
        steps, batches = [[]], 0
        for rows in self.sampler if loader is None else loader:
            rows = list(map(int, rows))
            is_early = (batches + 1) % accumulate != 0
            with self.model.no_sync() if is_early and no_sync else nullcontext():
                loss = loss_of(self.model, rows)
                if zero_late:
                    self.optimizer.zero_grad()
                if isinstance(loss, tuple):
                    self.balancer.backward(*loss)
                else:
                    (loss / accumulate).backward()
            steps[-1] += rows
            self.passes.append(len(rows))
            if not is_early:  # unguarded, as in a loop that knows nothing of passes
                nn.utils.clip_grad_norm_(self.model.parameters(), 0.2)
                self.optimizer.step()
                if not zero_late:
                    self.optimizer.zero_grad()
            batches += self.balancer.last_pass
            if self.balancer.last_pass and not is_early:
                steps.append([])
        self.optimizer.zero_grad()
        return [joined(each) for each in zip(*from_all(steps[:-1]), strict=True)]

    def check(self, loss_of, *args, **options):
        steps = self.train(loss_of, *args, **options)
        assert steps
        for rows in steps:
            self.reference.zero_grad()
            loss = loss_of(self.alone, rows)
            (loss[0] / loss[1] if isinstance(loss, tuple) else loss).backward()
            nn.utils.clip_grad_norm_(self.alone.parameters(), 0.2)
            self.reference.step()
        for ours, theirs in zip(self.model.parameters(), self.alone.parameters(), strict=True):
            torch.testing.assert_close(ours.cpu(), theirs, rtol=0, atol=1e-12)
        return steps


def uneven(source=53, batch=12, **options):
    return BalancedBatchSampler(source, batch, shares=SHARES, **options)


def check_sums_over_counts_are_exact():
    for loss_of in (masked_sum, weighted_sum):
        with warns(None):
            job = Job(uneven())
            job.check(loss_of)
            job.check(loss_of, accumulate=2)
            job.check(loss_of, accumulate=2, no_sync=False)


def check_a_mean_that_the_model_takes_is_exact():
    with warns(None):
        job = Job(uneven(), count_rows=lambda x, labels: labels.numel())
        job.check(own_mean)
        job.check(own_mean, accumulate=2)


def check_passes_keep_the_limits_and_the_result():
    for loss_of in (masked_sum, row_mean, own_mean):
        job = Job(uneven(49, max_rows=LIMITS))
        assert sorted(joined(job.check(loss_of))) == list(range(49))
        job.check(loss_of, zero_late=True)
        job.check(loss_of, accumulate=2)
        job.check(loss_of, data.DataLoader(range(49), batch_sampler=job.sampler, num_workers=RANK))
        assert max(job.passes) <= LIMITS[RANK]
        assert len(set(from_all(len(job.passes)))) > 1


def check_a_scheduler_that_steps_with_each_pass_is_refused():
    job = Job(uneven(max_rows=1))
    scheduler = torch.optim.lr_scheduler.ExponentialLR(job.optimizer, 0.9)

    def stepping():
        for rows in job.sampler:
            yield rows
            scheduler.step()

    assert refused("last_pass", lambda: job.train(row_mean, stepping()))


def check_a_backward_pass_that_crosses_ranks_is_exact():
    def with_penalty(model, rows):
        return row_mean(model, rows) + sum(each.square().sum() for each in model.parameters()) / 9

    for loss_of in (masked_sum, row_mean, own_mean, with_penalty):
        job = Job(uneven(), total=all_reduce)
        job.check(loss_of)
    job = Job(uneven(48, max_rows=LIMITS), total=all_reduce)
    job.train(masked_sum)
    assert len(set(from_all(len(job.passes)))) == 1
    assert max(job.passes) <= LIMITS[RANK]
    job = Job(uneven(max_rows="auto"), total=all_reduce)
    assert refused("collectives", lambda: job.train(row_mean))


def contrastive(model, rows):
    logits = model(X[rows])
    total = all_reduce if isinstance(model, DistributedDataParallel) else lambda each: each
    centred = logits - total(logits.sum(0)) / 12
    return mean(centred, Y[rows], reduction="sum"), 5 * len(rows)


def check_a_loss_that_crosses_ranks_is_exact():
    Job(uneven()).check(contrastive)
    Job(uneven()).check(lambda *given: torch.div(*contrastive(*given)))


def outside(labels, **options):
    return lambda model, rows: mean(model(X[rows]), labels[rows], **options)


def per_row_mean(model, rows):
    logits = model(X[rows])
    losses = [mean(logits[i : i + 1], LAST_KEPT[row][None]) for i, row in enumerate(rows)]
    return sum(losses) / len(rows)


def sum_a_row(model, rows):
    return outside(LAST_KEPT)(model, rows) * ((LAST_KEPT[rows] >= 0).sum() / len(rows))


def check_plain_backward_is_exact_or_says_that_it_cannot_be():
    def weighted(model, rows):
        logits = model(X[rows])
        return mean(logits, MASKED[rows], weight=CLASS_WEIGHTS.to(logits.device)).mean() * 3

    def squares(model, rows):
        return model(X[rows]).square()

    for loss_of in (
        outside(MASKED),
        outside(MASKED, label_smoothing=0.1),
        weighted,
        lambda *given: squares(*given).mean(),
        lambda *given: squares(*given).mean(0).mean(),
        lambda model, rows: (squares(model, rows).sum(0) / len(rows)).mean(),
        lambda model, rows: squares(model, rows).sum() / 7 / len(rows),
        lambda *given: torch.div(*masked_sum(*given)),
        lambda *given: squares(*given).mean() + 0 * outside(MASKED)(*given),
        lambda *given: torch.stack([outside(MASKED)(*given), own_mean(*given)]).mean(),
        lambda *given: 1 - squares(*given).mean(),
        per_row_mean,
        sum_a_row,
    ):
        with warns(None):
            Job(uneven(48)).check(loss_of)
    with warns(None):
        Job(uneven(48)).check(sum_a_row, accumulate=2)
        Job(uneven(48, max_rows=LIMITS)).check(sum_a_row)
    for words, loss_of in (
        ("different counts", lambda *given: outside(MASKED)(*given) + outside(Y)(*given)),
        ("masked", lambda model, rows: squares(model, rows)[MASKED[rows] >= 0].mean()),
        ("gradient is wrong", outside(Y, reduction="sum")),
        ("nonlinear", lambda *given: squares(*given).mean().sqrt()),
        ("nonlinear", lambda *given: 1 - squares(*given)[:, 0].sum() / squares(*given).sum()),
        ("different counts", lambda *given: outside(MASKED)(*given) + squares(*given).mean()),
    ):
        with warns(words):
            Job(uneven()).train(loss_of)


def check_join_weighs_the_rows_that_were_given():
    job, steps = Job(uneven(48), broadcast_every=1), []
    with job.model.join():
        for rows in islice(job.sampler, 2 if RANK == 1 else None):
            job.optimizer.zero_grad()
            row_mean(job.model, rows).backward()
            job.optimizer.step()
            steps.append(rows)
    everyones = from_all(steps)
    for step in range(4):
        job.reference.zero_grad()
        rows = [row for each in everyones if step < len(each) for row in each[step]]
        row_mean(job.alone, rows).backward()
        job.reference.step()
    torch.testing.assert_close(job.model.module.last.weight.cpu(), job.alone.last.weight)


def check_auto_leaves_no_trace():
    job = Job(uneven(max_rows="auto"))
    assert job.sampler.max_rows is None
    job.check(masked_sum)
    assert min(job.sampler.max_rows) >= 12

    module = nn.Sequential(nn.Flatten(), nn.BatchNorm1d(15), nn.Dropout(), nn.Linear(15, 2))
    model, twin = DistributedDataParallel(module.to(DEVICE)), copy.deepcopy(module)
    sampler = BalancedBatchSampler(X, 12, max_rows="auto")
    Balancer(model, new_optimizer(model), sampler)
    x, outputs = X[next(iter(sampler))].to(DEVICE), []
    for each in (model, twin):
        torch.manual_seed(5)
        outputs.append(each(x))
    assert sampler._own_limit
    assert torch.equal(*outputs)
    assert all(map(torch.equal, module.state_dict().values(), twin.state_dict().values()))
    assert all(each.grad is None for each in module.parameters())


class Stream(data.IterableDataset):
    def __init__(self, first=0):
        self.first = first

    def __iter__(self):
        return iter((self.first + torch.randperm(40)).tolist())


def check_any_source_of_data():
    weighted = data.WeightedRandomSampler([1] * 10 + [0] * 43, 40)
    torch.manual_seed(RANK)
    steps = Job(uneven(weighted)).check(masked_sum)
    assert ([len(each) for each in steps], max(map(max, steps))) == ([12, 12, 12, 4], 9)

    batches = [list(range(20, 31)), [9, 7, 5, 3, 1], list(range(40, 50))]
    assert Job(uneven(data.BatchSampler(range(23), 9, False), None)).check(row_mean)[1][0] == 9
    assert Job(uneven(dict.fromkeys(map(tuple, batches)).keys(), None)).check(row_mean) == batches

    job = Job(uneven(Stream(), max_rows=LIMITS))
    loader = data.DataLoader(job.sampler.dataset, batch_sampler=job.sampler)
    first, second = (joined(job.check(masked_sum, loader)) for _ in range(2))
    assert sorted(first) == sorted(second) == list(range(40))
    assert first != second

    for source in (Stream(RANK), data.SubsetRandomSampler(range(RANK, 24 + RANK))):
        job = Job(uneven(source, shuffle=False))
        assert refused("different global batches", partial(job.train, row_mean))
    assert refused("split the data", lambda: uneven(data.DistributedSampler(X)))


def check_a_budget_of_tokens():
    lengths = torch.randint(1, 10, (53,), generator=torch.Generator().manual_seed(2)).tolist()
    sampler = BalancedBatchSampler(X, lengths=lengths, batch_tokens=80, shares=SHARES)
    expected, own = len(sampler), [sum(lengths[row] for row in rows) for rows in sampler]
    steps = Job(sampler).check(masked_sum)
    assert (len(steps), sorted(joined(steps))) == (expected, list(range(53)))
    for rows, tokens in zip(steps[:-1], own, strict=False):
        total = sum(lengths[row] for row in rows)
        assert 70 < total <= 80
        assert abs(tokens - total * SHARES[RANK] / sum(SHARES)) <= 9


def check_a_state_resumes_in_the_middle_of_an_epoch():
    whole = Job(uneven(seed=4))
    expected = whole.train(masked_sum) + whole.train(masked_sum) + whole.train(masked_sum)
    job = Job(uneven(seed=4))
    loader = data.DataLoader(range(53), batch_sampler=job.sampler, num_workers=RANK)
    steps = job.check(masked_sum, loader) + job.check(masked_sum, islice(loader, 2))
    state = job.sampler.state_dict()
    assert from_all(state) == [state] * RANKS
    job.sampler = BalancedBatchSampler(53, 12, min_rows=1, max_rows=3)
    job.sampler.load_state_dict(state | {"rows": [3, 3, 3, 3]})  # as from four ranks
    job.sampler.set_epoch(1)
    job.balancer = Balancer(job.model, job.optimizer, job.sampler)
    steps += job.check(masked_sum) + job.check(masked_sum)
    assert list(map(sorted, steps)) == list(map(sorted, expected))
    assert refused("middle of 53", lambda: uneven(50).load_state_dict(state))


def check_a_batch_that_is_used_twice_counts_once():
    def twice(loader):
        return (rows for rows in islice(loader, 2) for _ in range(2))

    job = Job(uneven())
    job.check(row_mean, twice(data.DataLoader(range(53), batch_sampler=job.sampler, num_workers=1)))
    assert job.sampler.state_dict()["samples"] == 24
    job = Job(uneven(max_rows=1))
    assert refused("one backward pass", lambda: job.train(row_mean, twice(job.sampler)))


def check_habits_of_plain_ddp():
    job = Job(uneven(), broadcast_every=1)
    job.check(row_mean)
    for model in (job.model, job.model.module):
        torch.save(model, file := io.BytesIO())
        for twin in (
            copy.deepcopy(model),
            torch.load(io.BytesIO(file.getvalue()), weights_only=False),
        ):
            assert torch.equal(twin(X.to(DEVICE)), job.model.module(X.to(DEVICE)))
    assert b"gemmate" not in file.getvalue()

    job.optimizer, job.reference = new_optimizer(job.model), new_optimizer(job.alone)
    with torch.no_grad():
        job.model.module.last.bias += RANK * 1e-14
    job.check(row_mean)
    assert all(map(partial(torch.equal, bias := job.model.module.last.bias.cpu()), from_all(bias)))

    job.sampler = uneven(batch=20)
    job.balancer = Balancer(job.model, job.optimizer, job.sampler)
    assert len(job.check(row_mean)) == 3


def check_looks_at_the_data_and_pauses_leave_the_split_alone():
    job = Job(BalancedBatchSampler(53, 12, initial_shares=SHARES))
    assert job.sampler.rows[0] > job.sampler.rows[1]
    loader = data.DataLoader(range(53), batch_sampler=job.sampler)

    def slow_on_rank_0(model, rows):
        if model is job.model:
            clock.seconds += len(rows) * (0.02 if RANK == 0 else 0.002)
        return masked_sum(model, rows)

    def with_looks():
        for step, rows in enumerate(loader):
            clock.seconds += 60 * (RANK == 1 and step == 0)  # as for validation
            if RANK == 0:
                kept = iter(loader)
                next(kept), list(loader)
            yield rows

    def reduce_when_all_are_ready(*args):
        # Only for the last bucket: an earlier one's thread would move the backward pass's clock.
        if not threading.current_thread().name.startswith(job.balancer._worker._thread_name_prefix):
            clock.seconds = max(links.gather(clock.seconds))
        reduce(*args)

    reduce = Replica._reduce
    with own_clock() as clock, patch.object(Replica, "_reduce", reduce_when_all_are_ready):
        for _ in range(3):
            assert sorted(joined(job.check(slow_on_rank_0, with_looks()))) == list(range(53))
    assert job.sampler.rows == [2, *[10 // (RANKS - 1)] * (RANKS - 1)]
    assert job.sampler.state_dict()["epoch"] == 3
    report = job.balancer.report()
    assert [each.rank for each in report.ranks] == list(range(RANKS))
    assert report.ranks[1].wait_s > 0
    assert f"Means over {report.steps} steps" in str(report)


def check_batch_norm_with_few_rows_warns():
    model = DistributedDataParallel(nn.BatchNorm1d(5).to(DEVICE))
    sampler = BalancedBatchSampler(53, 24, shares=(1, 0, 0)[:RANKS], min_rows=2)
    Balancer(model, new_optimizer(model), sampler)
    with warns("only 2 rows" if RANK else None):
        model(X[next(iter(sampler))].to(DEVICE)).mean().backward()


def check_mistakes():
    assert refused("one a rank", lambda: uneven(max_rows=(1, 2, 3, 4)))
    assert refused("whole numbers", lambda: uneven(max_rows="lots"))
    assert refused("less than min_rows", lambda: uneven(max_rows=1, min_rows=2))
    assert refused("one epoch", lambda: uneven(row for row in range(53)))
    assert refused("give lengths", lambda: uneven(batch_tokens=9))
    job = Job(uneven())
    assert refused("must follow", lambda: job.balancer.backward(torch.ones(()), 1))
    with job.model.no_sync():
        job.balancer.backward(*masked_sum(job.model, [1]))
        assert refused("mixes", row_mean(job.model, [0]).backward)


run_checks(globals())
