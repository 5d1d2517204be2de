"""What a Pipeline needs of a model: its layers, its tensors, and a way to run some layers."""

import re
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn

from gemmate._core import InputError

Batch = dict[str, torch.Tensor]  # the first is the model's input; all have the same rows

# What torch.compile and checkpoint_wrapper add to a name, and no saved model has.
_WRAPPERS = re.compile(r"\b(_orig_mod|_checkpoint_wrapped_module)\.")


@dataclass
class Weight:
    """A parameter or a buffer. A tied one has several names."""

    names: list[str] = field(default_factory=list)
    slots: list[tuple[dict[str, Any], str]] = field(default_factory=list)
    layers: set[int] = field(default_factory=set)
    is_saved: bool = True

    @property
    def tensor(self) -> torch.Tensor:
        table, key = self.slots[0]
        return table[key]

    def put(self, tensor: torch.Tensor) -> None:
        if isinstance(self.tensor, nn.Parameter) and not isinstance(tensor, nn.Parameter):
            tensor = nn.Parameter(tensor, self.tensor.requires_grad)
        for table, key in self.slots:
            table[key] = tensor

    def move(self, device: torch.device) -> None:
        """A parameter stays the same object, which an optimizer may hold already."""
        if self.tensor.is_meta:
            raise InputError(
                f"prepare has made or moved {self.names[0]}, so it was not loaded; pass the loaded "
                "model in place of its folder"
            )
        if isinstance(self.tensor, nn.Parameter):
            self.tensor.grad, self.tensor.data = None, self.tensor.data.to(device)
        else:
            self.put(self.tensor.to(device))

    def drop(self) -> None:
        """Frees the values, and keeps the shape."""
        tensor = self.tensor
        self.put(tensor.detach().to("meta"))
        if isinstance(tensor, nn.Parameter):
            tensor.grad, tensor.data = None, tensor.new_empty(0)

    def is_in(self, layers: range) -> bool:
        return any(layer in layers for layer in self.layers)


def _weights_of(module: nn.Module, layers: Sequence[nn.Module]) -> list[Weight]:
    found: dict[int, Weight] = {}
    for path, owner in module.named_modules(remove_duplicate=False):
        for table in (owner._parameters, owner._buffers):
            for key, tensor in table.items():
                if tensor is None:
                    continue
                is_saved = key not in owner._non_persistent_buffers_set
                weight = found.setdefault(id(tensor), Weight(is_saved=is_saved))
                weight.names.append(_WRAPPERS.sub("", f"{path}.{key}".lstrip(".")))
                weight.slots.append((table, key))
    for number, layer in enumerate(layers):
        for tensor in (*layer.parameters(), *layer.buffers()):
            found[id(tensor)].layers.add(number)
    for weight in found.values():
        if not weight.layers and isinstance(weight.tensor, nn.Parameter):
            raise InputError(f"the parameter {weight.names[0]} belongs to no layer of the pipeline")
        weight.layers = weight.layers or set(range(len(layers)))  # such as rotary frequencies
    return list(found.values())


class Model(ABC):
    """module: the user's. layers: its parts, which run one after another."""

    def __init__(self, module: nn.Module, layers: Sequence[nn.Module]) -> None:
        if not layers:
            raise InputError("the model has no layers")
        self.module, self.layers = module, layers
        self.weights = _weights_of(module, layers)
        has_batch_norm = any(
            isinstance(each, nn.modules.batchnorm._BatchNorm) for each in module.modules()
        )
        self.least_rows = 2 if has_batch_norm else 1

    @abstractmethod
    def name_batch(self, *args: Any, **named: Any) -> Batch:
        """Takes the arguments of a step."""

    @abstractmethod
    def default_example(self, rows: int) -> Batch | None:
        """A batch to plan for, if one can be made up."""

    @abstractmethod
    def run(
        self, layers: range, hidden: Any, batch: Batch, device: torch.device, checkpointing: bool
    ) -> Any:
        """`hidden` is the output of the layer before these, and None before the first."""

    @abstractmethod
    def example_output(self, layer: int, hidden: Any, batch: Batch) -> Any:
        """Like the layer's output, on the CPU, before the model is cut."""

    def boundary(self, batch: Batch) -> torch.Tensor | None:
        """Like what passes between any two layers, if that is known without running them."""
        return None

    @abstractmethod
    def counts(
        self, microbatches: list[Batch], outputs: list[Any], device: torch.device
    ) -> list[float]:
        """What each loss is a mean over. With no `boundary`, `outputs` are like the model's."""

    @abstractmethod
    def loss_sum(self, output: torch.Tensor, batch: Batch, count: float) -> torch.Tensor:
        """The mean loss times the count."""

    def trial(self, device: torch.device) -> AbstractContextManager[None]:
        """Undoes what calls on made-up data do to the loss."""
        return nullcontext()

    def batch(self, *args: Any, **named: Any) -> Batch:
        if len(args) == 1 and isinstance(args[0], Mapping):
            return self.batch(**args[0], **named)
        try:
            batch = self.name_batch(*args, **named)
        except TypeError as error:
            raise InputError(
                f"the arguments of a step are wrong: {str(error).partition('() ')[2]}"
            ) from error
        for name, tensor in batch.items():
            if not isinstance(tensor, torch.Tensor) or tensor.ndim == 0 or tensor.numel() == 0:
                raise InputError(f"{name} must be a tensor with at least one row")
            if len(tensor) != rows_of(batch):
                raise InputError(f"{name} has {len(tensor)} rows, and the input {rows_of(batch)}")
        return batch


def input_of(batch: Batch) -> torch.Tensor:
    return next(iter(batch.values()))


def rows_of(batch: Batch) -> int:
    return len(input_of(batch))


def split(batch: Batch, parts: int) -> list[Batch]:
    """The first parts have one row more, if the rows do not divide."""
    columns = [tensor.tensor_split(parts) for tensor in batch.values()]
    return [dict(zip(batch, part, strict=True)) for part in zip(*columns, strict=True)]
