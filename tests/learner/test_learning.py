"""Every family learns the quiz by both algorithms, and its merge acts as its adapter does."""

from statistics import fmean

import numpy as np
import pytest

from tests.support import tiny
from tests.support.training import predictions, quiz_config, run_quiz
from vla_rl import load_policy
from vla_rl.checkpoint.run_folder import read_metrics

QUICK = {("openvla", "grpo"), ("oft-tokens", "ppo"), ("oft-l1", "ppo"), ("pi05", "grpo"), ("compact", "grpo")}
CASES = [
    pytest.param(kind, algo, marks=() if (kind, algo) in QUICK else pytest.mark.slow)
    for kind in tiny.KINDS
    for algo in ("ppo", "grpo")
]


@pytest.mark.parametrize(("kind", "algo"), CASES)
def test_reward_rises(checkpoints, tmp_path, kind, algo):
    noise = {"oft-l1": {"policy__initial_scale": 0.3}, "oft-film": {"policy__initial_scale": 0.3}}.get(kind, {})
    config = quiz_config(
        checkpoints,
        kind,
        algo__name=algo,
        algo__group_size=8,
        algo__critic_warmup=1,
        algo__gamma=0.01,
        algo__entropy_bonus=0.003,
        run__iterations=40,
        run__save_every=40,
        rollout__episodes=128,
        rollout__batch_size=64,
        env__episodes_per_worker=64,
        lora__rank=8,
        learner__lr=2e-3,
        learner__epochs=2,
        **noise,
    )
    run_quiz(config, tmp_path)
    rewards = [line["reward"] for line in read_metrics(tmp_path)]
    print(kind, algo, [round(r, 2) for r in rewards[::3]])  # noqa
    assert rewards[0] < 0.45
    assert fmean(rewards[-3:]) > 0.65  # ignoring the image or the instruction earns at most a half

    folder, options = tiny.KINDS[kind]
    base, adapted = (
        predictions(load_policy(checkpoints / folder, **options)),
        predictions(load_policy(tmp_path / "latest/adapter")),
    )
    assert np.abs(adapted - base).max() > 0.05
    np.testing.assert_allclose(predictions(load_policy(tmp_path / "latest/merged")), adapted, atol=1e-4)
