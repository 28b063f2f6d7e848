import contextlib
import shutil
from pathlib import Path

import pytest

from vla_rl.cli import main

RECIPE = """
run: {dir: run, iterations: 2, save_every: 1, keep_best: false, threads: 1, patience: null}
env: {suite: "gym:reach.py:Reach", workers: 1, max_steps: 12}
compact: {cameras: [scene], image_size: 32}
demos: {episodes: 4}
sft: {steps: 60}
reward: {function: "reward.py:distance"}
rollout: {episodes: 4}
algo: {critic_warmup: 0}
log: {tensorboard: false}
eval: {episodes: 4, videos: 0}
"""
REWARD = "def distance(rollout):\n    return float(rollout.actions.sum())\n"


@pytest.fixture(scope="session")
def original_project(build_once):
    def build(folder):
        folder.mkdir()
        shutil.copy(Path(__file__).parents[2] / "examples/reach.py", folder)
        (folder / "reward.py").write_text(REWARD)
        (folder / "recipe.yaml").write_text(RECIPE)
        with contextlib.chdir(folder):
            assert main(["train", "recipe.yaml"]) == 0

    return build_once("project", build)


@pytest.fixture
def project(original_project, tmp_path, monkeypatch):
    """Work in a copy of a user's folder: `reach.py`, `reward.py`, `recipe.yaml`, and `run/` with two saves."""
    folder = shutil.copytree(original_project, tmp_path / "project", symlinks=True)
    monkeypatch.chdir(folder)
    return folder
