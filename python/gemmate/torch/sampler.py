"""The batch sampler."""

from collections.abc import Iterator, Sequence, Sized

import numpy as np
import torch.distributed as dist

from gemmate import _core
from gemmate._core import InputError
from gemmate.torch.joining import require_process_group
from gemmate.torch.splits import Splits


class BalancedBatchSampler:
    """A DataLoader's `batch_sampler`: gives this rank its part of each global batch.

    The parts follow each rank's speed once a Balancer has this sampler. The global batches depend
    on the seed and the epoch alone, and hold each sample once an epoch.

    dataset: the data set, or its length.
    batch_size: of all ranks together.
    shares: one number a rank, such as (7, 1), fixes the split.
    min_rows: the least that a rank gets. By default 2, which batch norm needs; 1 with `shares` or
        a batch too small for that. A last batch too small for this joins the one before it.
    """

    def __init__(
        self,
        dataset: Sized | int,
        batch_size: int,
        *,
        shuffle: bool = True,
        seed: int = 0,
        drop_last: bool = False,
        shares: Sequence[float] | None = None,
        min_rows: int | None = None,
    ) -> None:
        require_process_group()
        self._rank, ranks = dist.get_rank(), dist.get_world_size()
        samples = len(dataset) if isinstance(dataset, Sized) else dataset
        if shares is not None and len(shares) != ranks:
            raise InputError(f"shares has {len(shares)} numbers for {ranks} ranks; give one a rank")
        if min_rows is None:
            min_rows = 2 if shares is None and min(batch_size, samples) >= 2 * ranks else 1
        weights = [1] * ranks if shares is None else list(shares)
        balancer = _core.BatchBalancer(batch_size, weights, min_rows)
        if samples < (batch_size if drop_last else ranks * min_rows):
            raise InputError(f"{samples} samples are too few for a batch on {ranks} ranks")

        batches, left_over = divmod(samples, batch_size)
        self._batches = batches + (left_over >= ranks * min_rows and not drop_last)
        self._end = batches * batch_size if drop_last else samples
        self._samples, self._batch_size, self._min_rows = samples, batch_size, min_rows
        self._seed = seed % 2**64 if shuffle else None
        self._splits = Splits(balancer, fixed=shares is not None)
        self._sizes_given: set[int] = set()
        self._settings = {
            "samples": samples,
            "batch_size": batch_size,
            "seed": self._seed,
            "drop_last": drop_last,
            "shares": None if shares is None else balancer.rows,
            "min_rows": min_rows,
        }

    @property
    def rows(self) -> list[int]:
        """Each rank's rows of a full batch, from the batches that are not yet prefetched."""
        return self._splits.balancer.rows

    def set_epoch(self, epoch: int) -> None:
        """Sets the next pass's order. Without this, a pass after training is the next epoch."""
        self._splits.set_epoch(epoch)

    def __len__(self) -> int:
        return self._batches

    def __iter__(self) -> Iterator[list[int]]:
        epoch, splits = self._splits.start_pass()
        order = np.arange(self._samples)
        if self._seed is not None:
            # RandomState gives the same order in every version of NumPy.
            np.random.RandomState([*divmod(self._seed, 2**32), epoch]).shuffle(order)
        for index, split in zip(range(self._batches), splits, strict=False):
            first = index * self._batch_size
            size = self._batch_size if index + 1 < self._batches else self._end - first
            rows = _core.split_rows(size, split, self._min_rows)
            first += sum(rows[: self._rank])
            self._sizes_given.add(rows[self._rank])
            yield order[first : first + rows[self._rank]].tolist()
