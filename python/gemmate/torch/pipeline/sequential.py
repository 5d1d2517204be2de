"""An nn.Sequential, whose children are the layers."""

import math
import re
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

import torch
from torch import nn
from torch.nn import functional
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_map, tree_map_only
from torch.utils.checkpoint import checkpoint

from gemmate._core import InputError
from gemmate.torch import denominators
from gemmate.torch.pipeline.model import Batch, Model
from gemmate.torch.restoring import restoring_state

Loss = Callable[[torch.Tensor, torch.Tensor], torch.Tensor]

_16_BITS = (torch.bfloat16, torch.float16)
_IN_PLACE = re.compile(r"[a-z]\w*_|__(setitem|iadd|isub|imul|itruediv|idiv|ipow)__")


@contextmanager
def evaluating(module: nn.Module) -> Iterator[None]:
    modes = {each: each.training for each in module.modules()}
    module.eval()
    try:
        with torch.no_grad():
            yield
    finally:
        for each, mode in modes.items():
            each.training = mode


def _copy(hidden: Any) -> Any:
    """For a layer that works in place."""
    return tree_map_only(torch.Tensor, torch.clone, hidden)


def _checkpointed(layer: nn.Module, hidden: Any) -> Any:
    """The second pass gets copies of the first's buffers, so batch norm does not count it."""
    tables = [each._buffers for each in layer.modules() if each._buffers]
    earlier = [_copy(dict(table)) for table in tables]

    @contextmanager
    def as_before() -> Iterator[None]:
        present = [dict(table) for table in tables]
        for table, buffers in zip(tables, earlier, strict=True):
            table.update(buffers)
        try:
            yield
        finally:
            for table, buffers in zip(tables, present, strict=True):
                table.update(buffers)

    return checkpoint(
        lambda x: layer(_copy(x)),
        hidden,
        use_reentrant=False,
        context_fn=lambda: (nullcontext(), as_before()),
    )


def _widened(value: Any) -> Any:
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in _16_BITS else value
    return torch.float32 if isinstance(value, torch.dtype) and value in _16_BITS else value


class _AtLeastFloat32(TorchFunctionMode):
    """Also widens what a loss holds, such as class weights, and what it converts itself."""

    def __torch_function__(self, function: Any, _: Any, args: Any = (), named: Any = None) -> Any:
        if function in (torch.Tensor.bfloat16, torch.Tensor.half):
            function = torch.Tensor.float
        wide = tree_map(_widened, args)
        result = function(*wide, **tree_map(_widened, named or {}))
        writes = _IN_PLACE.fullmatch(getattr(function, "__name__", ""))
        if writes and args and torch.is_tensor(args[0]) and wide[0] is not args[0]:
            return args[0].copy_(wide[0])  # or a loss that adapts would look constant
        return result


class Sequential(Model):
    def __init__(self, module: nn.Sequential, loss: Loss | None) -> None:
        if type(module).forward is not nn.Sequential.forward:
            raise InputError(
                f"{type(module).__name__} has a forward of its own, which cannot be cut"
            )
        if isinstance(loss, nn.Module) and any(each.requires_grad for each in loss.parameters()):
            raise InputError(
                "the loss has parameters, which a Pipeline would not train; move them into the "
                "model's last layer, or call loss.requires_grad_(False)"
            )
        super().__init__(module, list(module))
        self._loss = functional.cross_entropy if loss is None else loss

    def name_batch(self, inputs: torch.Tensor, labels: torch.Tensor) -> Batch:
        return {"inputs": inputs, "labels": labels}

    def default_example(self, rows: int) -> None:
        return None

    def run(
        self, layers: range, hidden: Any, batch: Batch, device: torch.device, checkpointing: bool
    ) -> Any:
        hidden = batch["inputs"].detach().to(device) if layers.start == 0 else hidden
        hidden = hidden if checkpointing else _copy(hidden)
        for layer in self.layers[layers.start : layers.stop]:
            hidden = _checkpointed(layer, hidden) if checkpointing else layer(hidden)
        return hidden

    def example_output(self, layer: int, hidden: Any, batch: Batch) -> Any:
        with evaluating(self.layers[layer]):
            return self.run(range(layer, layer + 1), hidden, batch, torch.device("cpu"), False)

    def _loss_on(self, device: torch.device) -> Loss:
        return self._loss.to(device) if isinstance(self._loss, nn.Module) else self._loss

    def trial(self, device: torch.device) -> AbstractContextManager[None]:
        return restoring_state(self._loss_on(device))

    def counts(
        self, microbatches: list[Batch], outputs: list[torch.Tensor], device: torch.device
    ) -> list[float]:
        # Around all the calls, so that a loss whose value moves from call to call is refused.
        with self.trial(device):
            return self._checked_counts(microbatches, outputs, device)

    def _checked_counts(
        self, microbatches: list[Batch], outputs: list[torch.Tensor], device: torch.device
    ) -> list[float]:
        """Tries the loss on made-up outputs: two microbatches must give what they give as one."""
        counts, earlier = [], None
        for number, (batch, like) in enumerate(zip(microbatches, outputs, strict=True)):
            # Fit to be probabilities, and of two scales, so that a root of a mean shows.
            dtype = torch.promote_types(like.dtype, torch.float32)
            output = torch.empty_like(like, dtype=dtype, device=device)
            output = output.uniform_(0.1, 0.9) / 3 ** (number % 2)
            labels = batch["labels"].to(device)
            mean, count = self._mean_and_count(output, labels)
            counts.append(count)
            part = output, labels, mean * count if count else 0.0
            if earlier is not None and (total := sum(counts[-2:])):
                both = torch.cat([earlier[0], output]), torch.cat([earlier[1], labels])
                joined = self._mean_and_count(*both)[0]
                apart = (earlier[2] + part[2]) / total
                if math.isfinite(joined) and not math.isclose(
                    joined, apart, rel_tol=1e-5, abs_tol=1e-7
                ):
                    raise InputError(
                        "the loss must be a mean over rows, a cross-entropy or an nll_loss, but "
                        f"two microbatches give {apart:.6g} apart and {joined:.6g} together"
                    )
            earlier = part
        return counts

    def _mean_and_count(self, output: torch.Tensor, labels: torch.Tensor) -> tuple[float, float]:
        loss = self._loss_on(output.device)
        with (
            torch.compiler.set_stance("force_eager"),
            denominators.noting_means() as means,
            torch.no_grad(),
            _AtLeastFloat32(),  # the rounding of 16 bits would hide a wrong count
        ):
            mean = loss(output, labels)
        return float(mean), float(means[0][1]) if means else len(labels)

    def loss_sum(self, output: torch.Tensor, batch: Batch, count: float) -> torch.Tensor:
        if count == 0:  # the mean would be NaN
            return output[:0].sum()
        return self._loss_on(output.device)(output, batch["labels"].to(output.device)) * count
