"""What the Pipeline's scripts share. Each rank works in a folder of its own, as on its own host."""

import os
import sys
from functools import partial
from pathlib import Path

import torch.distributed as dist
from torch.testing import assert_close

import gemmate.torch
from torch_checks import from_all

FOLDER, DEVICES = Path(sys.argv[1]).resolve(), sys.argv[2].split(",")
if not dist.is_initialized():
    gemmate.torch.init_process_group(timeout=150)  # Gloo: a Pipeline makes its own groups
ME, SIZE = dist.get_rank(), dist.get_world_size()
(FOLDER / f"host-{ME}").mkdir(exist_ok=True)
os.chdir(FOLDER / f"host-{ME}")

Pipeline = partial(gemmate.torch.Pipeline, device=DEVICES[ME % len(DEVICES)])
# Llama's norms and positions are in float32, which each kind of device rounds in its own way.
ERROR = 1e-9 if ["cpu"] * len(DEVICES) == DEVICES else 1e-4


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
