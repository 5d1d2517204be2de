"""Features and labels from a CSV or Parquet file."""

import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from gemmate._core import InputError
from gemmate.data.cells import Cells, same_name
from gemmate.data.rows import first_not_finite
from gemmate.data.schema import Dialect

_MOST_NAMES_SHOWN = 12
# What pandas calls the row numbers that it saves, or has read back.
_INDEX_NAME = re.compile(r"|Unnamed: 0|__index_level_0__")
_PLAIN_INTEGER = re.compile(r"0|-?[1-9]\d{0,17}")


class Table:
    def __init__(self, path: Path, cells: Cells) -> None:
        self._path = path
        self._cells = cells
        for column, name in enumerate(cells.names[1:], 1):
            if not name and (filled := np.flatnonzero(cells.texts(column) != "")).size:
                raise InputError(
                    f"{self._place(filled[0])} has more cells than the header has names; name "
                    f"column {column + 1}, or mend the row"
                )
        self.names = [name for name in cells.names if not _INDEX_NAME.fullmatch(name)]

    def _place(self, row: int) -> str:
        return f"{self._path}: data row {row + 1}"

    def has(self, name: str) -> bool:
        return same_name(name) in map(same_name, self.names)

    def listing(self) -> str:
        shown = [repr(name[:40]) for name in self.names[:_MOST_NAMES_SHOWN]]
        return ", ".join(shown) + (", ..." if len(self.names) > len(shown) else "")

    def position(self, name: str) -> int:
        names = self._cells.names
        found = [index for index, other in enumerate(names) if other == name] or [
            index for index, other in enumerate(names) if same_name(other) == same_name(name)
        ]
        if not found:
            raise InputError(
                f"{self._path} has no column '{name}': its header has {self.listing()}. If those "
                "are not its column names, add a header row, or give --delimiter or --skip-rows"
            )
        if len(found) > 1:
            raise InputError(f"{self._path} has {len(found)} columns named '{name}'; rename them")
        return found[0]

    def numbers(self, names: Sequence[str]) -> NDArray[np.float64]:
        columns = [self.position(name) for name in names]
        values = self._cells.numbers(columns)
        if len(values) == 0:
            raise InputError(f"{self._path} has no rows below its header")
        if place := first_not_finite(values):
            row, index = place
            text = self._cells.texts(columns[index])[row]
            problem = f"holds '{text[:40]}', which is not a finite number" if text else "is empty"
            raise InputError(
                f"{self._place(row)}, column '{names[index]}', {problem}; mend the cell, "
                "check --decimal, or train with --ignore for that column"
            )
        return values

    def labels(self, name: str) -> NDArray[Any]:
        """Integers if writing them back gives the same text, else the text."""
        texts = self._cells.texts(self.position(name))
        if (empty := np.flatnonzero(texts == "")).size:
            raise InputError(f"{self._place(empty[0])}, column '{name}', is empty; give it a label")
        integers = all(map(_PLAIN_INTEGER.fullmatch, np.unique(texts)))
        return texts.astype(np.int64) if integers else texts

    def texts(self, name: str) -> NDArray[np.str_]:
        return self._cells.texts(self.position(name))


@contextmanager
def open_table(path: Path, dialect: Dialect, expected: Sequence[str]) -> Iterator[Table]:
    """`expected` holds names that the header should have."""
    try:
        yield Table(path, Cells(path, dialect, expected))
    except duckdb.Error as error:
        # The rest of DuckDB's message names options that only its own users have.
        cause = " ".join(re.split(r"Possible|The search space", str(error))[0].split())[:300]
        raise InputError(
            f"cannot read {path} as a table; save it as Parquet, or as CSV in UTF-8 with one kind "
            f"of line ending ({cause})"
        ) from error
