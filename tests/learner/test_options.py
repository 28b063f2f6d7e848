"""Each option changes the update as docs/algorithms.md says."""

import math

import numpy as np
import pytest
import torch
from tensordict import TensorDict

from tests.support.training import Collected, assert_same_gradient, graded_reward, quiz_config, run_quiz, saved_state
from vla_rl import load_policy
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.checkpoint.state import read_state
from vla_rl.config.schema import Algo
from vla_rl.learner.on_policy.action_scorer import ActionScorer
from vla_rl.learner.on_policy.objective import Objective
from vla_rl.learner.on_policy.targets import compute_targets
from vla_rl.policies.base import Decision, Inputs
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Ending

# Two episodes of one-token actions: the first has two chunks and three actions, the second one chunk and one action.
# Each chunk is a row, with room for two actions.
EXECUTED = [2, 1, 1]
ADVANTAGES = [1.0, 1.0, -2.0]
EPISODE_ACTIONS = torch.tensor([3, 3, 1])
EPISODE_CHUNKS = torch.tensor([2, 2, 1])
OLD = torch.tensor([[-1.0, -3], [-0.5, -9], [-4, -9]])[..., None]
MOVE = torch.tensor([[0.1, 0.5], [-0.1, 7], [1.5, 7]])[..., None]
RAN = torch.tensor([True, True, True, False, True, False])  # which of the six actions ran
RATIO = MOVE.exp().flatten()[RAN]
A = torch.tensor([1.0, 1, 1, -2])  # the advantages of those that ran
PPO = -A * RATIO * torch.tensor([1, 0, 1, 0])  # the second is clipped, and the last dual-clipped


def loss_gradient(stale=False, **keys):
    """Return the loss's gradient in the log-probabilities of the four actions that ran. The others must have none."""
    columns = {"executed": torch.tensor(EXECUTED), "advantage": torch.tensor(ADVANTAGES), "old_logp": OLD}
    rows = TensorDict(columns | {"behaviour_logp": OLD - MOVE, "reference_logp": OLD - 1}, 3)
    objective = Objective(Algo(name="grpo", **keys), stale)
    rows.update(objective.loss_weights(rows, EPISODE_ACTIONS, EPISODE_CHUNKS, 4, np.random.default_rng(0)))

    logp = (OLD + MOVE).requires_grad_()
    output = objective.loss(rows, Decision(None, logp, torch.zeros_like(logp), None), None)
    output.loss.backward()
    gradient = logp.grad.flatten()
    assert not gradient[~RAN].any()
    return gradient[RAN]


def case_id(value):
    """Name a case after its keys, and leave its expected tensor out."""
    if isinstance(value, dict):
        return ",".join(f"{key}={setting}" for key, setting in value.items())
    return ""


def sapo_gate(tau):
    """Return the slope of SAPO's soft clip at each ratio."""
    opening = torch.sigmoid(tau * (RATIO - 1))
    return 4 * opening * (1 - opening)


BY_EPISODE = torch.tensor([1 / 6, 1 / 6, 1 / 6, 1 / 2])
REFERENCE_LOG_RATIO = RATIO.log() + 1


@pytest.mark.parametrize(
    ("keys", "expected"),
    [
        ({}, PPO / 4),
        ({"dual_clip": None}, -A * RATIO * torch.tensor([1, 0, 1, 1]) / 4),
        ({"clip_high": 0.7}, -A * RATIO * torch.tensor([1, 1, 1, 0]) / 4),
        ({"ratio": "chunk", "clip_high": 1}, -torch.tensor([math.exp(0.6), math.exp(0.6), math.exp(-0.1), 0]) / 3),
        ({"aggregate": "seq-mean-token-sum"}, PPO / 2),
        ({"aggregate": "seq-mean-token-mean"}, PPO * BY_EPISODE),
        ({"aggregate": "seq-mean-token-sum-norm"}, PPO / 8),
        ({"length_normalise": True}, PPO / 4 * 8 / torch.tensor([3, 3, 3, 1])),
        ({"loss": "gpg"}, -A / 4),
        ({"loss": "sapo", "tau_negative": 0.3}, -A * RATIO * sapo_gate(torch.tensor([1, 1, 1, 0.3])) * BY_EPISODE),
        # The covariances are 0.84, -0.66, 1.22 and 4.22.
        ({"loss": "clip_cov", "cov_high": 2}, -A * RATIO * torch.tensor([1, 0, 0, 1]) / 4),
        ({"loss": "kl_cov", "cov_penalty": 3}, (-A * RATIO + torch.tensor([0, 0, 0, 3])) / 4),
        ({"kl_weight": 0.5}, (PPO + 0.5 * (1 - (-REFERENCE_LOG_RATIO).exp())) / 4),
        ({"kl_weight": 0.5, "kl_estimator": "k2"}, (PPO + 0.5 * REFERENCE_LOG_RATIO) / 4),
        ({"kl_weight": 0.5, "kl_as": "reward"}, PPO / 4),
        ({"stale": True, "stale_cap": 1.05}, PPO * RATIO.clamp(max=1.05) / 4),
        ({"stale": True, "stale_weights": "normalise"}, PPO * RATIO.clamp(max=2) / RATIO.clamp(max=2).sum()),
        ({"stale": True, "stale_weights": "drop"}, PPO * RATIO / 3),
    ],
    ids=case_id,
)
def test_the_loss(keys, expected):
    torch.testing.assert_close(loss_gradient(**keys), expected)


@pytest.mark.parametrize(
    ("keys", "winner", "loser"),
    [
        ({"name": "grpo"}, 1.5, -0.5),
        ({"name": "grpo", "divide_by_std": False}, 0.75, -0.25),
        ({"name": "rloo"}, 1, -1 / 3),
        ({"name": "gpg"}, 3, -1),
        ({"name": "prime", "gamma": 1}, 1.5, -0.5),
    ],
)
def test_the_estimators(keys, winner, loser):
    targets, _ = compute_targets([Trajectory(None, steps=1)] * 4, [1, 0, 0, 0], 2, 3, Algo(group_size=4, **keys))
    assert targets["advantage"][:, 0].tolist() == pytest.approx([winner, loser, loser, loser], abs=1e-3)
    assert not targets["advantage"][:, 1:].any()


def test_by_action_the_discount_applies_to_each_action():
    won = Trajectory(None, Ending.SUCCESS, steps=3, values=[[0.0, 0.0], [0.0, 0.0]])
    targets, _ = compute_targets([won], [1.0], 2, 2, Algo(step="action", gamma=0.5, gae_lambda=1))
    assert targets["return"].tolist() == [[[0.25, 0.5], [1, 0]]]


@pytest.mark.parametrize("name", ["ppo", "grpo", "rloo", "gpg", "prime"])
@pytest.mark.parametrize("ending", [Ending.SUCCESS, Ending.FAULT])
def test_equal_returns_and_empty_masks_give_finite_targets(name, ending):
    episodes = [Trajectory(None, ending, steps=1, values=[0.3])] * 3
    algo = Algo(name=name, group_size=3, group_low=0, group_high=1)
    targets, metrics = compute_targets(episodes, [0.7] * 3, 2, 2, algo)
    assert targets["advantage"].abs().max() < 0.02
    assert np.isfinite(list(metrics.values())).all()
    assert targets["executed"].sum() == (3 if ending is Ending.SUCCESS else 0)


@pytest.mark.parametrize(
    "keys",
    [
        {"algo__loss": "sapo", "algo__step": "action", "algo__length_normalise": True},
        {"algo__loss": "clip_cov", "algo__cov_fraction": 0.1, "algo__cov_low": 0, "critic__separate": True},
        {"algo__loss": "kl_cov", "algo__cov_fraction": 0.1, "algo__aggregate": "seq-mean-token-sum"},
    ],
    ids=["sapo", "clip_cov", "kl_cov"],
)
def test_micro_batches_change_no_losss_gradient(checkpoints, tmp_path, keys):
    whole, split = (
        Collected(quiz_config(checkpoints, "compact", env__max_steps=5, learner__micro_batch=size, **keys), tmp_path)
        for size in (1000, 5)
    )
    for run in (whole, split):  # at a ratio of exactly 1, rounding decides the sign of KL-cov's penalty
        run.data["old_logp"] -= 0.01
    assert_same_gradient(split.gradient()[0], whole.gradient()[0])


@pytest.fixture
def train(checkpoints, tmp_path):
    """Return a function that trains or resumes a named run, and returns its metrics."""

    def run(name="run", reward=graded_reward, kind="compact", **settings):
        run_quiz(quiz_config(checkpoints, kind, **settings), tmp_path / name, reward)
        return read_metrics(tmp_path / name)

    return run


def test_an_update_stops_at_the_target_kl(train):
    settings = {"run__iterations": 1, "learner__epochs": 10, "learner__lr": 0.02}
    assert train("free", **settings)[0]["optimizer_steps"] == 20
    (stopped,) = train("stopped", algo__target_kl=1e-3, **settings)
    assert 1 <= stopped["optimizer_steps"] < 20
    assert stopped["step_kl"] <= 1e-3


def test_the_cosine_schedule(train):
    lines = train(run__iterations=5, learner__schedule="cosine", learner__lr=1e-3, learner__final_lr_ratio=0.2)
    assert [line["lr"] for line in lines] == pytest.approx([1e-3, 0.883e-3, 0.6e-3, 0.317e-3, 0.2e-3], rel=1e-3)


def test_a_kl_loss_holds_the_policy_near_its_start(train):
    settings = {"run__iterations": 12, "rollout__episodes": 64}
    loose, tight = (train(str(weight), algo__kl_weight=weight, **settings) for weight in (1e-6, 30))
    assert loose[0]["reference_kl"] < 0.01 * loose[-1]["reference_kl"]
    assert tight[-1]["reference_kl"] < 0.5 * loose[-1]["reference_kl"]


def test_a_kl_reward_charges_each_action_for_leaving_the_base(checkpoints, tmp_path):
    config = quiz_config(checkpoints, "compact", algo__kl_weight=0.5, algo__kl_as="reward")
    run = Collected(config, tmp_path)
    mask = torch.tensor([True, False]).expand(24, 1, 2)
    scorer = ActionScorer(run.algorithm.runner, run.buffer, mask, run.ranks)
    rewards, _ = run.algorithm.network_rewards(scorer, run.buffer, mask[:, 0, 0], torch.zeros(24).bool())
    rows = run.data[:, 0]
    base = load_policy(checkpoints / "compact").score(Inputs(*(rows[key] for key in Inputs._fields)), rows["choice"], 1)
    torch.testing.assert_close(rewards, -0.5 * (rows["old_logp"] - base.logp).sum(2)[:, None] * mask, atol=1e-5, rtol=0)
    assert rewards.abs().max() > 0.1


@pytest.mark.parametrize("keys", [{"rollout__top_k": 2}, {"rollout__top_p": 0.05}])
def test_acting_and_scoring_share_the_truncation(train, keys):
    lines = train(learner__lr=0.03, **keys)
    assert lines[0]["entropy"] < math.log(3)  # of 21 bins that are about equally likely
    assert all(line["first_ratio_error"] < 1e-4 and not line["skipped_steps"] for line in lines)


def test_refills_replace_groups_up_to_a_bound(train):
    settings = {"algo__name": "grpo", "algo__group_size": 2, "run__iterations": 1}

    def kept(name, refills, reward=lambda trajectory: float(trajectory.success)):
        """Return how many episodes were played, and how many were trained on."""
        (line,) = train(name, reward, algo__refills=refills, **settings)
        return line["episodes"], round(line["groups_kept"] * line["episodes"])

    assert kept("none", 0)[1] < 24
    assert 24 <= kept("enough", 20)[1] < 36
    assert kept("hopeless", 2, lambda trajectory: 0.0) == (72, 0)


@pytest.mark.parametrize("kind", ["compact", "pi05"])
def test_a_separate_critic_has_its_own_network_optimizer_and_checkpoint(train, tmp_path, kind):
    settings = {"kind": kind, "critic__separate": True, "algo__critic_warmup": 1, "run__save_every": 1}
    train("cut", run__iterations=1, **settings)
    assert not any(tensor.any() for key, tensor in saved_state(tmp_path / "cut").items() if key.startswith("step/"))
    critic = read_state(tmp_path / "cut/latest/critic")
    assert any(tensor.any() for key, tensor in critic.items() if key.startswith("weight/critic.") and "lora_B" in key)
    train("cut", run__iterations=3, **settings)
    train("whole", run__iterations=3, **settings)
    for part in ("state", "critic"):
        states = (read_state(tmp_path / name / "latest" / part) for name in ("cut", "whole"))
        torch.testing.assert_close(*states, atol=0, rtol=0)


def test_a_separate_critics_loss_never_reaches_the_policy(checkpoints, tmp_path):
    def gradient(value_weight):
        config = quiz_config(checkpoints, "compact", critic__separate=True, algo__value_weight=value_weight)
        return Collected(config, tmp_path).gradient()[0]

    expected = {name: tensor if name.startswith("policy.") else 10 * tensor for name, tensor in gradient(1).items()}
    assert_same_gradient(gradient(10), expected)
