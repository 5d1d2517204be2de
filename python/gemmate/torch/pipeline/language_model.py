"""A causal language model of transformers. Its layers are its blocks, of which the first also has
the embeddings and the last the head."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from typing import Any, NoReturn

import torch
from torch import nn
from torch.nn import functional
from torch.utils.checkpoint import checkpoint

from gemmate._core import InputError
from gemmate.torch.pipeline.model import Batch, Model, Weight

_IGNORED = -100
_DEFAULT_TOKENS = 512


@dataclass(frozen=True)
class Family:
    """The paths of a model's modules."""

    embeddings: Sequence[str]
    blocks: str
    head: Sequence[str]


_LLAMA = Family(["model.embed_tokens"], "model.layers", ["model.norm", "lm_head"])
FAMILIES = {
    "gpt2": Family(
        ["transformer.wte", "transformer.wpe"], "transformer.h", ["transformer.ln_f", "lm_head"]
    ),
    **dict.fromkeys(["llama", "mistral", "qwen2", "qwen3"], _LLAMA),
}


def family_of(model_type: str) -> Family:
    if model_type not in FAMILIES:
        raise InputError(
            f"a Pipeline takes the model types {', '.join(FAMILIES)}, not {model_type}; "
            "see Pipeline.add_family"
        )
    return FAMILIES[model_type]


class _EndOfStage(Exception):
    """Leaves the model's forward pass with the hidden states."""


def _end_stage(hidden: torch.Tensor, *_: Any, **__: Any) -> NoReturn:
    raise _EndOfStage(hidden)


@contextmanager
def _running_instead(forwards: dict[nn.Module, Any]) -> Iterator[None]:
    changes = {"forward": None, "gradient_checkpointing": False}
    earlier = {each: {k: vars(each)[k] for k in changes if k in vars(each)} for each in forwards}
    for module, forward in forwards.items():
        vars(module).update(changes, forward=forward)
    try:
        yield
    finally:
        for module, attributes in earlier.items():
            for key in changes:
                del vars(module)[key]
            vars(module).update(attributes)


class LanguageModel(Model):
    """words: the size of its vocabulary before `prepare`, if that has run."""

    def __init__(self, module: nn.Module, words: int | None = None) -> None:
        self.has_adapter = hasattr(module, "peft_config") and hasattr(module, "get_base_model")
        self.base = module.get_base_model() if self.has_adapter else module
        if hasattr(module, "peft_config") and not self.has_adapter:
            raise InputError("add the adapter with peft.get_peft_model")
        if self.has_adapter and any(hasattr(each, "_orig_mod") for each in module.modules()):
            raise InputError(
                "peft cannot save the adapter of a block that torch.compile has wrapped; "
                "call block.compile() instead"
            )
        family = family_of(self.base.config.model_type)
        try:
            self._embeddings = [self.base.get_submodule(path) for path in family.embeddings]
            self._blocks = list(self.base.get_submodule(family.blocks))
            head = [self.base.get_submodule(path) for path in family.head]
        except AttributeError as error:
            raise InputError(f"a Pipeline needs a causal language model, but {error}") from error
        layers = [nn.ModuleList([block]) for block in self._blocks]
        layers[0].extend(self._embeddings)
        layers[-1].extend(head)
        super().__init__(module, layers)
        table = self.base.get_input_embeddings().weight
        self._dtype, (self._words, self._width) = table.dtype, table.shape
        self.was_resized = words not in (None, self._words)

    def adapter_may_hold(self, weight: Weight) -> bool:
        """peft also saves embeddings that were resized, or that have an adapter."""
        ends = self.base.get_input_embeddings(), self.base.get_output_embeddings()
        is_embedding = any(each is weight.tensor for end in ends for each in end.parameters())
        return is_embedding or weight.tensor.requires_grad or "lora_" in weight.names[0]

    def name_batch(
        self,
        input_ids: torch.Tensor,
        labels: torch.Tensor,
        attention_mask: torch.Tensor | None = None,
        position_ids: torch.Tensor | None = None,
    ) -> Batch:
        batch = {"input_ids": input_ids, "labels": labels}
        masks = {"attention_mask": attention_mask, "position_ids": position_ids}
        batch |= {name: tensor for name, tensor in masks.items() if tensor is not None}
        for name, each in batch.items():
            if not torch.is_tensor(each) or each.ndim != 2 or each.shape != input_ids.shape:
                raise InputError(f"{name} must be a tensor of the batch's rows by its tokens")
        for name, ids in (("input_ids", input_ids), ("labels", labels[labels != _IGNORED])):
            if ids.is_floating_point() or ((ids < 0) | (ids >= self._words)).any():
                raise InputError(
                    f"{name} must hold whole numbers from 0 to {self._words - 1}; if the tokenizer "
                    "has new tokens, resize the model's embeddings"
                )
        return batch

    def default_example(self, rows: int) -> Batch:
        tokens = getattr(self.base.config, "max_position_embeddings", _DEFAULT_TOKENS)
        ids = torch.zeros(rows, min(tokens, _DEFAULT_TOKENS), dtype=torch.long)
        return self.name_batch(ids, ids)

    def run(
        self, layers: range, hidden: Any, batch: Batch, device: torch.device, checkpointing: bool
    ) -> torch.Tensor:
        """The model's own forward pass makes the masks and positions. Other ranks' blocks give the
        hidden states that came, so nothing that the model does before its blocks is done twice."""
        forwards: dict[nn.Module, Any] = {}
        if layers.start > 0:
            zero = hidden.new_zeros(())
            forwards |= dict.fromkeys(
                self._embeddings, lambda ids: zero.expand(*ids.shape, self._width)
            )
            forwards |= dict.fromkeys(self._blocks[: layers.start], lambda *_, **__: hidden)
        for block in self._blocks[layers.start : layers.stop] * checkpointing:
            forwards[block] = partial(checkpoint, block.forward, use_reentrant=False)
        if layers.stop < len(self._blocks):
            forwards[self._blocks[layers.stop]] = _end_stage
        inputs = {name: each.to(device) for name, each in batch.items() if name != "labels"}
        try:
            with _running_instead(forwards):
                return self.base(**inputs, use_cache=False, return_dict=True).logits
        except _EndOfStage as end:
            return end.with_traceback(None).args[0]  # its frames hold tensors

    def boundary(self, batch: Batch) -> torch.Tensor:
        return torch.empty(*batch["input_ids"].shape, self._width, dtype=self._dtype, device="meta")

    def example_output(self, layer: int, hidden: Any, batch: Batch) -> torch.Tensor:
        return torch.randn_like(self.boundary(batch), device="cpu") if hidden is None else hidden

    def counts(
        self, microbatches: list[Batch], outputs: list[Any], device: torch.device
    ) -> list[float]:
        return [float((batch["labels"][:, 1:] != _IGNORED).sum()) for batch in microbatches]

    def loss_sum(self, output: torch.Tensor, batch: Batch, count: float) -> torch.Tensor:
        targets = functional.pad(batch["labels"][:, 1:].long(), (0, 1), value=_IGNORED)
        logits = output.flatten(0, 1).to(torch.promote_types(output.dtype, torch.float32))
        return functional.cross_entropy(
            logits, targets.flatten().to(output.device), reduction="sum"
        )
