"""A Pipeline against one process, on each rank: torch_pipeline.py FOLDER DEVICE,DEVICE.

Only rank 0 can see what is saved. A job resumes from the checkpoint of an earlier one, if any.
"""

import copy
import dataclasses
import gc
import itertools
import json
import os
import shutil
import sys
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

FOLDER, DEVICES = Path(sys.argv[1]).resolve(), sys.argv[2].split(",")
FIXTURE = Path(__file__).resolve().parent / "fixtures" / "pipeline-checkpoint-v1"
if not dist.is_initialized():
    gemmate.torch.init_process_group(timeout=150)  # Gloo: a Pipeline makes its own groups
ME, SIZE = dist.get_rank(), dist.get_world_size()
(FOLDER / f"host-{ME}").mkdir(exist_ok=True)
os.chdir(FOLDER / f"host-{ME}")
transformers.logging.disable_progress_bar()
transformers.logging.set_verbosity_error()

Pipeline = partial(gemmate.torch.Pipeline, device=DEVICES[ME % len(DEVICES)])
LAYERS = {2: (3, 1), 3: (1, 2, 1)}[SIZE]
WORDS, TOKENS = 50, 66  # two rows of hidden states are too large for MPI's eager sends
# Llama's norms and positions are in float32, which each kind of device rounds in its own way.
ERROR = 1e-9 if ["cpu"] * len(DEVICES) == DEVICES else 1e-4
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


def close(got, wanted, error=ERROR):
    scale = float(wanted.detach().abs().max())
    assert_close(got.cpu().double(), wanted.double(), rtol=0, atol=error * scale + 1e-15)


def same_gradients(pipe, whole, error=ERROR):
    own, wanted = dict(pipe.named_parameters()), dict(whole.named_parameters())
    assert {name for names in from_all(list(own)) for name in names} == set(wanted)
    for name, parameter in own.items():
        if wanted[name].grad is None:
            assert parameter.grad is None, name
        else:
            close(parameter.grad, wanted[name].grad, error)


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


def network():
    torch.manual_seed(0)
    shared = nn.Linear(130, 130)
    layers = [nn.Flatten(), shared, nn.ReLU(inplace=True), nn.Linear(130, 130), shared]
    return nn.Sequential(*layers, nn.Linear(130, 5)).double()


def check_sequential():
    x, y = torch.randn(211, 10, 13, dtype=torch.float64), torch.arange(211) % 5
    x, y[:80] = from_all(x)[0], -100
    weighted = partial(nn.CrossEntropyLoss, torch.arange(1.0, 6).double())
    cases = [
        (y, weighted, {"checkpointing": True}),
        (y, lambda: lambda z, labels: functional.nll_loss(z.log_softmax(1), labels), {}),
        (x[:, 0, :5], nn.MSELoss, {"example": (x[:6], x[:6, 0, :5])}),
    ]
    for labels, loss, options in cases:
        whole = network()
        pipe = Pipeline(network(), {2: (2, 4), 3: (1, 1, 4)}[SIZE], 3, loss=loss(), **options)
        wanted = loss()(whole(x), labels)
        wanted.backward()
        close(pipe.step(x, labels), wanted, 1e-11)
        same_gradients(pipe, whole, 1e-11)
    pipe.save_pretrained("network")
    if ME == 0:
        assert_close(load_file("network/model.safetensors"), whole.state_dict())
    assert refused("disagree on the batch", lambda: pipe.step(x + ME, labels))
    assert refused("evaluate of", lambda: (pipe.step if ME else pipe.evaluate)(x, labels))
    for loss in (nn.MSELoss(reduction="sum"), lambda z, y: (z - y).square().mean().sqrt()):
        pipe = Pipeline(network(), microbatches=3, loss=loss)
        assert refused("must be a mean", partial(pipe.step, x, labels * 0))
    assert refused("another model", lambda: pipe.load_checkpoint(FIXTURE, None))


def check_rounding_does_not_hide_a_loss_that_is_a_mean_over_something_else():
    def over_labels(z, y):
        return functional.cross_entropy(z, y, reduction="sum") / (y != -100).sum()

    def step(loss, dtype, autocast):
        model = nn.Sequential(*[nn.Linear(100, 100, dtype=dtype) for _ in range(SIZE)])
        return Pipeline(model, [1] * SIZE, 2, autocast=autocast, loss=loss).step(x.to(dtype), y)

    torch.manual_seed(0)
    x, y = torch.randn(256, 100), torch.randint(100, (256,))
    y[16:128] = -100
    for types in ((torch.float32, torch.bfloat16), (torch.bfloat16, None)):
        for loss in (over_labels, lambda z, y: over_labels(z.to(torch.bfloat16), y).bfloat16()):
            assert refused("must be a mean", partial(step, loss, *types))
        assert step(nn.CrossEntropyLoss(torch.rand(100, dtype=types[0])), *types) > 0
        assert step(lambda z, _: z.square().mean().bfloat16(), *types) > 0


def check_trying_a_loss_leaves_it_as_it_was_and_takes_a_compiled_one():
    class Counting(nn.Module):
        def __init__(self):
            super().__init__()
            self.rows = torch.tensor(0)
            self.register_buffer("places", torch.arange(6).expand(4, -1))

        def forward(self, z, y):
            self.rows += len(z)
            return functional.cross_entropy(z, y)

    torch.manual_seed(0)
    x, y = torch.randn(6, 10, 13, dtype=torch.float64), torch.tensor([-100, -100, 0, 1, 2, 3])
    counting, wanted = Counting(), functional.cross_entropy(network()(x), y)
    compiled = torch.compile(nn.CrossEntropyLoss(), backend="aot_eager")
    for loss in (counting, counting.forward, compiled):
        layers = {2: (2, 4), 3: (1, 1, 4)}[SIZE]
        pipe = Pipeline(network(), layers, 2, loss=loss, example=(x, y))
        close(pipe.step(x, y), wanted, 1e-11)
    assert sum(from_all(int(counting.rows))) == 12

    assert refused("has parameters", lambda: Pipeline(network(), loss=nn.Bilinear(5, 5, 1)))

    def is_no_mean(loss):
        """On the CPU, since these losses keep tensors that would not move to a GPU with them."""
        pipe = Pipeline(network(), None, 2, loss=loss, device="cpu")
        return refused("must be a mean", lambda: pipe.step(x, y))

    class Adaptive(nn.Module):
        def __init__(self):
            super().__init__()
            self.weights = torch.ones(5, dtype=torch.float64)
            self.mean = nn.CrossEntropyLoss(self.weights[:])

        def forward(self, z, y):
            self.weights[y[-1]] += 1
            return self.mean(z, y)

    adaptive = Adaptive()
    assert is_no_mean(adaptive)
    assert adaptive.weights.tolist() == [1] * 5

    class Normalising(nn.Module):
        def __init__(self):
            super().__init__()
            self.scale = torch.ones((), dtype=torch.bfloat16)
            self.total = torch.ones((), requires_grad=True).clone()

        def forward(self, z, y):
            loss = functional.cross_entropy(z, y)
            self.total += loss
            return loss / self.scale.mul_(0.5).add_(loss.detach())

    moving = Normalising()
    assert is_no_mean(moving)
    assert (moving.scale.item(), moving.total.item()) == (1, 1)

    class Ramping(Counting):
        def forward(self, z, y):
            return super().forward(z, y) * self.rows

    assert is_no_mean(Ramping())


def check_stages_have_their_own_random_numbers_and_hold_what_was_planned():
    torch.manual_seed(0)
    model = nn.Sequential(*[nn.Sequential(nn.Linear(99, 99), nn.Dropout()) for _ in range(SIZE)])
    pipe, masks, events = Pipeline(model, [1] * SIZE, 2), [], []

    def note(_, __, output):
        masks.append((output == 0).tolist())
        events.append("forward")
        output.register_hook(lambda _: events.append("backward"))

    x, y = torch.ones(2, 99), torch.arange(2)
    pipe.evaluate(x, y)
    model[ME].register_forward_hook(note)
    before = torch.get_rng_state()
    for _ in range(2):
        pipe.step(x, y)
    assert before.equal(torch.get_rng_state())
    assert len({str(mask) for each in from_all(masks) for mask in each}) == 4 * SIZE
    assert ME < SIZE - 1 or events == ["forward", "backward"] * 4

    optimizer = torch.optim.SGD(pipe.parameters())
    extra = {"schedule": torch.optim.lr_scheduler.MultiStepLR(optimizer, [3, 5]).state_dict()}
    pipe.save_checkpoint("dropout", optimizer, extra)
    pipe.step(x, y)
    loaded = pipe.load_checkpoint("dropout", optimizer)
    assert loaded == extra and list(loaded["schedule"]["milestones"].elements()) == [3, 5]
    pipe.step(x, y)
    assert masks[6:] == masks[4:6]


def check_batch_norm_counts_only_microbatches_and_an_old_checkpoint_loads():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 2), nn.BatchNorm1d(2), nn.Linear(2, 2))
    x, y = torch.randn(32, 2), torch.arange(32) % 2
    pipe = Pipeline(model, {2: (1, 2), 3: (1, 1, 1)}[SIZE], 4, example=(x, y), checkpointing=True)
    optimizer = torch.optim.AdamW(pipe.parameters())
    pipe.step(x, y)
    pipe.evaluate(x, y)
    assert ME != 1 or model[1].num_batches_tracked == 4
    sgd = torch.optim.SGD(pipe.parameters())
    assert refused("of the class AdamW", lambda: pipe.load_checkpoint(FIXTURE, sgd))
    assert abs(pipe.load_checkpoint(FIXTURE, optimizer) - pipe.evaluate(x, y)) < 1e-5
    assert all(state["step"] == 1 for state in optimizer.state.values()) and optimizer.state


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
