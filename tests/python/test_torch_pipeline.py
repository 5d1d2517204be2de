"""The back end and the Pipeline. The checks themselves are in the scripts that these tests run."""

from pathlib import Path

from support import with_each_torch

HERE = Path(__file__).parent
# One job runs them all, since loading the libraries takes longer than the checks.
SCRIPTS = f"""
import sys; sys.path.append({str(HERE)!r})
import torch_backend
if torch_backend.SIZE == 3:
    torch_backend.dist.destroy_process_group()  # the Pipeline then runs beside Gloo
import torch_pipeline
import torch_pipeline_sequential
"""


pytestmark = with_each_torch


def test_stock_features_and_pipelines_give_one_process_s_gradients(
    run_torch, libraries, tmp_path, torch_device
):
    """The second job resumes from the first's checkpoint."""
    for ranks in (2, 3):
        done = run_torch("-c", SCRIPTS, tmp_path, f"{torch_device},cpu", ranks=ranks).ok()
        assert done.stdout.count("all checks passed") == 3 * ranks
