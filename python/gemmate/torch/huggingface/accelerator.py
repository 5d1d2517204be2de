"""The Accelerator."""

import json
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import accelerate
import torch
import torch.distributed as dist
from accelerate.utils import (
    DistributedType,
    InitProcessGroupKwargs,
    gather_object,
    recursively_apply,
    send_to_device,
)
from torch.nn.parallel import DistributedDataParallel

from gemmate import attempt
from gemmate._core import InputError
from gemmate.torch import links
from gemmate.torch.adapters.balancer import LoopBalancer
from gemmate.torch.adapters.loader import BalancedLoader, Options, can_balance
from gemmate.torch.checkpoints import Checkpoints, Folder
from gemmate.torch.huggingface.state import prepare_state
from gemmate.torch.joining import Timeout
from gemmate.torch.sampler import MaxRows, require_one_batch
from gemmate.torch.samples import leaves
from gemmate.torch.sending import Sending
from gemmate.torch.splits import Pass, Plan

_SAMPLERS_FILE = "gemmate_samplers.json"
_OTHER_PARALLELISM = ("deepspeed_plugin", "fsdp_plugin", "megatron_lm_plugin", "parallelism_config")


class PassLoader(BalancedLoader):
    """Gives one pass at a time, and tells the Accelerator which."""

    accelerator: "Accelerator"
    device: torch.device | None
    end_of_dataloader = False
    remainder = 0  # no sample is repeated
    use_stateful_dataloader = False
    _is_accelerate_prepared = True

    @property
    def total_dataset_length(self) -> int:
        return len(self.dataset)

    def __iter__(self) -> Iterator[Any]:
        accelerator, state = self.accelerator, self.accelerator.gradient_state
        outer = accelerator._current
        state._add_dataloader(self)
        try:
            for part, data in self.passes(accelerator._plan_for_evaluation(self)):
                self.end_of_dataloader = part.ends_epoch and part.is_last
                accelerator._expect(part, self)
                yield (
                    send_to_device(data, self.device, accelerator.non_blocking)
                    if self.device
                    else data
                )
        finally:
            if self in state.dataloader_references:
                state._remove_dataloader(self)
            if accelerator._current and accelerator._current[1] is self:
                accelerator._expect(*outer or (None, None))


class Accelerator(accelerate.Accelerator):
    """Accelerate's, with each rank's part of the global batch matched to its speed.

    shares, initial_shares, min_rows, max_rows: as BalancedBatchSampler's.
    sync, send_bits: as Balancer's.
    """

    balancer: LoopBalancer | None = None
    """Once a model is prepared. It has `report()` and `sampler`."""

    _how_to_count = "call accelerator.backward(loss_sum, count=count)"

    def __init__(
        self,
        *args: Any,
        shares: Sequence[float] | None = None,
        initial_shares: Sequence[float] | None = None,
        min_rows: int | None = None,
        max_rows: MaxRows = None,
        sync: str | int = "step",
        send_bits: int = 32,
        **kwargs: Any,
    ) -> None:
        for name in _OTHER_PARALLELISM:
            if kwargs.get(name) is not None:
                raise InputError(f"gemmate balances DDP only; leave {name} out")
        prepare_state(kwargs.get("cpu", False))
        handlers = kwargs.get("kwargs_handlers") or []
        starts = [each for each in handlers if isinstance(each, InitProcessGroupKwargs)]
        self._timeout: Timeout = starts[0].timeout if starts else None
        kwargs["kwargs_handlers"] = [each for each in handlers if each not in starts]
        super().__init__(*args, **kwargs)
        if self.distributed_type != DistributedType.MULTI_CPU:
            raise InputError(f"gemmate balances DDP only, and this job is {self.distributed_type}")
        self._options = Options(shares, initial_shares, min_rows, max_rows)
        self._sending = Sending(sync, send_bits)
        self._current: tuple[Pass, BalancedLoader] | None = None
        self._divisor: torch.Tensor | None = None
        self._is_accumulating = False
        self._loss_so_far: torch.Tensor | None = None
        self.register_save_state_pre_hook(self._save_samplers)
        self.register_save_state_pre_hook(self._warn_of_own_weights)
        self.register_load_state_pre_hook(self._load_samplers)

    def _expect(self, part: Pass | None, loader: BalancedLoader | None) -> None:
        self._current = (part, loader) if part and loader is not None else None
        if self.balancer:
            self.balancer._expect(part, None if loader is None else loader.sampler)

    def _balanced(self, kind: type[BalancedLoader], loader: Any, options: Options) -> Any:
        seed = self.dataloader_config.data_seed
        if seed is None:
            seed = links.gather(torch.initial_seed())[0]
        batches_a_step = 1 if self.split_batches else attempt.all_ranks(self.num_processes)
        return kind(loader, options, seed, batches_a_step, True)

    def _plan_for_evaluation(self, loader: BalancedLoader) -> Plan | None:
        """Scripts average over the ranks and over `len(loader)`, so both must be as in stock.
        Evaluation mode alone says little, since a pretrained model is loaded in it."""
        evaluates = not torch.is_grad_enabled()
        if self.balancer and self.balancer.sampler not in (None, loader.sampler):
            evaluates |= not self.balancer._module.training
            if evaluates:
                self._average()
        return Plan([1] * self.num_processes, None, equal_passes=True) if evaluates else None

    def prepare_data_loader(
        self, data_loader: Any, device_placement: bool | None = None, *args: Any, **kwargs: Any
    ) -> Any:
        if not can_balance(data_loader) or getattr(data_loader, "_is_accelerate_prepared", False):
            return super().prepare_data_loader(data_loader, device_placement, *args, **kwargs)
        loader = self._balanced(PassLoader, data_loader, self._options)
        is_placed = self.device_placement if device_placement is None else device_placement
        loader.accelerator, loader.device = self, self.device if is_placed else None
        self._dataloaders.append(loader)
        return loader

    def prepare_model(self, model: Any, *args: Any, **kwargs: Any) -> Any:
        prepared = super().prepare_model(model, *args, **kwargs)
        wrapper = getattr(prepared, "_orig_mod", prepared)  # from torch.compile
        if not isinstance(wrapper, DistributedDataParallel) or wrapper is model:
            return prepared
        if self.balancer is None:
            accumulates = self._accumulates()
            self.balancer = LoopBalancer(
                wrapper,
                self._optimizers,
                accumulates,
                self._how_to_count,
                self._timeout,
                self._sending,
            )
        elif self._options.max_rows is not None:
            raise InputError("max_rows serves one trained model; wrap the models in one module")
        return prepared

    def prepare_scheduler(self, scheduler: Any) -> Any:
        """Accelerate steps it once for each rank, which must count those of missing hosts too."""
        prepared, ranks = (
            super().prepare_scheduler(scheduler),
            attempt.all_ranks(self.num_processes),
        )
        if ranks != self.num_processes and prepared is not scheduler:
            whole_job = partial(SimpleNamespace, num_processes=ranks)
            prepared.step = patch("accelerate.scheduler.AcceleratorState", whole_job)(prepared.step)
        return prepared

    def checkpoints(self, folder: Folder = None, **objects: Any) -> Checkpoints:
        """Of all that has been prepared or registered, and of `objects`."""
        kinds = {"model": self._models, "optimizer": self._optimizers}
        kinds |= {"scheduler": self._schedulers, "loader": self._balanced_loaders()}
        kinds |= {"scaler": [self.scaler] * bool(self.scaler), "object": self._custom_objects}
        own = {f"{kind} {n}": each for kind in kinds for n, each in enumerate(kinds[kind])}
        return Checkpoints(folder, **own, **objects)

    def _accumulates(self) -> bool:
        return bool(self.gradient_accumulation_steps > 1)

    def _average(self) -> None:
        if self.balancer:
            self.balancer.average()

    def wait_for_everyone(self) -> None:
        """Scripts call it before they save, so it ends a round of local steps."""
        self._average()
        # Accelerate 1.15's own takes the local rank for the number of a GPU.
        if dist.is_initialized():
            dist.barrier()

    def end_training(self) -> None:
        self._average()
        super().end_training()

    def _warn_of_own_weights(self, *_: Any) -> None:
        """It cannot average, since some scripts call `save_state` on one rank only."""
        if self.balancer and self.balancer._local and not self.balancer._local.replicas_agree:
            self.balancer._warn(
                "save_state() saves one rank's weights, which lack the others' local steps; "
                "call accelerator.wait_for_everyone() on all ranks first"
            )

    def free_memory(self, *objects: Any) -> Any:
        self.balancer = self._current = None
        return super().free_memory(*objects)

    def skip_first_batches(self, dataloader: Any, num_batches: int = 0) -> Any:
        if isinstance(dataloader, BalancedLoader):
            return dataloader.without_first(num_batches)
        return super().skip_first_batches(dataloader, num_batches)

    @contextmanager
    def accumulate(self, *models: Any) -> Iterator[None]:
        """Only a batch's last pass counts towards `gradient_accumulation_steps`."""
        with ExitStack() as stack:
            if self._current is None or self._current[0].is_last:
                stack.enter_context(super().accumulate(*models))
                stack.enter_context(patch.object(self, "_is_accumulating", True))
            else:
                self.sync_gradients = False
            yield

    def backward(
        self, loss: torch.Tensor, count: float | torch.Tensor | None = None, **kwargs: Any
    ) -> None:
        """With `count`, the loss is a sum over so many things. Else it is this rank's mean."""
        run = partial(super().backward, **kwargs)
        if self.balancer is None:
            raise InputError("prepare the model with this Accelerator before its backward pass")
        self._loss_so_far = self.balancer._backward(loss, run, None, count, self._divisor)
        if self._current and isinstance(self._current[1], PassLoader) and not self._is_accumulating:
            part = self._current[0]
            if not (part.is_first and part.is_last):
                self.sync_gradients = part.is_last

    def gather(self, tensor: Any) -> Any:
        """The first dimension may differ between the ranks."""

        def gather_one(own: torch.Tensor) -> torch.Tensor:
            own = torch.atleast_1d(own.detach())
            sizes = links.gather(len(own))
            padded = own.new_zeros(max(sizes), *own.shape[1:])
            padded[: len(own)] = own
            parts = [torch.empty_like(padded) for _ in sizes]
            dist.all_gather(parts, padded)
            return torch.cat([part[:size] for part, size in zip(parts, sizes, strict=True)])

        return recursively_apply(gather_one, tensor, error_on_other_type=True)

    def gather_for_metrics(self, input_data: Any, use_gather_object: bool = False) -> Any:
        """Leaves out fillers. A loss that was repeated `batch_size` times counts once a row."""
        if self._current is None:
            return super().gather_for_metrics(input_data, use_gather_object)
        part, loader = self._current
        if part.batch == 0:
            require_one_batch(links.gather(part.checksum))

        def trim(values: Any) -> Any:
            if part.is_filler:
                return (torch.atleast_1d(values) if torch.is_tensor(values) else values)[:0]
            is_repeated = (
                torch.is_tensor(values)
                and values.is_floating_point()
                and values.shape == (loader.batch_size,)
                and bool(torch.isclose(values, values[0], 0, 0, equal_nan=True).all())
            )
            return values[:1].repeat(part.rows) if is_repeated else values

        if use_gather_object or not all(map(torch.is_tensor, leaves(input_data))):
            return gather_object(trim(input_data))
        return self.gather(recursively_apply(trim, input_data))

    def _balanced_loaders(self) -> list[BalancedLoader]:
        return [each for each in self._dataloaders if isinstance(each, BalancedLoader)]

    def _save_samplers(self, _models: Any, _weights: Any, folder: str) -> None:
        if self.is_main_process or self.project_configuration.save_on_each_node:
            states = [each.state_dict() for each in self._balanced_loaders()]
            Path(folder, _SAMPLERS_FILE).write_text(json.dumps(states))

    def _load_samplers(self, _models: Any, folder: str) -> None:
        """As in Accelerate, a script skips the batches itself, unless its loaders are stateful."""
        if (file := Path(folder, _SAMPLERS_FILE)).exists():
            start = {} if self.use_stateful_dataloader else {"samples": 0}
            states = json.loads(file.read_text())
            for loader, state in zip(self._balanced_loaders(), states, strict=False):
                loader.load_state_dict(state | start)
