"""What the torch_*.py scripts of several ranks share."""

import os
import re
import warnings
from contextlib import ExitStack, contextmanager
from types import SimpleNamespace
from unittest.mock import patch

import torch.distributed as dist

import gemmate


def from_all(value):
    values = [None] * dist.get_world_size()
    dist.all_gather_object(values, value)
    return values


def refused(words, call):
    try:
        call()
    except gemmate.InputError as error:
        assert words in str(error), error
        return True
    return False


@contextmanager
def warns(words):
    """With None, checks that gemmate gives no warning."""
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield
    ours = [str(each.message) for each in caught if "gemmate:" in str(each.message)]
    assert any(words in each for each in ours) if words else not ours, (words, ours)


@contextmanager
def own_clock():
    """Steps are timed by a clock that only the test moves, so a busy machine changes nothing."""
    clock = SimpleNamespace(seconds=0.0)
    clock.perf_counter = lambda: clock.seconds
    with ExitStack() as stack:
        for module in ("timing", "replica", "local_steps"):
            stack.enter_context(patch(f"gemmate.torch.{module}.time", clock))
        with patch(
            "gemmate.torch.timing.Moment.seconds_since", lambda a, b: a._seconds - b._seconds
        ):
            yield clock


def run_checks(names):
    for name, check in list(names.items()):
        if name.startswith("check_") and re.search(os.environ.get("ONLY", ""), name):
            print(name, flush=True)
            check()
    print("all checks passed", flush=True)
