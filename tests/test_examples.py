"""The plug-ins in examples/, each on the quiz."""

import subprocess
import sys
from pathlib import Path
from statistics import fmean

import numpy as np
import pytest

from tests.support.training import predictions, quiz_config, run_quiz
from vla_rl import UserError, load_policy
from vla_rl.checkpoint.metrics_file import read_metrics

EXAMPLES = Path(__file__).parents[1] / "examples"
SETTINGS = {
    "run__iterations": 40,
    "run__save_every": 40,
    "learner__lr": 2e-3,
    "algo__group_size": 8,
    "env__episodes_per_worker": 128,
    "rollout__episodes": 256,
    "rollout__batch_size": 128,
    "algo__name": "grpo",
    "run__patience": "null",
    "lora__rank": 8,
    "learner__epochs": 2,
    "learner__micro_batch": 128,
}


def learn(checkpoints, run, **settings):
    run_quiz(quiz_config(checkpoints, "compact", **SETTINGS | settings), run)
    lines = read_metrics(run)
    assert fmean(line["success_rate"] for line in lines[-3:]) > 0.8
    return lines


def test_an_estimator_and_a_loss(checkpoints, tmp_path):
    learn(checkpoints, tmp_path, algo__name=EXAMPLES / "estimator.py:by_rank", algo__loss=EXAMPLES / "loss.py:cispo")


def test_a_reward(checkpoints, tmp_path):
    settings = {"reward__function": EXAMPLES / "reward.py:smoothness", "reward__success": 0, "run__iterations": 8}
    run_quiz(quiz_config(checkpoints, "compact", **SETTINGS | settings), tmp_path)
    first, *_, last = (line["reward/function/jerk"] for line in read_metrics(tmp_path))
    assert last < 0.8 * first


def test_a_family(checkpoints, tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "family.py", tmp_path / "mlp"], check=True)
    family, latest = f"{EXAMPLES / 'family.py'}:load", tmp_path / "run/latest"
    learn(checkpoints, tmp_path / "run", policy__path=tmp_path / "mlp", policy__family=family)
    with pytest.raises(UserError, match=r"To import it, set policy\.family="):  # a checkpoint cannot choose code
        load_policy(latest / "merged")
    merged, adapted = (load_policy(latest / name, family=family) for name in ("merged", "adapter"))
    np.testing.assert_allclose(predictions(merged), predictions(adapted), atol=1e-5)


@pytest.mark.parametrize(
    ("key", "message"), [("algo__name", "tensor of the shape"), ("algo__loss", "for each element")]
)
def test_a_plugin_that_returns_the_wrong_shape_is_named(checkpoints, tmp_path, key, message):
    (tmp_path / "mine.py").write_text("def mean(given, algo):\n    return given[0].mean()\n")
    with pytest.raises(UserError, match=f"mine.py:mean should return .*{message}"):
        run_quiz(quiz_config(checkpoints, "compact", **{key: f"{tmp_path}/mine.py:mean"}), tmp_path / "run")
