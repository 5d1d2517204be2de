"""`gemmate run` and cuBLAS: its entry points against stand-ins, and real programs on a GPU."""

import ctypes
import shutil
import subprocess
import sys
from importlib.util import find_spec
from pathlib import Path

import pytest

from test_run import HERE, PRELOAD, outcomes

ROOT = HERE.parents[1]


@pytest.fixture
def toolkit():
    if not hasattr(ctypes.CDLL(PRELOAD), "cublasLtMatmul") or not (nvcc := shutil.which("nvcc")):
        pytest.skip("gemmate was built without cuBLAS's headers, or nvcc is not on PATH")
    folder = Path(nvcc).resolve().parents[1]
    if not (folder / "lib64" / "libcublasLt.so").exists():
        pytest.skip(f"no cuBLASLt in {folder}")
    return folder


def test_the_entry_points(gemmate, tmp_path, toolkit):
    def build(*flags):
        headers = [f"-I{path}" for path in (toolkit / "include", ROOT / "src", ROOT / "include")]
        command = ["c++", "-std=c++20", "-shared", "-fPIC", *headers, HERE / "cublas_stand_in.cpp"]
        subprocess.run([*command, *flags], cwd=tmp_path, check=True)

    real = ["-Wl,--no-as-needed", f"-L{toolkit}/lib64", f"-Wl,-rpath,{toolkit}/lib64", "-lcublasLt"]
    for version in 12, 13:
        name = f"libcublas.so.{version}"
        build(f"-DVERSION={version}", f"-Wl,-soname,{name},--default-symver", "-o", name, *real)
        build("-DCALLER", name, f"-Wl,-rpath,{tmp_path}", "-o", f"caller{version}.so")
    build("-DPLUGIN", "-o", "run.so")
    env = {"LD_PRELOAD": shutil.copy(PRELOAD, tmp_path)}  # which loads the run.so beside it
    assert "all checks passed" in gemmate(program=[HERE / "cublas_entries.py"], env=env).ok().stdout


def taken(done):
    assert "all checks passed" in done.ok().stdout
    counts = outcomes(done)
    if not any(outcome == "taken" for _, outcome in counts):
        pytest.fail(f"nothing was taken, so this GPU's kernels went untested:\n{done.stderr}")
    return {routine for routine, outcome in counts if outcome == "taken"}


def test_pytorch(gemmate, torch_python, cuda):
    done = gemmate("run", "--report", "--", torch_python, HERE / "torch_run.py")
    assert taken(done) >= {"cublasSgemm_v2", "cublasSgemmStridedBatched", "cublasLtMatmul"}
    assert "passed on: it asks for other arithmetic" in done.stderr


CUPY = """
import cupy as cp
a, b = cp.random.default_rng(0).standard_normal((2, 2, 3000, 3000))
with cp.cuda.Stream():
    for x, y in (a[0], b[0]), (a[0].T, b[1, :, :2901]), (a, b):
        x, y = x.astype("f"), y.astype("f")
        exact = x.astype("d") @ y.astype("d")
        assert cp.linalg.norm((x @ y - exact).ravel()) < 3e-6 * cp.linalg.norm(exact.ravel())
print("all checks passed")
"""


def test_cupy(gemmate, cuda):
    if not find_spec("cupy"):
        pytest.skip("no CuPy")
    done = gemmate("run", "--report", "--", sys.executable, "-c", CUPY)
    assert taken(done) >= {"cublasGemmEx", "cublasGemmStridedBatchedEx"}
