"""gemmate beside PyTorch. The checks that import both are in the torch_*.py scripts."""

from pathlib import Path

import numpy as np
import pytest

from gemmate import _core, model_file, settings
from gemmate.networks import layer_tensors
from support import make_digits, with_each_torch

HERE = Path(__file__).parent
EXAMPLES = HERE.parents[1] / "examples" / "python"
CASES = [
    "--activation relu --optimizer adamw",
    "--activation gelu --optimizer adamw --schedule cosine --precision f64",
    "--activation tanh --optimizer adamw --batch 257",
    "--activation relu --optimizer sgd --lr 0.05 --precision f64",
    "--activation gelu --optimizer sgd --lr 0.05 --batch 127",
    "--activation tanh --optimizer sgd --lr 0.05 --momentum 0 --schedule cosine",
]


def twenty_steps(model, config, data, device):
    start = _core.TrainState()
    start.model = model
    train_config = settings.train_config({**config, "steps": 20})
    train_config.placement.devices = [device]
    train_config.placement.threads = [1]
    return _core.train(_core.Job.alone(), _core.load_idx_folder(data), train_config, start)


def test_models_load_and_train_alike_in_pytorch(train, run_torch, digits, tmp_path, device):
    files = make_digits()
    np.savez(tmp_path / "digits.npz", **files)
    runs = {case: train("--steps", 1, "--no-shuffle", *case.split()).ok() for case in CASES}
    run_torch(
        HERE / "torch_reference.py", tmp_path / "digits.npz", *(run.folder for run in runs.values())
    ).ok()

    for case, run in runs.items():
        theirs = np.load(run.folder / "torch.npz")
        close = {"rtol": 0, "atol": 1e-10 if "f64" in case else 1e-5, "err_msg": case}
        right = theirs["logits"].argmax(axis=1) == files["t10k-labels-idx1-ubyte"]
        assert run.result["metrics"]["test_accuracy"] == pytest.approx(right.mean())

        model, _ = model_file.load_model(run.folder / "model.safetensors")
        pixels = files["t10k-images-idx3-ubyte"].reshape(len(right), -1)
        logits = _core.predict(model, pixels, device=device)
        np.testing.assert_allclose(logits, theirs["logits"], **close)

        ours = twenty_steps(model, run.result["config"], digits, device)
        np.testing.assert_allclose(ours.losses, theirs["losses"], **close)
        for name, tensor in layer_tensors(ours.state.model.layers, None).items():
            np.testing.assert_allclose(tensor, theirs[name], **close)


def test_the_model_file_example_gives_our_predictions(train, gemmate, run_torch, tmp_path):
    np.save(tmp_path / "x.npy", make_digits()["t10k-images-idx3-ubyte"])
    folder = train("--steps", 3, "--activation", "gelu").ok().folder
    gemmate("predict", folder, "x.npy", "-o", "ours.npy", "--device", "cpu").ok()
    theirs = run_torch(EXAMPLES / "torch_model_file.py", folder, "x.npy").ok().stdout.split()
    assert list(map(int, theirs)) == np.load(tmp_path / "ours.npy").tolist()
    assert len(set(theirs)) > 1


def test_fit_trains_as_pytorch_does(run_torch, device):
    assert "all checks passed" in run_torch(HERE / "torch_fit.py", device).ok().stdout


def test_fit_names_what_it_cannot_take(run_torch):
    assert "all checks passed" in run_torch(HERE / "torch_fit_refusals.py").ok().stdout


def test_matmul_on_tensors(run_torch, torch_device):
    assert "check_mistakes" in run_torch(HERE / "torch_arrays.py", torch_device).ok().stdout


@with_each_torch
@pytest.mark.parametrize("first", ["torch", "gemmate"])
def test_matmul_shares_pytorchs_threads_and_hangs_no_fork(run_torch, first):
    assert "all checks passed" in run_torch(HERE / "torch_threads.py", first).ok().stdout


def test_the_fit_example(run_torch):
    assert float(run_torch(EXAMPLES / "fit_module.py").ok().stdout.split()[-1]) > 0.9


def test_the_product_example(run_torch):
    assert float(run_torch(EXAMPLES / "torch_product.py").ok().stdout.split()[-1]) < 1e-5
