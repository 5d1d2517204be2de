import json
import os
import shutil
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from gemmate import cmake_prefix, settings
from gemmate.data import source
from support import Gemmate, Training, write_idx_folder

SHARED = Path(os.environ.get("GEMMATE_TEST_DATA", Path(__file__).parents[3] / "shared" / "data"))
REQUIRED_GPU = os.environ.get("GEMMATE_REQUIRE_GPU", "")
TINY_MODEL = """
import tokenizers, transformers
words = tokenizers.models.WordLevel({word: n for n, word in enumerate("abcdefg")}, "a")
tokenizer = tokenizers.Tokenizer(words)
tokenizer.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer).save_pretrained("tiny")
config = transformers.GPT2Config(vocab_size=7, n_embd=16, n_layer=2, n_head=2, n_positions=8)
transformers.GPT2LMHeadModel(config).save_pretrained("tiny")
"""


def pytest_configure(config):
    if REQUIRED_GPU not in ("", "cuda", "hip"):
        raise pytest.UsageError(f"GEMMATE_REQUIRE_GPU is '{REQUIRED_GPU}'; use cuda or hip")
    config.addinivalue_line("markers", "cuda: runs on a CUDA device")


def pytest_itemcollected(item):
    parameters = item.callspec.params if hasattr(item, "callspec") else {}
    if "cuda" in item.fixturenames or parameters.get("device") == "cuda":
        item.add_marker("cuda")


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item):
    report = yield
    if report.skipped and REQUIRED_GPU and item.get_closest_marker(REQUIRED_GPU):
        report.outcome = "failed"
        report.longrepr = f"GEMMATE_REQUIRE_GPU is {REQUIRED_GPU}, but: {report.longrepr[2]}"
    return report


def pytest_unconfigure(config):
    """The last line, so that a run without PyTorch does not pass for a whole one."""
    reporter = config.pluginmanager.get_plugin("terminalreporter")
    if reporter is None or hasattr(config, "workerinput"):
        return
    reasons = [report.longrepr[2] for report in reporter.stats.get("skipped", [])]
    if count := sum(reason.startswith("Skipped: no PyTorch") for reason in reasons):
        reporter.write_line(
            f"Skipped {count} PyTorch test{'s' * (count > 1)}. To run them: {sys.executable} -m "
            "pip install torch transformers accelerate lightning peft, or set "
            "GEMMATE_TORCH_PYTHON to a Python that has those."
        )


@pytest.fixture(scope="session")
def backends(tmp_path_factory):
    done = Gemmate(tmp_path_factory.mktemp("doctor"))("doctor", "--json")
    return json.loads(done.stdout)["backends"]


@pytest.fixture(scope="session")
def mpi(backends):
    if not backends["mpi"]["usable"]:
        pytest.skip(f"no MPI: {backends['mpi']['reason']}")
    if not shutil.which("mpirun"):
        pytest.skip("no mpirun on PATH")


@pytest.fixture(scope="session")
def cuda(backends):
    if not backends["cuda"]["usable"]:
        pytest.skip(f"no CUDA device: {backends['cuda']['reason']}")


@pytest.fixture
def gemmate(tmp_path, request):
    """Runs the program in `tmp_path`. A test that asks for ranks is skipped without MPI."""
    program = Gemmate(tmp_path, before_launching=lambda: request.getfixturevalue("mpi"))
    yield program
    program.end_leftovers()


@pytest.fixture(scope="session")
def digits(tmp_path_factory):
    """A small IDX data set that is easy to learn. Do not change its files."""
    return write_idx_folder(tmp_path_factory.mktemp("digits"))


@pytest.fixture(scope="session")
def mnist():
    if not (SHARED / "mnist").is_dir():
        pytest.skip("no MNIST: set GEMMATE_TEST_DATA to a folder that holds mnist/")
    return SHARED / "mnist"


@pytest.fixture(scope="session")
def public_tables():
    if not (SHARED / "tables").is_dir():
        pytest.skip("no public tables: set GEMMATE_TEST_DATA to a folder that holds tables/")
    return SHARED / "tables"


@pytest.fixture
def load(tmp_path):
    """Writes a file, unless `content` is None, and reads it as `train` does, holding none out."""

    def load(content, name="table.csv", **flags):
        if content is not None:
            (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
        given = {"data": str(tmp_path / name), "test_fraction": 0, **flags}
        given = {name: value for name, value in given.items() if value is not None}
        return source.load(settings.resolve(given), print, settings.unset_names(given))

    return load


@pytest.fixture(scope="session")
def fashion_mnist():
    folder = Path("/usr/share/datasets/fashion-mnist")
    if not folder.is_dir():
        pytest.skip("no Fashion-MNIST: install Debian's dataset-fashion-mnist")
    return folder


@pytest.fixture
def train(gemmate, digits):
    """Trains a small network on `digits`, on one CPU thread. Later flags replace these."""
    return Training(gemmate, digits)


@pytest.fixture(scope="session")
def torch_python(request):
    if chosen := getattr(request, "param", None):  # by `with_each_torch`
        return chosen
    python = os.environ.get("GEMMATE_TORCH_PYTHON") or (find_spec("torch") and sys.executable)
    if not python:
        pytest.skip("no PyTorch: install it, or set GEMMATE_TORCH_PYTHON to a Python that has it")
    return python


@pytest.fixture
def run_torch(gemmate, tmp_path, torch_python):
    """As `gemmate`, but runs a script in a Python that has PyTorch, and sees this gemmate."""
    # That Python has its own NumPy, so it gets this one package and not all of ours.
    (tmp_path / "packages").mkdir()
    (tmp_path / "packages" / "gemmate").symlink_to(cmake_prefix())
    env = {"PYTHONPATH": tmp_path / "packages", "OMP_NUM_THREADS": 1}
    return lambda *words, **options: gemmate(program=words, python=torch_python, env=env, **options)


@pytest.fixture
def libraries(run_torch):
    names = ["transformers", "accelerate", "lightning", "peft"]
    probe = f"import importlib.util as u; print(all(map(u.find_spec, {names})))"
    if "True" not in run_torch("-c", probe).ok().stdout:
        pytest.skip(f"no PyTorch libraries: install {', '.join(names)} beside PyTorch")


@pytest.fixture
def tiny_language_model(run_torch, libraries, tmp_path):
    """Its folder, beside a text.txt that it can learn."""
    run_torch("-c", TINY_MODEL).ok()
    (tmp_path / "text.txt").write_text("a b c d e f g " * 400)
    return "tiny"


@pytest.fixture(params=["cpu", "cuda"])
def device(request):
    if request.param == "cuda":
        request.getfixturevalue("cuda")
    return request.param


@pytest.fixture
def torch_device(device, run_torch):
    probe = "import torch; print(torch.cuda.is_available())"
    if device == "cuda" and "True" not in run_torch("-c", probe).ok().stdout:
        pytest.skip("this PyTorch cannot use the GPU")
    return device
