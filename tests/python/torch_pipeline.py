"""Pipelines of language models against one process: torch_pipeline.py FOLDER DEVICE,DEVICE.

Only rank 0 can see what is saved. A job resumes from the checkpoint of an earlier one, if any.
"""

import copy
import dataclasses
import gc
import itertools
import json
import shutil
from functools import partial
from pathlib import Path
from unittest.mock import patch

import peft
import torch
import torch.distributed as dist
import transformers
from safetensors.torch import load_file, save_file
from torch import nn
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.nn import functional
from torch.testing import assert_close

import gemmate.torch
from gemmate.torch.pipeline import saving, shards
from torch_checks import from_all, refused, run_checks
from torch_pipeline_checks import DEVICES, ERROR, FOLDER, ME, SIZE, Pipeline, close, same_gradients

transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()

LAYERS = {2: (3, 1), 3: (1, 2, 1)}[SIZE]
WORDS, TOKENS = 50, 66  # two rows of hidden states are too large for MPI's eager sends
SIZES = {"vocab_size": WORDS, "hidden_size": 64, "num_hidden_layers": 4, "num_attention_heads": 2}
LLAMA = {**SIZES, "intermediate_size": 32, "num_key_value_heads": 1, "max_position_embeddings": 80}
NO_DROPOUT = dict.fromkeys(["resid_pdrop", "embd_pdrop", "attn_pdrop"], 0.0)
NUMBERS = itertools.count()
SETTINGS = {
    "gpt2": {**SIZES, **NO_DROPOUT, "n_inner": 32, "n_positions": 80},
    "llama": LLAMA,
    "mistral": {**LLAMA, "sliding_window": 9},
    "qwen2": {**LLAMA, "use_sliding_window": True, "sliding_window": 9, "max_window_layers": 2},
    "qwen3": {**LLAMA, "head_dim": 16, "tie_word_embeddings": True},
    "granite": {**LLAMA, "embedding_multiplier": 3.0, "logits_scaling": 2.0},
}


def saved(model_type, folder=None, dtype=torch.float64, **options):
    """A model, and this rank's own folder of it."""
    torch.manual_seed(0)
    config = transformers.AutoConfig.for_model(model_type, **SETTINGS[model_type])
    model = transformers.AutoModelForCausalLM.from_config(config, dtype=dtype)
    folder = folder or model_type
    original = FOLDER / f"{SIZE}-{next(NUMBERS)}"
    model.save_pretrained(original, **options)  # only rank 0 writes
    dist.barrier()
    shutil.rmtree(folder, ignore_errors=True)
    shutil.copytree(original, folder)
    return model.double(), folder


def text(rows, tokens=TOKENS):
    """Padded on either side. The last row has no label at all."""
    ids = torch.randint(WORDS, (rows, tokens), generator=torch.Generator().manual_seed(rows))
    mask = torch.ones_like(ids)
    mask[0, :3] = mask[1 % rows, -4:] = 0
    labels = ids.masked_fill((mask == 0) | (ids % 3 == 0), -100)
    labels[0, 3] = -100
    labels[max(rows - 1, 1) :] = -100
    return {"input_ids": ids, "labels": labels, "attention_mask": mask}


def loss_of(model, input_ids, labels, attention_mask):
    logits = model(input_ids=input_ids, attention_mask=attention_mask).logits
    return functional.cross_entropy(logits[:, :-1].flatten(0, 1), labels[:, 1:].flatten())


def both_step(pipe, whole, batch, error=ERROR):
    wanted = loss_of(whole, **batch)
    wanted.backward()
    close(pipe.step(**batch), wanted, error)
    same_gradients(pipe, whole, error)


def same_weights(model, whole):
    for name, tensor in whole.state_dict().items():
        close(model.state_dict()[name], tensor, 100 * ERROR)


def check_each_family():
    assert refused("add_family", lambda: Pipeline(saved("granite")[1]))
    gemmate.torch.Pipeline.add_family(
        "granite",
        embeddings=["model.embed_tokens"],
        blocks="model.layers",
        head=["model.norm", "lm_head"],
    )
    for number, model_type in enumerate(SETTINGS):
        whole, folder = saved(model_type, max_shard_size="100KB")
        with patch.object(
            shards.Shards, "read", autospec=True, side_effect=shards.Shards.read
        ) as read:
            pipe = Pipeline(
                folder, LAYERS, SIZE, example=text(SIZE, 8), checkpointing=number % 2 == 0
            )
        assert {call.args[1] for call in read.call_args_list} == set(dict(pipe.named_parameters()))
        both_step(pipe, whole, text(2 * SIZE))
        both_step(pipe, whole, text(SIZE + 1, 9))  # ragged, shorter, and added to the last
    both_step(pipe, whole, text(1, 12))  # fewer rows than stages


def check_training_saving_and_resuming():
    """With tied weights, in a folder that names them as GPT-2's own does."""
    whole, folder = saved("gpt2", "base")
    tensors = load_file("base/model.safetensors")
    save_file({k.removeprefix("transformer."): v for k, v in tensors.items()}, "base/other")
    Path("base/other").replace("base/model.safetensors")
    adam = partial(torch.optim.AdamW, eps=1e-3)

    def train(pipe, optimizer, whole, its_optimizer):
        both_step(pipe, whole, text(4, 10), 100 * ERROR)
        norm = nn.utils.clip_grad_norm_(whole.parameters(), 0.1)
        close(pipe.clip_grad_norm_(0.1), norm, 100 * ERROR)
        for each in (optimizer, its_optimizer):
            each.step()
            each.zero_grad()

    pipe = Pipeline(folder, LAYERS, 2, example=text(2, 8))
    optimizer, its_optimizer = (
        adam(pipe.parameters(), 0.01, fused=ME == 0),
        adam(whole.parameters(), 0.01),
    )
    train(pipe, optimizer, whole, its_optimizer)
    earlier = sorted(from_all([str(path) for path in Path().glob("checkpoint-*")])[0])
    with patch.object(saving, "_SHARD_BYTES", 300_000):
        for _ in range(2):
            pipe.save_checkpoint(f"checkpoint-{SIZE}", optimizer, {"step": 1})
            pipe.save_pretrained("trained")
    assert ME == 0 or not Path("trained").exists()
    if ME == 0:
        same_weights(transformers.AutoModelForCausalLM.from_pretrained("trained"), whole)
        index = json.loads(Path("trained/model.safetensors.index.json").read_text())
        files = {path.name for path in Path("trained").glob("*.safetensors")}
        assert files == set(index["weight_map"].values())
        assert len(files) > 1

    pipe = Pipeline(folder, (0, *[1] * (SIZE - 2), 6 - SIZE), 3, example=text(3, 8))
    assert "rank 0 (" in str(pipe.plan).splitlines()[-1] and "left out" in str(pipe.plan)
    optimizer = adam(pipe.parameters(), 7.0)
    assert pipe.load_checkpoint([*earlier, f"checkpoint-{SIZE}"][0], optimizer) == {"step": 1}
    train(pipe, optimizer, whole, its_optimizer)
    close(pipe.evaluate(text(5, 7)), loss_of(whole, **text(5, 7)), 100 * ERROR)
    assert all(parameter.grad is None for parameter in pipe.parameters())

    before = {path.name: path.read_bytes() for path in Path().glob("trained/*")}
    with patch("safetensors.torch.save_file", side_effect=OSError("the disk is full")):
        assert refused("the disk is full", lambda: pipe.save_pretrained("trained"))
    assert before == {path.name: path.read_bytes() for path in Path().glob("trained/*")}
    assert refused("another folder", lambda: pipe.save_pretrained("./base/"))
    pipe.save_pretrained("trained")
    if ME == 0:
        same_weights(transformers.AutoModelForCausalLM.from_pretrained("trained"), whole)
        assert [path.name for path in Path().glob("trained/model*")] == ["model.safetensors"]


def check_lora():
    """The first stage has nothing to train."""

    def adapt(model):
        torch.manual_seed(1)
        config = peft.LoraConfig(
            r=2, target_modules=["q_proj"], layers_to_transform=[3], init_lora_weights=False
        )
        return peft.get_peft_model(model, config)

    base, folder = saved("llama")
    whole = adapt(copy.deepcopy(base))
    for given in (folder, copy.deepcopy(base)):
        pipe = Pipeline(given, LAYERS, 2, example=text(2, 8), prepare=adapt, checkpointing=True)
        whole.zero_grad()
        both_step(pipe, whole, text(4, 10))
    for model in (pipe, whole):
        torch.optim.SGD([each for each in model.parameters() if each.requires_grad], 1).step()
    pipe.save_pretrained("adapter")
    assert refused("holds an adapter", lambda: Pipeline("adapter"))
    assert refused(
        "not loaded", lambda: Pipeline(folder, prepare=lambda m: m.lm_head.weight.sum().item())
    )
    if ME == 0:
        loaded = peft.PeftModel.from_pretrained(base, "adapter")
        close(loss_of(loaded, **text(3)), loss_of(whole, **text(3)), 1e-6 + ERROR)


def check_lora_keeps_resized_embeddings():
    def adapt(model):
        torch.manual_seed(1)
        model.resize_token_embeddings(WORDS + 2, mean_resizing=False)
        return peft.get_peft_model(model, peft.LoraConfig(r=2, target_modules=["q_proj"]))

    base, folder = saved("llama")
    for given in (folder, copy.deepcopy(base)):
        pipe = Pipeline(given, LAYERS, 2, example=text(2, 8), prepare=adapt)
        same_adapter(pipe, base)


def same_adapter(pipe, base):
    held = {name: each.detach().cpu() for name, each in pipe.named_parameters()}
    held = {name: each for part in from_all(held) for name, each in part.items()}
    pipe.save_pretrained("resized")
    if ME == 0:
        base = copy.deepcopy(base)
        base.resize_token_embeddings(WORDS + 2, mean_resizing=False)
        assert_close(dict(peft.PeftModel.from_pretrained(base, "resized").named_parameters()), held)


def check_wrapped_blocks_are_clipped_and_saved_under_their_plain_names():
    def wrap(model):
        blocks = model.model.layers
        blocks[0], blocks[3] = checkpoint_wrapper(blocks[0]), torch.compiler.disable(blocks[3])
        assert hasattr(blocks[3], "_orig_mod")

    whole, folder = saved("llama")
    pipe = Pipeline(folder, LAYERS, 2, example=text(2, 8), prepare=wrap)
    both_step(pipe, whole, text(4, 10))
    close(pipe.clip_grad_norm_(1), nn.utils.clip_grad_norm_(whole.parameters(), 1), 100 * ERROR)
    pipe.save_pretrained("wrapped")
    if ME == 0:
        assert_close(load_file("wrapped/model.safetensors"), whole.state_dict())
    assert refused("compiled model", lambda: Pipeline(folder, prepare=torch.compiler.disable))

    def with_lora(model):
        wrap(model)
        return peft.get_peft_model(model, peft.LoraConfig(target_modules=["q_proj"]))

    assert refused("block.compile()", lambda: Pipeline(folder, prepare=with_lora))


def check_packed_texts_stay_apart():
    whole, folder = saved("llama")
    ids = text(2, 10)["input_ids"]
    labels = ids.index_fill(1, torch.tensor(5), -100)
    halves = ids.view(4, 5)
    wanted = loss_of(whole, halves, halves, None)
    pipe = Pipeline(folder, LAYERS, 2, example=text(2, 10))
    close(
        pipe.step(ids, labels, position_ids=(torch.arange(10) % 5).expand(2, -1)),
        wanted,
        1e-6 + ERROR,
    )


def check_a_model_that_was_tied_by_hand_and_has_an_optimizer_already():
    whole = saved("llama")[0]
    whole.lm_head.weight = whole.model.embed_tokens.weight
    model = copy.deepcopy(whole)
    optimizers = [torch.optim.SGD(each.parameters(), 1) for each in (model, whole)]
    pipe = Pipeline(model, LAYERS, 2, example=text(2, 8))
    both_step(pipe, whole, text(2, 8))
    for optimizer in optimizers:
        optimizer.step()
    pipe.save_pretrained("by-hand")
    if ME == 0:
        same_weights(transformers.AutoModelForCausalLM.from_pretrained("by-hand"), whole)


def check_bf16():
    for options in (
        {"dtype": torch.bfloat16},
        {"autocast": torch.bfloat16},
    ):
        whole, folder = saved("qwen3", dtype=torch.bfloat16)
        pipe = Pipeline(folder, LAYERS, 2, example=text(2, 8), **options)
        assert {each.dtype for each in pipe.parameters()} == {options.get("dtype", torch.float32)}
        both_step(pipe, whole, text(4, 10), 0.1)
        assert abs(pipe.evaluate(**text(4, 10)) - loss_of(whole, **text(4, 10))) > 1e-6


def check_the_planner_follows_memory():
    whole, folder = saved("llama")
    batch = text(4, 8)
    gc.collect()  # a plan counts all that a GPU holds
    needs = Pipeline(folder, LAYERS[::-1], 4, example=batch).plan.memory_bytes
    gc.collect()
    pipe = Pipeline(folder, memory_limit=[1.01 * each for each in needs], example=batch)
    assert all(got <= 1.01 * most for got, most in zip(pipe.plan.memory_bytes, needs, strict=True))
    assert "cuda" in DEVICES or len(pipe.plan.order) > 1
    both_step(pipe, whole, text(5, 20))
    # The planner may put the ranks in any order.
    plan = gemmate.torch.pipeline.pipeline.make_plan
    with patch(
        "gemmate.torch.pipeline.pipeline.make_plan",
        lambda *args: dataclasses.replace(plan(*args), order=(*range(1, SIZE), 0)),
    ):
        pipe = Pipeline(folder, LAYERS, 4, example=batch)
    whole.zero_grad()
    both_step(pipe, whole, batch)
    with patch.object(shards.Shards, "read", side_effect=AssertionError):
        assert refused("MiB of memory is missing", lambda: Pipeline(folder, memory_limit=1000))


def check_bad_input():
    whole, folder = saved("llama")
    assert refused("add up to 4", lambda: Pipeline(folder, [1] * SIZE, 1, example=text(1, 8)))
    assert refused("number of bytes", lambda: Pipeline(folder, memory_limit="1G"))
    assert refused("rank 1: ", lambda: Pipeline("absent" if ME == 1 else folder))
    assert refused("from 0 to 49", lambda: Pipeline(folder, example=[torch.full((2, 2), 50)] * 2))
    assert refused("'labels'", lambda: Pipeline(folder, example=[torch.full((2, 2), 1)]))
    assert refused("loss scaling", lambda: Pipeline(folder, dtype=torch.float16))
    try:
        Pipeline(folder, prepare=lambda _: 1 / (ME - 1))
        raise AssertionError("one rank's error went unnoticed")
    except (ZeroDivisionError, gemmate.InputError) as error:
        assert "division by zero" in str(error) and isinstance(error, ArithmeticError) == (ME == 1)

    def reverse(model):
        model.model.layers = model.model.layers[::-1]

    assert refused(
        "not loaded", lambda: Pipeline(folder, LAYERS, 1, example=text(1, 8), prepare=reverse)
    )
    assert refused("not a Linear", lambda: Pipeline(nn.Linear(1, 1)))
    weights = Path(folder, "model.safetensors")
    tuned = load_file(weights)
    tuned["model.layers.0.self_attn.q_proj.weight"] += ME
    save_file({**tuned, "z": torch.zeros(2**15, 1, dtype=torch.float64)}, "changed")
    Path("changed").replace(weights)
    assert refused("disagree on the model", lambda: Pipeline(folder))
    save_file({**load_file(weights), "model.norm.weight": torch.ones(3)}, "changed")
    Path("changed").replace(weights)
    assert refused("has [3]", lambda: Pipeline(folder))
    weights.write_bytes(weights.read_bytes()[:-9])
    assert refused("cannot read", lambda: Pipeline(folder))
    shutil.copytree(folder, "pickled", ignore=lambda *_: [weights.name], dirs_exist_ok=True)
    torch.save(whole.state_dict(), "pickled/pytorch_model.bin")
    assert refused("safetensors only", lambda: Pipeline("pickled"))
    settings = {"model_type": "mine", "auto_map": {"AutoConfig": "code.Config"}}
    Path("pickled/config.json").write_text(json.dumps(settings))
    assert refused("not mine", lambda: Pipeline("pickled"))


run_checks(globals())
