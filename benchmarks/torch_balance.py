"""A convolutional network under plain DDP and under gemmate.torch, on two unequal ranks.

    mpirun -n 2 --bind-to none python benchmarks/torch_balance.py MNIST_FOLDER [--devices cuda,cpu]

With two CPU ranks, each has one core, and a busy loop takes half of the second's. With a GPU rank,
the CPU rank has the other cores. The contenders take turns, an epoch each, after one to warm up.
"""

import argparse
import os
import statistics
import subprocess
import sys
import time
from contextlib import ExitStack
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gemmate.torch
from gemmate import _core


def from_all(value: Any) -> list[Any]:
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


class Contender:
    def __init__(self, dataset: TensorDataset, batch: int, device: str, balanced: bool) -> None:
        torch.manual_seed(0)
        network = nn.Sequential(
            *(nn.Conv2d(1, 16, 3), nn.ReLU(), nn.Conv2d(16, 32, 3), nn.ReLU(), nn.MaxPool2d(2)),
            *(nn.Flatten(), nn.Linear(4608, 64), nn.ReLU(), nn.Linear(64, 10)),
        )
        self.device = device
        self.model = nn.parallel.DistributedDataParallel(network.to(device))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.rates: list[float] = []
        self.sampler: Any
        if balanced:
            self.sampler = gemmate.torch.BalancedBatchSampler(dataset, batch)
            self.loader = DataLoader(dataset, batch_sampler=self.sampler)
            self.balancer = gemmate.torch.Balancer(
                self.model, self.optimizer, self.sampler, broadcast_every=len(self.sampler)
            )
        else:
            self.sampler = DistributedSampler(dataset)
            self.loader = DataLoader(dataset, batch // 2, sampler=self.sampler)

    def run_epoch(self, epoch: int) -> None:
        self.sampler.set_epoch(epoch)
        seen = []
        dist.barrier()
        start = time.perf_counter()
        for x, y, numbers in self.loader:
            self.optimizer.zero_grad()
            loss = nn.functional.cross_entropy(self.model(x.to(self.device)), y.to(self.device))
            loss.backward()
            self.optimizer.step()
            seen.append(numbers)
        self.loss = loss.item()
        seconds = max(from_all(time.perf_counter() - start))
        visited = torch.cat(from_all(torch.cat(seen))).sort().values
        if not torch.equal(visited, self.loader.dataset.tensors[2]):
            raise SystemExit("an epoch did not hold each sample once")
        self.rates.append(len(visited) / seconds)

    def replicas_are_identical(self) -> bool:
        weights = nn.utils.parameters_to_vector(self.model.parameters())
        return torch.equal(*from_all(weights.detach().cpu()))


def take_cores(devices: list[str], cleanup: ExitStack) -> None:
    cores, rank = sorted(os.sched_getaffinity(0)), dist.get_rank()
    on_cpus = devices == ["cpu", "cpu"]
    mine = cores[rank : rank + 1] if on_cpus else cores[2:] if devices[rank] == "cpu" else cores[:2]
    for thread in os.listdir("/proc/self/task"):  # noqa: PTH208
        os.sched_setaffinity(int(thread), mine)
    torch.set_num_threads(len(mine) if devices[rank] == "cpu" else 1)
    if on_cpus and rank == 1:
        cleanup.callback(subprocess.Popen([sys.executable, "-c", "while True: pass"]).kill)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data")
    parser.add_argument("--devices", default="cpu,cpu")
    parser.add_argument("--samples", type=int, default=3000, help="in an epoch")
    parser.add_argument("--batch", type=int, default=256)
    parser.add_argument("--epochs", type=int, default=3)
    flags = parser.parse_args()
    train = _core.load_idx_folder(flags.data).train
    x = torch.tensor(train.features[: flags.samples]).reshape(-1, 1, 28, 28) / 127.5 - 1
    dataset = TensorDataset(x, torch.tensor(train.labels[: len(x)]).long(), torch.arange(len(x)))

    gemmate.torch.init_process_group()
    devices = flags.devices.split(",")
    plain, ours = (
        Contender(dataset, flags.batch, devices[dist.get_rank()], balanced)
        for balanced in (False, True)
    )
    with ExitStack() as cleanup:
        take_cores(devices, cleanup)
        for epoch in range(flags.epochs + 1):
            plain.run_epoch(epoch)
            ours.run_epoch(epoch)
            identical = [each.replicas_are_identical() for each in (plain, ours)]
            if dist.get_rank() == 0:
                print(
                    f"epoch {epoch}: plain {plain.rates[-1]:,.0f} samples/s, balanced "
                    f"{ours.rates[-1]:,.0f} with rows {ours.sampler.rows}; losses {plain.loss:.3f} "
                    f"and {ours.loss:.3f}; identical replicas {identical[0]} and {identical[1]}",
                    flush=True,
                )
    theirs, mine = (statistics.median(each.rates[1:]) for each in (plain, ours))
    if dist.get_rank() == 0:
        route = ours.balancer.route
        print(f"plain {theirs:,.0f}, balanced {mine:,.0f} by {route}: {mine / theirs:.2f} times")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
