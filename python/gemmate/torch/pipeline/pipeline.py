"""The Pipeline that users hold."""

import math
import os
import warnings
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from gemmate._core import InputError
from gemmate.torch import links, versions
from gemmate.torch.pipeline import checkpoint, saving
from gemmate.torch.pipeline.language_model import FAMILIES, Family, LanguageModel
from gemmate.torch.pipeline.model import Batch, Model, Weight, input_of, rows_of, split
from gemmate.torch.pipeline.plan import layers_of, make_plan
from gemmate.torch.pipeline.probe import MakeOptimizer
from gemmate.torch.pipeline.ranks import Ranks, group_of, together
from gemmate.torch.pipeline.sequential import Loss, Sequential, evaluating
from gemmate.torch.pipeline.shards import checksum_of
from gemmate.torch.pipeline.source import Source
from gemmate.torch.pipeline.stage import Passes, Stage

Folder = str | os.PathLike[str]
Prepare = Callable[[Any], Any]

_DEFAULT_ROWS = 16
# Optimizers round differently on each kind of device, so the copies of a tied weight drift apart.
_STEPS_BETWEEN_COPIES = 100
_LEAST_BATCH_NORM_ROWS = 8


def _model_of(module: Any, prepare: Prepare | None, loss: Loss | None) -> Model:
    words = getattr(getattr(module, "config", None), "vocab_size", None)
    if prepare is not None and isinstance(prepared := prepare(module), nn.Module):
        module = prepared
    if hasattr(module, "_orig_mod"):
        raise InputError("a compiled model cannot be cut; compile its blocks one by one")
    if isinstance(module, nn.Sequential):
        return Sequential(module, loss)
    if not isinstance(module, nn.Module) or not hasattr(module, "config"):
        raise InputError(
            "a Pipeline takes an nn.Sequential, a language model of transformers or its folder, "
            f"not a {type(module).__name__}"
        )
    if loss is not None:
        raise InputError("a language model has its own loss; leave loss= out")
    return LanguageModel(module, words)


def _model_of_skeleton(skeleton: Any, prepare: Prepare | None, loss: Loss | None) -> Model:
    """Some or all of its weights have no values."""
    with torch.random.fork_rng([]), warnings.catch_warnings():
        warnings.filterwarnings("ignore", ".*copying from a non-meta parameter")
        try:
            return _model_of(skeleton, prepare, loss)
        except RuntimeError as error:
            raise InputError(
                f"prepare failed on a model whose weights are not loaded: {error}; if it needs "
                "their values, pass the loaded model in place of its folder"
            ) from error


def _own_limit(limit: float | Sequence[float] | None, ranks: Ranks) -> float:
    limits: Any = limit if isinstance(limit, list | tuple) else [limit] * ranks.size
    is_size = [each is None or (isinstance(each, int | float) and each > 0) for each in limits]
    if len(limits) != ranks.size or not all(is_size):
        raise InputError("memory_limit takes a number of bytes, such as 12 * 2**30, or one a rank")
    return float(limits[ranks.me] or math.inf)


def _check_counts(layers: Any, microbatches: Any) -> None:
    if microbatches is not None and not (isinstance(microbatches, int) and microbatches > 0):
        raise InputError(f"microbatches is {microbatches!r}; give a whole number above 0")
    if layers is not None and not (
        isinstance(layers, list | tuple) and layers and all(isinstance(n, int) for n in layers)
    ):
        raise InputError(f"layers is {layers!r}; give a whole number for each rank")


def _describe(batch: Batch) -> str:
    return f"{list(input_of(batch).shape)} with the checksum {checksum_of(batch.values()):08x}"


class Pipeline:
    """Cuts a model into stages that fit the ranks' devices. All ranks make every call.

    folder_or_model: a model is changed in place, and keeps only this rank's weights.
    layers: the number of blocks on each rank, in rank order. By default the planner chooses.
    memory_limit: bytes, for every rank or for each.
    example: the arguments of a step, as a tuple or a dict, for the largest batch to plan for.
    optimizer: makes one like yours from a list of parameters, so that the plan counts its memory.
    prepare: takes the model and changes it or returns another, as peft.get_peft_model does.
    """

    def __init__(
        self,
        folder_or_model: Folder | nn.Module,
        layers: Sequence[int] | None = None,
        microbatches: int | None = None,
        memory_limit: float | Sequence[float] | None = None,
        *,
        example: Sequence[torch.Tensor] | Mapping[str, torch.Tensor] | None = None,
        optimizer: MakeOptimizer = torch.optim.AdamW,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        autocast: torch.dtype | None = None,
        checkpointing: bool = False,
        prepare: Prepare | None = None,
        loss: Loss | None = None,
    ) -> None:
        self._ranks = ranks = Ranks(device)
        self.device = ranks.device
        with together():
            _check_counts(layers, microbatches)
            limit = _own_limit(memory_limit, ranks)
            source, model = self._open(folder_or_model, dtype, prepare, loss)
            trained = {each.tensor.dtype for each in model.weights if each.tensor.requires_grad}
            if torch.float16 in {*trained, autocast}:
                raise InputError("training in float16 needs loss scaling; use bfloat16 or float32")
            if example is None:
                batch = model.default_example(_DEFAULT_ROWS + -_DEFAULT_ROWS % (microbatches or 1))
            else:
                batch = model.batch(*([example] if isinstance(example, Mapping) else example))
            shapes = [
                (w.names, w.tensor.shape, w.tensor.dtype, w.tensor.requires_grad)
                for w in model.weights
            ]
            fingerprint = zlib.crc32(repr(shapes).encode(), source.fingerprint() if source else 0)
        links.require_same(f"the checksum {fingerprint:08x}", "the model")
        shape = batch and list(input_of(batch).shape)
        links.require_same([layers, microbatches, shape], "layers, microbatches and the example")
        whole = Stage(model, range(len(model.layers)), self.device, checkpointing, autocast)
        with model.trial(self.device):
            self.plan = make_plan(ranks, whole, batch, optimizer, layers, microbatches, limit)
        if ranks.me == 0:
            print(self.plan, flush=True)
        # The input's elements that a microbatch may have, unless the number of them is fixed.
        self._most_elements = math.inf
        if batch and not microbatches:
            self._most_elements = input_of(batch).numel() / self.plan.microbatches

        own = layers_of(self.plan, ranks.me)
        with together():
            self._model = model = self._load(source, own, prepare) if source else model
            for weight in model.weights:
                weight.move(self.device) if weight.is_in(own) else weight.drop()
        self._stage = replace(whole, model=model, layers=own)
        self._held = [weight for weight in model.weights if weight.is_in(own)]
        self._group = group_of(self.plan.order)
        self._tied = [
            (weight, group_of(holders))
            for weight in model.weights
            if isinstance(weight.tensor, nn.Parameter) and len(holders := self._holders(weight)) > 1
        ]
        self._tied = [(weight, group) for weight, group in self._tied if weight.is_in(own)]
        self._copy_tied_weights()
        self._placeholder = nn.Parameter(torch.zeros(1, device=self.device))
        self._outputs: dict[str, list[torch.Tensor]] = {}
        self._steps = 0

    def _open(
        self, given: Any, dtype: torch.dtype | None, prepare: Prepare | None, loss: Loss | None
    ) -> tuple[Source | None, Model]:
        """The model to plan for. That of a folder has no weights yet."""
        if isinstance(given, str | os.PathLike):
            source = Source(given, dtype)
            self._source_folder: Path | None = source.folder
            skeleton = source.skeleton()
            source.check(LanguageModel(skeleton).weights)
            return source, _model_of_skeleton(skeleton, prepare, loss)
        if dtype is not None:
            raise InputError("dtype is for a folder; make the model in the type that you want")
        model = _model_of(given, prepare, loss)
        if any(weight.tensor.device.type != "cpu" for weight in model.weights):
            raise InputError("a Pipeline takes a model whose weights are all on the CPU")
        name = getattr(given, "name_or_path", "")
        self._source_folder = Path(name).resolve() if name else None
        return None, model

    def _load(self, source: Source, own: range, prepare: Prepare | None) -> Model:
        skeleton = source.skeleton()
        for weight in LanguageModel(skeleton).weights:
            if weight.is_saved and weight.is_in(own):
                source.load(weight, self.device)
        return _model_of_skeleton(skeleton, prepare, None)

    @staticmethod
    def add_family(
        model_type: str, *, embeddings: Sequence[str], blocks: str, head: Sequence[str]
    ) -> None:
        """Takes the paths of a causal language model's modules, as `get_submodule` does."""
        FAMILIES[model_type] = Family(embeddings, blocks, head)

    def _holders(self, weight: Weight) -> list[int]:
        return [rank for rank in self.plan.order if weight.is_in(layers_of(self.plan, rank))]

    def _owned(self) -> list[Weight]:
        """Each weight that is saved, on one rank only."""
        me = self._ranks.me
        return [each for each in self._held if each.is_saved and self._holders(each)[0] == me]

    def _copy_tied_weights(self) -> None:
        for weight, group in self._tied:
            dist.broadcast(weight.tensor.detach(), self._holders(weight)[0], group)

    def named_parameters(self) -> Iterator[tuple[str, nn.Parameter]]:
        """This rank's, by their names in the whole model."""
        return ((w.names[0], w.tensor) for w in self._held if isinstance(w.tensor, nn.Parameter))

    def parameters(self) -> Iterator[nn.Parameter]:
        """This rank's. One with nothing to train gets an unused one, as optimizers need some."""
        parameters = [parameter for _, parameter in self.named_parameters()]
        yield from parameters
        if not any(parameter.requires_grad for parameter in parameters):
            yield self._placeholder

    def step(self, *args: Any, **named: Any) -> torch.Tensor:
        """Adds the gradients of the batch's mean loss to the parameters', and returns that loss.

        A language model takes input_ids, labels, attention_mask and position_ids, and an
        nn.Sequential takes inputs and labels. All ranks pass the same batch.
        """
        batch = self._agree_on("step", args, named)
        self._steps += 1
        if self._steps % _STEPS_BETWEEN_COPIES == 0:
            self._copy_tied_weights()
        tied = [
            (weight.tensor, group) for weight, group in self._tied if weight.tensor.requires_grad
        ]
        # Earlier steps' gradients have been summed already, so one rank alone keeps them.
        for weight, _ in self._tied:
            if self._holders(weight)[0] != self._ranks.me:
                weight.tensor.grad = None
        loss = self._run(batch, backward=True)
        for parameter, group in tied:
            if parameter.grad is None:
                parameter.grad = torch.zeros_like(parameter)
            dist.all_reduce(parameter.grad, group=group)
        return self._sum_over_ranks(loss)

    def evaluate(self, *args: Any, **named: Any) -> torch.Tensor:
        """The batch's mean loss, in evaluation mode and with no gradients."""
        batch = self._agree_on("evaluate", args, named)
        with evaluating(self._model.module):
            return self._sum_over_ranks(self._run(batch, backward=False))

    def _agree_on(self, call: str, args: Sequence[Any], named: dict[str, Any]) -> Batch:
        with together():
            batch = self._model.batch(*args, **named)
        links.require_same(f"{call} of {_describe(batch)}", "the batch")
        return batch

    def _sum_over_ranks(self, value: float) -> torch.Tensor:
        total = torch.tensor(value, dtype=torch.float64)
        dist.all_reduce(total, group=self._ranks.group)
        return total

    def _microbatches(self, batch: Batch) -> list[Batch]:
        rows = rows_of(batch)
        most_rows = max(self._most_elements // input_of(batch)[0].numel(), 1)
        count = self.plan.microbatches
        if math.isfinite(self._most_elements):
            count = max(count, math.ceil(rows / most_rows))
        count = max(min(count, rows // self._model.least_rows), 1)
        if self._model.least_rows > 1 and count > 1 and rows // count < _LEAST_BATCH_NORM_ROWS:
            warnings.warn(
                f"gemmate: batch norm sees only the {rows // count} rows of a microbatch; "
                "lower microbatches, or use GroupNorm or LayerNorm",
                stacklevel=4,
            )
        return split(batch, count)

    def _outputs_for(self, batch: Batch) -> list[Any]:
        """Collective: like each stage's output. A pass in evaluation mode finds it if need be."""
        if (boundary := self._model.boundary(batch)) is not None:
            return [boundary] * (len(self.plan.order) - 1) + [None]
        key = f"{input_of(batch).shape} {input_of(batch).dtype}"
        if key not in self._outputs:
            outputs: list[torch.Tensor] = []
            for rank in self.plan.order:
                found = None
                with together(), evaluating(self._model.module):
                    if rank == self._ranks.me:
                        hidden = (
                            torch.ones_like(outputs[-1], device=self.device) if outputs else None
                        )
                        output = self._stage.output(hidden, batch)
                        if not (torch.is_tensor(output) and output.is_floating_point()):
                            raise InputError(
                                f"layer {self._stage.layers[-1]} ends a stage, but gives no "
                                "floating-point tensor; give example= or layers="
                            )
                        found = [list(output.shape), str(output.dtype)]
                with torch.device("meta"):
                    outputs.append(saving.empty(*links.gather(found)[rank]))
            self._outputs[key] = outputs
        return self._outputs[key]

    def _run(self, batch: Batch, backward: bool) -> float:
        """Returns this rank's part of the loss. Microbatches of each size have a schedule."""
        stage, order, microbatches = self._stage, self.plan.order, self._microbatches(batch)
        with self._own_random_numbers():
            outputs = [self._outputs_for(each) for each in microbatches]
            with together():
                counts = stage.counts(microbatches, [like[-1] for like in outputs])
            if not stage.layers:
                return 0
            index, losses = order.index(self._ranks.me), []
            pending = zip(microbatches, counts, strict=True)
            for _, run in groupby(range(len(counts)), lambda n: rows_of(microbatches[n])):
                numbers = list(run)
                inner = [each.requires_grad_() for each in outputs[numbers[0]][:-1]]
                before, after = [None, *inner, None][index : index + 2]
                passes = Passes(stage, pending, sum(counts), after)
                versions.run_schedule(
                    passes, self.device, self._group, order, (before, after), len(numbers), backward
                )
                losses += passes.losses
        return float(sum(losses))

    @contextmanager
    def _own_random_numbers(self) -> Iterator[None]:
        """Stages must not drop out alike, nor move the generator that shuffles the ranks' data."""
        seed = zlib.crc32(repr((torch.initial_seed(), self._ranks.me, self._steps)).encode())
        gpus = [self.device] * (self.device.type == "cuda")
        with torch.random.fork_rng(gpus):
            torch.default_generator.manual_seed(seed)
            for gpu in gpus:
                torch.cuda.default_generators[gpu.index].manual_seed(seed)
            yield

    def clip_grad_norm_(self, max_norm: float) -> torch.Tensor:
        """As torch.nn.utils.clip_grad_norm_ over the whole model. Returns the norm."""
        gradients = [w.tensor.grad for w in self._owned() if w.tensor.grad is not None]
        norms = [
            torch.linalg.vector_norm(each, dtype=torch.promote_types(each.dtype, torch.float32))
            for each in gradients
        ]
        norm = self._sum_over_ranks(float(sum(each.double() ** 2 for each in norms))).sqrt()
        scale = float((max_norm / (norm + 1e-6)).clamp(max=1))
        for parameter in self.parameters():
            if parameter.grad is not None:
                parameter.grad.mul_(scale)
        return norm

    def save_pretrained(self, folder: Folder) -> None:
        """On rank 0's disk: a folder for `from_pretrained`, or an nn.Sequential's state dict."""
        saving.save_model(
            self._ranks, self._model, self._owned(), Path(folder), self._source_folder
        )

    def save_checkpoint(
        self, folder: Folder, optimizer: torch.optim.Optimizer, extra: Any = None
    ) -> None:
        """On rank 0's disk. `extra` is rank 0's, and anything that JSON holds, such as the step."""
        owned, source = self._owned(), self._source_folder
        checkpoint.save(self._ranks, owned, optimizer, self._steps, extra, Path(folder), source)

    def load_checkpoint(self, folder: Folder, optimizer: torch.optim.Optimizer) -> Any:
        """From rank 0's disk, whatever the split that saved it. Returns its `extra`."""
        self._steps, extra = checkpoint.load(
            self._ranks, self._model.weights, self._held, optimizer, Path(folder)
        )
        return extra
