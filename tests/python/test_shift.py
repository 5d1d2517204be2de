import numpy as np
import pytest

from support import make_digits

STEPS = ("--steps", 12, "--precision", "f64")


def test_shifts_change_the_losses_alike_on_any_split(train):
    plain, shifted = (train(*STEPS, "--shift", pixels).ok().losses for pixels in (0, 1))
    assert all(a != b for a, b in zip(plain, shifted, strict=True))
    split = train(*STEPS, "--shift", 1, "--balance", "3,1", ranks=2).ok()
    assert split.losses == pytest.approx(shifted, rel=1e-10)


@pytest.mark.parametrize("location", ["device", "host"])
def test_a_gpu_shifts_as_the_cpu_does(train, cuda, location):
    flags = ("--steps", 12, "--shift", 2)
    on_gpu = train(*flags, "--device", "cuda", "--data-location", location).ok()
    assert on_gpu.losses == pytest.approx(train(*flags).ok().losses, rel=1e-4)


def test_only_images_shift_and_by_less_than_a_side(train, tmp_path):
    files = make_digits()
    x, y = files["train-images-idx3-ubyte"], files["train-labels-idx1-ubyte"]
    np.savez(tmp_path / "flat.npz", x=x.reshape(len(x), 36), y=y)
    np.savez(tmp_path / "wide.npz", x=x.reshape(len(x), 1, 4, 9), y=y)
    train("--data", "flat.npz", "--shift", 1).rejected("--shift needs images")
    train("--data", "wide.npz", "--shift", 4).rejected("between 0 and 3", "4 x 9")
