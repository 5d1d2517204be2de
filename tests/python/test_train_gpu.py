"""Training on a CUDA device. Each of these skips, with the reason, where there is none."""

import pytest

from conftest import SHARED

pytestmark = pytest.mark.usefixtures("cuda")

PLACEMENTS = {
    "f32": (None, "--device cuda"),
    "bf16": (None, "--device cuda --precision bf16"),
    "with a CPU rank": (2, "--device cpu,cuda --threads 4,1 --balance 1,3"),
}


@pytest.mark.parametrize("placement", PLACEMENTS)
@pytest.mark.parametrize(("data", "least"), [("mnist", 0.973), ("fashion-mnist", 0.87)])
def test_accuracy(gemmate, request, placement, data, least):
    ranks, flags = PLACEMENTS[placement]
    copy = SHARED / data
    folder = copy if copy.is_dir() else request.getfixturevalue(data.replace("-", "_"))
    done = gemmate("train", "--data", folder, *flags.split(), ranks=ranks).ok()
    print(data, placement, done.result["metrics"])
    assert done.weights_hash
    assert done.result["ranks"][-1]["device"].startswith("cuda")
    assert done.result["metrics"]["test_accuracy"] >= least


@pytest.mark.parametrize(
    ("ranks", "flags"),
    [
        (None, "--device cuda --data-location device"),
        (None, "--device cuda --data-location host"),
        (2, "--device cpu,cuda --balance 1,2"),
        (2, "--device cpu,cuda --balance auto"),
    ],
)
def test_the_loss_follows_the_cpu(train, ranks, flags):
    common = ("--steps", 30, "--batch", 127, "--dropout", 0.1)
    done = train(*common, *flags.split(), ranks=ranks).ok()
    assert done.weights_hash
    assert done.losses == pytest.approx(train(*common).ok().losses, rel=1e-4)


def test_a_checkpoint_resumes_exactly_on_the_gpu_and_closely_on_the_cpu(train):
    unbroken = train("--device", "cuda", "--steps", 30).ok()
    resume = ("--resume", train("--device", "cuda", "--steps", 13).ok().folder, "--steps", 30)
    assert train(*resume, "--device", "cuda").ok().weights_hash == unbroken.weights_hash
    assert train(*resume).ok().losses == pytest.approx(unbroken.losses[13:], rel=1e-4)


def test_a_busy_gpu_changes_no_bit(train):
    flags = ("--device", "cuda", "--steps", 20000)
    assert train(*flags, "--contend", "high").ok().weights_hash == train(*flags).ok().weights_hash


def test_a_model_too_big_for_the_gpu_is_refused(train):
    train("--device", "cuda", "--hidden", "400000,400000").rejected("memory")
