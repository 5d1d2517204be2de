"""PyTorch's ways to get shuffled, shifted and standardised batches onto the device."""

import random
from collections.abc import Iterator
from itertools import chain, repeat

import torch
from torch import Tensor
from torch.utils.data import DataLoader, Dataset

from . import session

Batch = tuple[Tensor, Tensor]


class _OneByOne(Dataset):
    def __init__(self, windows: Tensor, labels: Tensor) -> None:
        self._windows, self._labels = windows, labels
        self._moves = windows.shape[1] if windows.ndim > 2 else 0

    def __len__(self) -> int:
        return len(self._labels)

    def __getitem__(self, row: int) -> Batch:
        if not self._moves:
            return self._windows[row], self._labels[row]
        down, right = random.randrange(self._moves), random.randrange(self._moves)
        return self._windows[row, down, right], self._labels[row]


class Loading:
    """Padding, and where it helps standardising, is done once beforehand and is not timed.

    A sample's label is its row, which costs the same and lets a batch be checked.
    """

    def __init__(self, folder: str, batch: int, shift: int, width: int, resident: bool) -> None:
        self._device = session.own_device()
        self._home = self._device if resident else torch.device("cpu")
        self._pins = self._home != self._device
        self._batch, self._shift, self._width = batch, shift, width
        self._raw = session.load(folder, "train-features")
        self._labels = torch.arange(len(self._raw), device=self._home)
        mean, deviation = (session.load(folder, name) for name in ("mean", "deviation"))
        self._exact = mean, deviation
        self._mean, self._scale = (each.to(self._device).float() for each in (mean, 1 / deviation))
        padded = self._padded(self._raw.to(self._home))
        if shift:  # images have one mean and one deviation
            mean, deviation = mean[0], deviation[0]
        scaled = padded.to(torch.float32, copy=True).sub_(mean.to(self._home))
        self._as_stored = self._windows(padded)
        self._scaled = self._windows(scaled.div_(deviation.to(self._home)))

    def _padded(self, rows: Tensor) -> Tensor:
        if not self._shift:
            return rows
        return torch.nn.functional.pad(rows.unflatten(1, (-1, self._width)), [self._shift] * 4)

    def _windows(self, padded: Tensor) -> Tensor:
        """With shifts, a view by sample, top, left, line and pixel."""
        if not self._shift:
            return padded
        return padded.unfold(1, padded.shape[1] - 2 * self._shift, 1).unfold(2, self._width, 1)

    def _indexed(self, source: Tensor) -> Iterator[Batch]:
        while True:
            order = torch.randperm(len(source), device=self._home).split(self._batch)
            if not self._shift:
                x = source.new_empty((self._batch, source.shape[1]))
                for rows in order:
                    if self._pins:  # the last batch may still be on its way
                        x = source.new_empty(x.shape, pin_memory=True)
                    torch.index_select(source, 0, rows, out=x)
                    yield x, self._labels.index_select(0, rows)
                continue
            moves = torch.randint(source.shape[1], (len(order), 2, self._batch), device=self._home)
            for rows, (down, right) in zip(order, moves, strict=True):
                yield source[rows, down, right], self._labels.index_select(0, rows)

    def _check(self, batch: Batch) -> None:
        x, rows = (tensor.cpu() for tensor in batch)
        mean, deviation = self._exact
        windows = self._windows(self._padded(self._raw[rows]))
        allowed = (windows.reshape(self._batch, -1, x.shape[1]) - mean) / deviation
        if not torch.isclose(x[:, None].double(), allowed, 1e-3, 1e-3).all(2).any(1).all():
            raise ValueError("its first batch is wrong")

    def _time(self, batches: Iterator[Batch], scaled: bool, seconds: float) -> list[float]:
        def next_batch() -> Batch:
            x, y = next(batches)
            if self._pins:
                x, y = (each.to(self._device, non_blocking=True) for each in (x, y))
            if self._shift:
                x = x.flatten(1)
            return (x if scaled else torch.sub(x, self._mean).mul_(self._scale)), y

        self._check(next_batch())
        return session.sample(next_batch, seconds)

    def time_indexing(self, scaled: bool, threads: int, seconds: float) -> list[float]:
        torch.set_num_threads(threads)
        return self._time(
            self._indexed(self._scaled if scaled else self._as_stored), scaled, seconds
        )

    def time_data_loader(self, workers: int, threads: int, seconds: float) -> list[float]:
        torch.set_num_threads(threads)
        loader = DataLoader(
            _OneByOne(self._scaled, self._labels),
            self._batch,
            shuffle=True,
            num_workers=workers,
            pin_memory=self._pins,
            persistent_workers=workers > 0,
            multiprocessing_context="fork" if workers else None,
        )
        return self._time(chain.from_iterable(repeat(loader)), True, seconds)
