"""A training set from a user's table or arrays."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmate._core import Dataset, InputError
from gemmate.data import npz
from gemmate.data.samples import Part, feature_rows, make_dataset, split
from gemmate.data.schema import Dialect, Schema, Task
from gemmate.settings import Settings

_FEW_CLASSES = 20
_FEW_SAMPLES_A_CLASS = 10


def _task(labels: NDArray[Any], asked: Task | None) -> Task:
    """Measurements taken for classes would train without complaint, and mean nothing."""
    if asked is None:
        count = len(np.unique(labels))
        if count > max(_FEW_CLASSES, len(labels) / _FEW_SAMPLES_A_CLASS):
            raise InputError(
                f"the labels take {count:,} values in {len(labels):,} samples; give --task "
                "regression to predict a number, or --task classification if they are classes"
            )
    return asked or "classification"


def from_arrays(path: Path, settings: Settings) -> tuple[Dataset, Schema]:
    if path.suffix.lower() == ".npy" and not path.is_dir():
        raise InputError(f"{path} is one array; give a folder that holds x.npy and y.npy")
    arrays = npz.read_arrays(path)

    def part(*suffixes: str) -> Part:
        x, y = (npz.pick(path, arrays, *(axis + end for end in suffixes)) for axis in "xy")
        if x.shape[:1] != y.shape[:1]:
            raise InputError(f"{path}: x has the shape {x.shape} and y {y.shape}; rows must match")
        return Part(feature_rows(x, f"{path}: x"), y)

    train = part("_train", "")
    task = _task(train.y, settings["task"])
    if "x_test" in arrays:
        test = part("_test")
    else:
        train, test = split(train, settings["test_fraction"], settings["seed"])
    shape = npz.pick(path, arrays, "x_train", "x").shape[1:]
    sides = [side for side in shape if side > 1]
    return make_dataset(train, test, task, len(shape) > 1, sides[1] if len(sides) == 2 else 0)


def from_table(path: Path, settings: Settings) -> tuple[Dataset, Schema]:
    from gemmate.data.tables import open_table

    label, ignored = settings["label"], settings["ignore"] or []
    dialect = Dialect(settings["delimiter"], settings["decimal"], settings["skip_rows"])
    with open_table(path, dialect, [label or "", *ignored]) as table:
        if label is None:
            raise InputError(f"give --label the column of {path} to predict: {table.listing()}")
        left_out = {table.position(name) for name in (label, *ignored)}
        columns = [name for name in table.names if table.position(name) not in left_out]
        if not columns:
            raise InputError(f"{path} has no column to learn from besides '{label}'")
        if settings["task"] == "regression":
            values = table.numbers([*columns, label])
            samples = Part(values[:, :-1], values[:, -1])
        else:
            samples = Part(table.numbers(columns), table.labels(label))
    task = _task(samples.y, settings["task"])
    dataset, schema = make_dataset(
        *split(samples, settings["test_fraction"], settings["seed"]), task
    )
    return dataset, replace(schema, columns=columns, label_column=label)
