"""Checkpoints, which hold weights and the optimizer's state by name, and so suit any split."""

import json
from collections import Counter
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from gemmate._core import InputError
from gemmate.torch import links
from gemmate.torch.pipeline import saving
from gemmate.torch.pipeline.model import Weight
from gemmate.torch.pipeline.ranks import Ranks, together
from gemmate.torch.pipeline.shards import Shards

_INDEX = "checkpoint.json"
_VERSION = 1
_TABLES: dict[str, type[dict[Any, Any]]] = {"gemmate.dict": dict, "gemmate.Counter": Counter}
_NOT_SETTINGS = ("params", "param_names")
_OF_THE_DEVICE = ("fused", "foreach", "capturable")  # these stay as each rank has them


def _json(value: Any, name: str) -> Any:
    try:
        return json.loads(json.dumps(value))
    except (TypeError, ValueError) as error:
        raise InputError(f"{name} must be such as JSON holds: {error}") from error


def _with_items(value: Any) -> Any:
    """JSON would make text of keys such as the epochs in MultiStepLR's milestones."""
    if isinstance(value, list | tuple):
        return [_with_items(each) for each in value]
    if not isinstance(value, dict):
        return value
    is_counter = isinstance(value, Counter)
    if not is_counter and all(isinstance(key, str) for key in value):
        return {key: _with_items(each) for key, each in value.items()}
    return {"gemmate.Counter" if is_counter else "gemmate.dict": _with_items(list(value.items()))}


def _from_items(table: dict[str, Any]) -> dict[Any, Any]:
    for tag, kind in _TABLES.items():
        if tag in table:
            return kind(dict(table[tag]))
    return table


def _names(weights: list[Weight]) -> dict[torch.Tensor, str]:
    return {weight.tensor: weight.names[0] for weight in weights}


def save(
    ranks: Ranks,
    own: list[Weight],
    optimizer: torch.optim.Optimizer,
    steps: int,
    extra: Any,
    folder: Path,
    source: Path | None,
) -> None:
    """Collective. A tensor of the optimizer's is named "parameter/key"."""
    names = _names(own)
    tensors = {name: tensor for tensor, name in names.items()}
    parameters = {}  # each one's group, as an index into `groups`, and the numbers of its state
    with together():
        _json(extra, "extra")
        groups = [
            _json(
                {k: v for k, v in group.items() if k not in _NOT_SETTINGS},
                "the optimizer's settings",
            )
            for group in optimizer.param_groups
        ]
        for number, group in enumerate(optimizer.param_groups):
            for parameter in filter(names.__contains__, group["params"]):
                name, state = names[parameter], optimizer.state.get(parameter, {})
                tensors |= {f"{name}/{k}": v for k, v in state.items() if torch.is_tensor(v)}
                numbers = {k: v for k, v in state.items() if not torch.is_tensor(v)}
                parameters[name] = [number, _json(numbers, "the optimizer's state")]
    metadata: dict[str, Any] = {"version": _VERSION, "groups": [], "parameters": {}}
    metadata |= {"extra": _with_items(extra), "optimizer": type(optimizer).__name__, "steps": steps}
    for its_groups, its_parameters in links.gather([groups, parameters]):
        for name, (number, numbers) in its_parameters.items():
            metadata["parameters"][name] = [len(metadata["groups"]) + number, numbers]
        metadata["groups"] += its_groups
    with saving.staged(ranks, folder, source, _INDEX) as staging:
        file_of = saving.write_shards(ranks, tensors, staging, "checkpoint")
        with together():
            if ranks.me == 0:
                saving.write_index(staging / _INDEX, file_of, metadata)


def _open(folder: Path, weights: list[Weight]) -> Shards:
    shards = Shards.of_index(folder / _INDEX)
    if not isinstance(shards.metadata, dict) or shards.metadata.get("version") != _VERSION:
        raise InputError(f"{folder} holds no checkpoint of version {_VERSION}")
    wanted = {each.names[0]: list(each.tensor.shape) for each in weights if each.is_saved}
    stored = {name: shape for name, shape in shards.shapes.items() if "/" not in name}
    for name in wanted | stored:
        if wanted.get(name) != stored.get(name):
            raise InputError(
                f"the checkpoint in {folder} is of another model: {name} is "
                f"{stored.get(name, 'absent')} there, and {wanted.get(name, 'absent')} here"
            )
    return shards


def load(
    ranks: Ranks,
    weights: list[Weight],
    held: list[Weight],
    optimizer: torch.optim.Optimizer,
    folder: Path,
) -> tuple[int, Any]:
    """Collective. Rank 0 reads, and sends each rank what it holds. Returns `steps` and `extra`."""
    listing = None
    with together():
        if ranks.me == 0:
            shards = _open(folder, weights)
            dtypes = {name: str(shards.read(name).dtype) for name in shards.shapes}
            listing = [shards.metadata, shards.shapes, dtypes]
    metadata, shapes, dtypes = links.gather(listing)[0]
    names = _names(held)
    with together():
        if metadata["optimizer"] != type(optimizer).__name__:
            raise InputError(
                f"the checkpoint's optimizer is of the class {metadata['optimizer']}, "
                f"not {type(optimizer).__name__}"
            )
        groups = [_settings(group, names, metadata) for group in optimizer.param_groups]
    holders = [set(each) for each in links.gather(list(names.values()))]
    tensors = {name: tensor for tensor, name in names.items()}
    states = {name: dict(numbers) for name, (_, numbers) in metadata["parameters"].items()}
    optimizer.state.clear()  # there may be no room for two
    for stored_name, shape in shapes.items():
        name, _, key = stored_name.partition("/")
        value = shards.read(stored_name) if ranks.me == 0 else None
        for rank in range(1, ranks.size):
            if name in holders[rank] and ranks.me == 0:
                dist.send(value, rank, ranks.group)
            elif name in holders[rank] and ranks.me == rank:
                value = saving.empty(shape, dtypes[stored_name])
                dist.recv(value, 0, ranks.group)
        if value is None or name not in tensors:
            continue
        if key:
            states[name][key] = value.to(ranks.device if shape else "cpu", copy=True)
        else:
            tensors[name].detach().copy_(value)
    # PyTorch numbers the parameters, and puts each state where its optimizer wants it.
    whole = optimizer.state_dict()
    for group, numbered, settings in zip(
        optimizer.param_groups, whole["param_groups"], groups, strict=True
    ):
        numbered.update(settings)
        for parameter, number in zip(group["params"], numbered["params"], strict=True):
            if state := states.get(names.get(parameter, "")):
                whole["state"][number] = state
    optimizer.load_state_dict(whole)
    extra = json.loads(json.dumps(metadata["extra"]), object_hook=_from_items)
    return metadata.get("steps", 0), extra


def _settings(
    group: dict[str, Any], names: dict[torch.Tensor, str], metadata: Any
) -> dict[str, Any]:
    """What the checkpoint has for a group of the optimizer's, such as its learning rate."""
    groups = [
        {k: v for k, v in each.items() if k not in _OF_THE_DEVICE} for each in metadata["groups"]
    ]
    found = []
    for name in (names[each] for each in group["params"] if each in names):
        if name not in metadata["parameters"]:
            raise InputError(f"the checkpoint's optimizer did not have {name}")
        found.append(groups[metadata["parameters"][name][0]])
    if any(settings != found[0] for settings in found):
        raise InputError("the checkpoint's optimizer had other groups of parameters")
    settings = found[0] if found else groups[0]
    return {key: tuple(each) if isinstance(each, list) else each for key, each in settings.items()}
