"""Tensors in several safetensors files, with an index as transformers has it."""

import json
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from gemmate._core import InputError
from gemmate.torch.links import bytes_of


def checksum_of(tensors: Iterable[torch.Tensor], checksum: int = 0) -> int:
    for tensor in tensors:
        values = tensor.detach().to("cpu", memory_format=torch.contiguous_format, copy=True)
        checksum = zlib.crc32(bytes_of(values).numpy(), checksum)
    return checksum


def read_index(path: Path) -> tuple[list[str], Any]:
    """The names of the files, and the metadata."""
    try:
        index = json.loads(path.read_bytes())
        names = sorted(set(index["weight_map"].values()))
        if any(Path(name).name != name or not name.endswith(".safetensors") for name in names):
            raise ValueError("it names a file that is no safetensors file of its folder")
    except (OSError, ValueError, KeyError, TypeError, AttributeError) as error:
        raise InputError(f"cannot read {path}: {error}") from error
    return names, index.get("metadata")


class Shards:
    def __init__(self, folder: Path, names: Iterable[str], metadata: Any = None) -> None:
        from safetensors import SafetensorError

        self.paths, self.metadata = [folder / name for name in names], metadata
        self.shapes: dict[str, list[int]] = {}
        self._path_of: dict[str, Path] = {}
        for path in self.paths:
            try:
                with self._open(path) as file:
                    for name in file.keys():  # noqa: SIM118
                        self.shapes[name] = file.get_slice(name).get_shape()
                        self._path_of[name] = path
            except (OSError, SafetensorError) as error:
                raise InputError(f"cannot read {path}: {error}") from error

    @classmethod
    def of_index(cls, path: Path) -> "Shards":
        return cls(path.parent, *read_index(path))

    @staticmethod
    def _open(path: Path) -> Any:
        from safetensors import safe_open

        return safe_open(path, "pt")

    def checksum_of_rows(self, checksum: int) -> int:
        """Of each tensor's first and last row, since fine-tuning may have changed only a few."""
        for path in self.paths:
            with self._open(path) as file:
                for name in file.keys():  # noqa: SIM118
                    rows = file.get_tensor(name)  # a mapping, of which little is read
                    ends = rows[:: max(len(rows) - 1, 1)] if rows.ndim > 1 else rows
                    checksum = checksum_of([ends], checksum)
        return checksum

    def read(self, name: str) -> torch.Tensor:
        """It may be a mapping of the file."""
        with self._open(self._path_of[name]) as file:
            return file.get_tensor(name)
