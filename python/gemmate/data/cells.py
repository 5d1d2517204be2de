"""The cells of a CSV or Parquet file, read by DuckDB, which also finds a CSV file's dialect."""

import glob
import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import duckdb
import numpy as np
from numpy.typing import NDArray

from gemmate._core import InputError
from gemmate.data.limits import require_memory
from gemmate.data.schema import Dialect

_MOST_TITLE_ROWS = 50
_DECIMAL_SAMPLE_CELLS = 100_000
_THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")
# A cell is held by DuckDB, as a column, in the table and in the training or test part.
_BYTES_A_CELL = 32
_GZIP_MAGIC = b"\x1f\x8b"  # DuckDB goes by the file's name alone
_GZIP_RATIO = 4  # usual for tables of numbers


def same_name(name: str) -> str:
    """Equal for spellings that differ only in letter case or in the space around them."""
    return name.strip().casefold()


class Cells:
    """The rows below the header that are not blank. Columns are known by their position."""

    def __init__(self, path: Path, dialect: Dialect, expected: Sequence[str]) -> None:
        """In a CSV file, the header is the first row with the most of the `expected` names."""
        self._path = path
        self._dialect = dialect
        self._database = duckdb.connect(config={"autoinstall_known_extensions": False})
        self._database.execute("SET enable_progress_bar = false; SET temp_directory = ''")
        # Its search takes seconds for several hundred columns, and saves nothing here.
        self._database.execute("SET disabled_optimizers = 'common_subexpressions'")
        self._pattern = glob.escape(str(path.absolute()))
        self._is_text = path.suffix.lower() not in (".parquet", ".pq")
        with path.open("rb") as file:
            self._compression: Any = "gzip" if file.read(2) == _GZIP_MAGIC else "auto"
        if self._is_text:
            self._open_csv({same_name(name) for name in expected})
        else:
            self._rows = self._database.read_parquet(self._pattern, hive_partitioning=False)
            self.names: list[str] = self._rows.columns
            count = self._rows.aggregate("count(*)").fetchall()[0][0]
            require_memory(path, count * len(self.names) * _BYTES_A_CELL)
        self._quoted = ['"' + name.replace('"', '""') + '"' for name in self._rows.columns]
        texts = ", ".join(map(self._text, range(len(self.names))))
        self._rows = self._rows.filter(f"coalesce({texts}) IS NOT NULL")

    def _open_csv(self, expected: set[str]) -> None:
        size = self._path.stat().st_size * (_GZIP_RATIO if self._compression == "gzip" else 1)
        require_memory(self._path, size)
        given = {"sep": self._dialect.delimiter, "skiprows": self._dialect.skip_rows}
        options: dict[str, Any] = {key: value for key, value in given.items() if value is not None}
        # With padding, DuckDB keeps a ragged row and the rows above it, where it would drop them.
        rows = self._database.read_csv(
            self._pattern,
            header=False,
            all_varchar=True,
            null_padding=True,
            parallel=False,
            comment="",
            compression=self._compression,
            hive_partitioning=False,
            **options,
        )
        top = [[cell or "" for cell in row] for row in rows.limit(_MOST_TITLE_ROWS).fetchall()]
        if not top:
            raise InputError(f"{self._path} is empty")
        cell_bytes = 1 + np.mean([len(cell) for row in top for cell in row])
        require_memory(self._path, int(size / cell_bytes * _BYTES_A_CELL))
        header = max(top, key=lambda row: len(expected & set(map(same_name, row))))
        self.names = [name.strip() for name in header]
        self._rows = rows.limit(2**61, offset=top.index(header) + 1)

    def _fetch(self, expressions: Sequence[str]) -> list[NDArray[Any]]:
        named = ", ".join(f"{text} AS c{index}" for index, text in enumerate(expressions))
        return [np.asarray(column) for column in self._rows.project(named).fetchnumpy().values()]

    def _text(self, column: int) -> str:
        return f"nullif(trim({self._quoted[column]}::VARCHAR), '')"

    def texts(self, column: int) -> NDArray[np.str_]:
        """An empty cell gives an empty string."""
        return np.asarray(self._fetch([f"coalesce({self._text(column)}, '')"])[0], dtype=str)

    def numbers(self, columns: Sequence[int]) -> NDArray[np.float64]:
        """A cell that holds no number gives NaN."""
        swaps_marks = self._is_text and self._decimal_mark(columns) == ","

        def number(column: int) -> str:
            cell = self._quoted[column]
            digits = f"translate({cell}, ',.', '.,')" if swaps_marks else cell
            truth = f"CASE lower({self._text(column)}) WHEN 'true' THEN 1 WHEN 'false' THEN 0 END"
            return f"coalesce(TRY_CAST({digits} AS DOUBLE), {truth}, 'nan'::DOUBLE)"

        return np.column_stack(self._fetch([number(column) for column in columns]))

    def _decimal_mark(self, columns: Sequence[int]) -> str:
        if self._dialect.decimal:
            return self._dialect.decimal
        sample = self._rows.limit(max(50, _DECIMAL_SAMPLE_CELLS // len(columns))).fetchall()
        cells = [(row[column] or "").strip() for row in sample for column in columns]
        marked = {mark: [cell for cell in cells if mark in cell] for mark in ".,"}
        mark = max(marked, key=lambda mark: len(marked[mark]))
        could_be_thousands = marked[mark] and all(map(_THOUSANDS.fullmatch, marked[mark]))
        if could_be_thousands and (mark == "," or self._delimiter() == ";"):
            raise InputError(
                f"{self._path}: the '{mark}' in {marked[mark][0]} may mark decimals or thousands; "
                f"give --decimal {mark} or save the file without thousands separators"
            )
        return mark

    def _delimiter(self) -> str:
        query = "SELECT Delimiter FROM sniff_csv(?, null_padding = true, compression = ?)"
        values = [self._pattern, self._compression]
        return self._dialect.delimiter or self._database.execute(query, values).fetchall()[0][0]
