"""Samples for a trained model to predict, and their true labels where the data has them."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gemmate._core import InputError, load_idx_folder
from gemmate.data import npz, source
from gemmate.data.samples import feature_rows
from gemmate.data.schema import Dialect, Schema

Inputs = tuple[NDArray[Any], NDArray[Any] | None]


def _from_table(path: Path, schema: Schema, dialect: Dialect) -> Inputs:
    from gemmate.data.tables import open_table

    if schema.columns is None:
        raise InputError(f"the model has no column names to find in {path}; give it a .npy file")
    with open_table(path, dialect, schema.columns) as table:
        x, label = table.numbers(schema.columns), schema.label_column
        if not (label and table.has(label) and np.all((texts := table.texts(label)) != "")):
            return x, None
        if schema.task == "classification":
            return x, texts
        return x, table.numbers([*schema.columns, label])[:, -1]


def read_inputs(name: str, schema: Schema, dialect: Dialect, say: Callable[[str], None]) -> Inputs:
    """Of data with a test part, that part."""
    path = source.locate(name, say)
    if not npz.holds_arrays(path):
        if not path.is_dir():
            return _from_table(path, schema, dialect)
        test = load_idx_folder(path).test
        return test.features, test.labels
    arrays = npz.read_arrays(path)
    x = feature_rows(npz.pick(path, arrays, "x_test", "x"), f"{path}: x")
    y = arrays.get("y_test" if "x_test" in arrays else "y")
    return x, y if y is not None and y.shape[:1] == x.shape[:1] else None
