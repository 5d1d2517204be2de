"""Rank 0 writes all ranks' tensors into a folder, which never holds a part of a model."""

import copy
import json
import math
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
import torch.distributed as dist

from gemmate import files
from gemmate._core import InputError
from gemmate.torch import links
from gemmate.torch.pipeline.language_model import LanguageModel
from gemmate.torch.pipeline.model import Model, Weight
from gemmate.torch.pipeline.ranks import Ranks, together
from gemmate.torch.pipeline.shards import read_index
from gemmate.torch.pipeline.source import ADAPTER_CONFIG, CONFIG, INDEX, WEIGHTS

Tensors = dict[str, torch.Tensor]

_SHARD_BYTES: float = 2**30  # what rank 0 holds at a time
_ADAPTER_WEIGHTS = "adapter_model.safetensors"


def empty(shape: list[int], dtype: str) -> torch.Tensor:
    return torch.empty(shape, dtype=getattr(torch, dtype.removeprefix("torch.")))


def _collect(ranks: Ranks, own: Tensors, most_bytes: float) -> Iterator[Tensors]:
    """Collective. Yields the ranks' tensors in parts, which are empty except on rank 0."""
    listed = links.gather([[n, list(t.shape), str(t.dtype), t.nbytes] for n, t in own.items()])
    part: Tensors = {}
    part_bytes = 0
    for owner, entries in enumerate(listed):
        for name, shape, dtype, size in entries:
            if part_bytes and part_bytes + size > most_bytes:
                yield part
                part.clear()
                part_bytes = 0
            part_bytes += size
            if ranks.me == 0:
                part[name] = empty(shape, dtype)
                if owner == 0:
                    part[name].copy_(own[name].detach())
                else:
                    dist.recv(part[name], owner, ranks.group)
            elif ranks.me == owner:
                dist.send(own[name], 0, ranks.group)
    yield part


def _write(tensors: Tensors, path: Path) -> None:
    from safetensors import SafetensorError
    from safetensors.torch import save_file

    try:
        save_file(tensors, path, {"format": "pt"})
    except SafetensorError as error:
        raise InputError(f"cannot write {path}: {error}") from error


def write_shards(ranks: Ranks, own: Tensors, staging: Path, stem: str) -> dict[str, str]:
    """Collective. Returns each tensor's file, whose name no earlier save has used."""
    token = secrets.token_hex(4)
    file_of: dict[str, str] = {}
    for number, part in enumerate(_collect(ranks, own, _SHARD_BYTES)):
        name = f"{stem}-{token}-{number + 1:05}.safetensors"
        with together():
            if ranks.me == 0:
                _write(part, staging / name)
        file_of |= dict.fromkeys(part, name)
    return file_of


def write_index(path: Path, file_of: dict[str, str], metadata: Any) -> None:
    path.write_text(json.dumps({"metadata": metadata, "weight_map": file_of}, indent=1))


def _refuse_source(folder: Path, source: Path | None) -> None:
    if source is None or not folder.exists():
        return
    # The source's files may be links, as in the hub's cache.
    homes = {source, *(path.resolve().parent for path in source.glob("*.safetensors"))}
    if any(home.exists() and home.samefile(folder) for home in homes):
        raise InputError(f"the model was loaded from {folder}; save it in another folder")


def _publish(staging: Path, folder: Path, index: str) -> None:
    """One step makes the new weights the folder's: that of their index, or of their only file."""
    new = {path.name for path in staging.iterdir()}
    old = {WEIGHTS, INDEX} if index == INDEX else set()
    with suppress(InputError):
        old.update(read_index(folder / index)[0])
    configs = new & {CONFIG, ADAPTER_CONFIG}
    for name in new:
        files.sync(staging / name)
    for name in configs:
        # Old weights must not load with new settings, nor new ones with old.
        if (folder / name).exists() and (folder / name).read_bytes() != (
            staging / name
        ).read_bytes():
            (folder / name).unlink()
    for name in sorted(new - configs, key=lambda name: name in (index, WEIGHTS, _ADAPTER_WEIGHTS)):
        (staging / name).replace(folder / name)
    files.sync(folder)
    for name in sorted(old - new, key=lambda name: name != WEIGHTS):  # which hides an index
        (folder / name).unlink(missing_ok=True)
    for name in configs:
        (staging / name).replace(folder / name)
    files.sync(folder)


@contextmanager
def staged(ranks: Ranks, folder: Path, source: Path | None, index: str) -> Iterator[Path]:
    """Collective. Rank 0 gets a hidden folder, whose files then replace `index` and its own."""
    with ExitStack() as stack:
        staging = folder
        with together():
            if ranks.me == 0:
                _refuse_source(folder, source)
                folder.mkdir(parents=True, exist_ok=True)
                files.remove_leftovers(folder / index)
                staging = Path(
                    stack.enter_context(TemporaryDirectory(".partial", f".{index}.", folder))
                )
        yield staging
        with together():
            if ranks.me == 0:
                _publish(staging, folder, index)


def save_model(
    ranks: Ranks, model: Model, own: list[Weight], folder: Path, source: Path | None
) -> None:
    """Collective. `own` are the weights that this rank gives."""
    has_adapter = isinstance(model, LanguageModel) and model.has_adapter
    with staged(ranks, folder, source, _ADAPTER_WEIGHTS if has_adapter else INDEX) as staging:
        with together():
            other = folder / (CONFIG if has_adapter else ADAPTER_CONFIG)
            if ranks.me == 0 and other.exists():
                raise InputError(f"{other} would be loaded with this model; use another folder")
        if not isinstance(model, LanguageModel):
            _write_sequential(ranks, own, staging)
        elif has_adapter:
            _write_adapter(ranks, model, own, staging)
        else:
            _write_language_model(ranks, model, own, staging)


def _collect_whole(ranks: Ranks, own: list[Weight]) -> Tensors:
    (whole,) = _collect(ranks, {name: w.tensor for w in own for name in w.names}, math.inf)
    return whole


def _write_sequential(ranks: Ranks, own: list[Weight], staging: Path) -> None:
    whole = _collect_whole(ranks, own)
    with together():
        if ranks.me == 0:
            _write(whole, staging / WEIGHTS)


def _write_adapter(ranks: Ranks, model: LanguageModel, own: list[Weight], staging: Path) -> None:
    whole = _collect_whole(ranks, [each for each in own if model.adapter_may_hold(each)])
    with together():
        if ranks.me == 0:
            model.module.save_pretrained(
                staging, state_dict=whole, save_embedding_layers=model.was_resized or "auto"
            )
            (staging / "README.md").unlink(missing_ok=True)  # the user may have written one


def _write_language_model(
    ranks: Ranks, model: LanguageModel, own: list[Weight], staging: Path
) -> None:
    # from_pretrained ties the embeddings again if the settings say so, and nothing else.
    ties = getattr(model.base.config, "tie_word_embeddings", False)
    tied = model.base.get_input_embeddings().weight if ties else None
    tensors = {
        name: each.tensor
        for each in own
        for name in (each.names[:1] if each.tensor is tied else each.names)
    }
    file_of = write_shards(ranks, tensors, staging, "model")
    with together():
        if ranks.me != 0:
            return
        if len(names := set(file_of.values())) == 1:
            (staging / names.pop()).rename(staging / WEIGHTS)
        else:
            size = sum(each.tensor.nbytes for each in model.weights if each.is_saved)
            write_index(staging / INDEX, file_of, {"total_size": size})
        config = copy.deepcopy(model.base.config)
        config.dtype, config.architectures = model.base.dtype, [type(model.base).__name__]
        config.save_pretrained(staging)
        # Its own save_pretrained refuses settings that from_pretrained takes.
        model.base.generation_config.to_json_file(staging / "generation_config.json")
