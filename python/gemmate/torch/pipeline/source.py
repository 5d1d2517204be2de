"""A folder of transformers. Only its safetensors are read, and none of its code runs."""

import json
import os
import zlib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import torch

from gemmate._core import InputError
from gemmate.torch.pipeline.language_model import family_of
from gemmate.torch.pipeline.model import Weight
from gemmate.torch.pipeline.shards import Shards

CONFIG, WEIGHTS, INDEX = "config.json", "model.safetensors", "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"


class Source:
    def __init__(self, folder: str | os.PathLike[str], dtype: torch.dtype | None) -> None:
        self.folder, self._dtype = Path(folder).resolve(), dtype
        if (self.folder / ADAPTER_CONFIG).is_file():
            raise InputError(
                f"{folder} holds an adapter; give the base model's folder, and load the adapter "
                "with peft.PeftModel.from_pretrained in prepare="
            )
        if not (self.folder / CONFIG).is_file():
            raise InputError(
                f"{folder} is no folder with a {CONFIG}; every host needs its own copy, which for "
                "a model of the hub huggingface_hub.snapshot_download makes"
            )
        try:
            settings = json.loads((self.folder / CONFIG).read_bytes())
            family_of(settings["model_type"])
        except (json.JSONDecodeError, UnicodeDecodeError, KeyError, TypeError) as error:
            raise InputError(f"{self.folder / CONFIG} names no model_type: {error}") from error
        if settings.get("quantization_config"):
            raise InputError(f"the model in {folder} is quantised, which a Pipeline does not take")
        if (self.folder / WEIGHTS).is_file():
            self._shards = Shards(self.folder, [WEIGHTS])
        elif (self.folder / INDEX).is_file():
            self._shards = Shards.of_index(self.folder / INDEX)
        else:
            raise InputError(f"{folder} has no {WEIGHTS}; a Pipeline loads safetensors only")

    def fingerprint(self) -> int:
        """Tells a copy from another model, or another version of this one, without reading all."""
        return self._shards.checksum_of_rows(zlib.crc32((self.folder / CONFIG).read_bytes()))

    def skeleton(self) -> Any:
        """The model with no parameters in memory. Buffers are real, since few are in the files."""
        import transformers
        from accelerate import init_empty_weights

        config = transformers.AutoConfig.from_pretrained(self.folder, trust_remote_code=False)
        # Most folders hold 16 bits, in which an optimizer's small updates would be rounded away.
        dtype = self._dtype or torch.promote_types(config.dtype or torch.float32, torch.float32)
        with init_empty_weights(include_buffers=False), torch.random.fork_rng([]):
            module = transformers.AutoModelForCausalLM.from_config(
                config, dtype=dtype, trust_remote_code=False
            )
        module.tie_weights()
        if (self.folder / "generation_config.json").is_file():
            module.generation_config = transformers.GenerationConfig.from_pretrained(self.folder)
        return module.train()

    def _stored_names(self, weight: Weight) -> list[str]:
        # The files of a base model, such as GPT-2's own, leave out the first part of each name.
        names = (*weight.names, *(name.partition(".")[2] for name in weight.names))
        return [name for name in names if name in self._shards.shapes]

    def check(self, weights: Iterable[Weight]) -> None:
        for weight in weights:
            shapes = [self._shards.shapes[name] for name in self._stored_names(weight)]
            if weight.is_saved and shapes[:1] != [list(weight.tensor.shape)]:
                raise InputError(
                    f"{CONFIG} needs {weight.names[0]} of the shape {list(weight.tensor.shape)}, "
                    f"but {self.folder} has {shapes[0] if shapes else 'none'}"
                )

    def load(self, weight: Weight, device: torch.device) -> None:
        name, *others = self._stored_names(weight)
        tensor = self._shards.read(name)
        for other in others:
            if not torch.equal(tensor, self._shards.read(other)):
                raise InputError(f"{CONFIG} ties {name} to {other}, but their values differ")
        weight.put(tensor.to(device, weight.tensor.dtype, copy=True))
