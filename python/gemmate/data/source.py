"""From what --data names to a data set in memory."""

import re
import zlib
from collections.abc import Callable
from pathlib import Path

from gemmate import _core
from gemmate.data import named, npz, own_files
from gemmate.data.schema import Schema
from gemmate.settings import Settings

_IDX_NAME = re.compile(r"idx\d-ubyte", re.IGNORECASE)


def absolute(name: str) -> str:
    """A spelling that means the same from any working folder."""
    return name if name in named.SOURCES else str(Path(name).absolute())


def locate(name: str, say: Callable[[str], None]) -> Path:
    """Downloads a named data set that is not here yet."""
    path = (named.find(name) or named.fetch(name, say)) if name in named.SOURCES else Path(name)
    if not path.exists():
        raise _core.InputError(f"{path} does not exist; give a path, {' or '.join(named.SOURCES)}")
    if _IDX_NAME.search(path.name) and not path.is_dir():
        raise _core.InputError(f"{path} is one IDX file; give the folder that holds all four")
    return path


def load(settings: Settings, say: Callable[[str], None]) -> tuple[_core.Dataset, Schema]:
    path = locate(settings["data"], say)
    if npz.holds_arrays(path):
        return own_files.from_arrays(path, settings)
    if not path.is_dir():
        return own_files.from_table(path, settings)
    if settings["label"] or settings["task"] == "regression":
        raise _core.InputError(
            f"{path} is a folder with no x.npy; --label and --task regression are not for IDX files"
        )
    dataset = _core.load_idx_folder(path)
    return dataset, Schema(labels=list(range(dataset.classes)))


def load_local_copy(settings: Settings) -> _core.Dataset:
    """For ranks other than 0: their host's folder, else an empty set, to be sent rank 0's."""
    name = settings["data"]
    path = named.find(name) if name in named.SOURCES else Path(name)
    if not (path and path.is_dir()):
        return _core.Dataset()
    if npz.holds_arrays(path):
        return own_files.from_arrays(path, settings)[0]
    return _core.load_idx_folder(path)


def fingerprint(dataset: _core.Dataset) -> str:
    """Tells whether a resumed run has the same training samples."""
    train = dataset.train
    checksum = zlib.crc32(train.features.data)
    checksum = zlib.crc32((train.labels if dataset.classes else train.targets).data, checksum)
    return f"{train.size}x{train.features.shape[1]}:{checksum:08x}"
