"""A run moves between two releases of torch. `make test-floor` names the other one's Python in OTHER_TORCH_PYTHON."""

import os
import subprocess
from pathlib import Path

import pytest
import torch

from tests.support.training import graded_reward, quiz_config, run_quiz, saved_state

ROOT = Path(__file__).parents[2]
KINDS = ("compact", "oft-l1", "pi05")
SCRIPT = """
import sys, torch
from pathlib import Path
from tests.checkpoint.test_torch_versions import train_to
train_to(2, Path(sys.argv[1]), Path(sys.argv[2]))
print(torch.__version__)
"""


def train_to(iterations, checkpoints, folder):
    folder.mkdir(exist_ok=True)
    for kind in KINDS:
        config = quiz_config(
            checkpoints, kind, run__iterations=iterations, rollout__keep_iterations=2, learner__lr=1e-4
        )
        run_quiz(config, folder / kind, graded_reward)


@pytest.mark.slow
@pytest.mark.skipif("OTHER_TORCH_PYTHON" not in os.environ, reason="run `make test-floor`")
def test_each_release_resumes_the_others_saves(checkpoints, tmp_path):
    train_to(3, checkpoints, tmp_path / "whole")

    handed = tmp_path / "handed"
    train_to(1, checkpoints, handed)
    command = [os.environ["OTHER_TORCH_PYTHON"], "-c", SCRIPT, checkpoints, handed]
    other = subprocess.run(command, cwd=ROOT, stdout=subprocess.PIPE, text=True, check=True)
    assert other.stdout.split()[-1] != torch.__version__
    assert all((handed / kind / "latest").resolve().name.endswith("2") for kind in KINDS)
    train_to(3, checkpoints, handed)

    for kind in KINDS:
        expected = saved_state(tmp_path / "whole" / kind)
        torch.testing.assert_close(saved_state(handed / kind), expected, atol=1e-5, rtol=1e-3)
