import numpy as np
import pytest
import torch

from tests.support import tiny
from tests.support.training import Collected, assert_same_gradient, predictions, quiz_config
from vla_rl.config.schema import Algo
from vla_rl.learner.on_policy.targets import compute_targets
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.sim.protocol import Ending

FULL = {"tune__vision": "full", "tune__language": "full", "tune__head": "full"}


@pytest.fixture
def collected(checkpoints, tmp_path):
    """Episodes have five steps in chunks of two, so that they end inside a chunk, by success and by the limit."""

    def collect(kind="compact", **settings):
        return Collected(quiz_config(checkpoints, kind, env__max_steps=5, **settings), tmp_path)

    return collect


def changed(before, after):
    return {name for name in before if not torch.equal(before[name], after[name])}


@pytest.mark.parametrize("algo", ["ppo", pytest.param("grpo", marks=pytest.mark.slow)])
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_the_ratio_starts_at_one(checkpoints, collected, kind, algo):
    run = collected(kind, algo__name=algo, rollout__temperature=1.6, algo__group_low=0, algo__group_high=1)
    assert not np.array_equal(predictions(run.agent.policy), predictions(tiny.load(checkpoints, kind)))
    first = run.update(1)
    assert first["first_ratio_error"] < 1e-3
    assert run.update(2)["first_ratio_error"] > 1e-2  # the same rows, now stale


@pytest.mark.parametrize("ratio", ["token", "action", "chunk"])
def test_micro_batches_do_not_change_the_gradient(collected, ratio):
    settings = {"algo__ratio": ratio, "algo__entropy_bonus": 0.1}
    whole, metrics = collected(learner__micro_batch=1000, **settings).gradient()
    split, split_metrics = collected(learner__micro_batch=5, **settings).gradient()
    assert_same_gradient(split, whole)
    assert split_metrics == pytest.approx(metrics, abs=1e-5)


@pytest.mark.parametrize("kind", ["openvla", "oft-film", "pi0", "pi05-noise", "smolvla", "vlm-paligemma"])
def test_activation_checkpointing_keeps_the_gradient_in_less_memory(collected, kind):
    def measure(checkpointing):
        """Return the gradient, and the number of values that the forward pass saved for it."""
        run = collected(kind, learner__activation_checkpointing=checkpointing)
        sizes = []

        def record_size(tensor):
            sizes.append(tensor.numel())
            return tensor

        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            gradient, _ = run.gradient()
        return gradient, sum(sizes)

    plain, plain_size = measure(checkpointing=False)
    recomputed, recomputed_size = measure(checkpointing=True)
    assert_same_gradient(recomputed, plain)
    assert recomputed_size < plain_size


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("kind", "tune"),
    [
        ("openvla", {}),
        ("oft-tokens", FULL),
        ("oft-film", {"tune__vision": "full"}),
        ("oft-l1", {"tune__language": "full"}),
        ("pi0", {"tune__head": "full"}),
        ("pi05", {"tune__vision": "full"}),
        ("pi05-noise", {"tune__language": "full"}),
        ("smolvla", {"tune__head": "full", "policy__flow": "noise"}),
        ("vlm-qwen", {"tune__vision": "full"}),
        ("vlm-moe", {"tune__language": "full"}),
        ("vlm-keypoints", {}),
    ],
)
def test_bfloat16_trains_in_float32(collected, kind, tune, device):
    run = collected(kind, policy__dtype="bfloat16", run__device=device, rollout__episodes=8, **tune)
    assert {parameter.dtype for parameter in run.agent.trainable().values()} == {torch.float32}
    assert torch.bfloat16 in {parameter.dtype for parameter in run.agent.parameters()}
    assert all(buffer.dtype != torch.bfloat16 for buffer in run.agent.buffers())
    gradient, metrics = run.gradient()
    assert abs(metrics["approx_kl"]) < 0.01
    assert all(tensor.isfinite().all() for tensor in gradient.values())
    assert any(tensor.any() for name, tensor in gradient.items() if name.startswith("policy."))


@pytest.mark.parametrize(
    ("kind", "vision"), [("compact", ".eyes."), ("oft-l1", ".vision_backbone."), ("pi05", ".vision_tower.")]
)
def test_each_part_trains_as_it_is_told(collected, kind, vision):
    run = collected(kind, tune__vision="frozen", tune__language="lora", tune__head="full")
    before = run.weights()
    run.update(1)
    moved = {name.removeprefix("policy") for name in changed(before, run.weights()) if name.startswith("policy.")}
    assert not any(vision in name for name in moved)
    assert any(vision in name for name in before)
    parts = {
        (run.agent.policy.part(name[1:]), ".lora_" in name) for name in moved if not name.startswith(".exploration")
    }
    assert parts == {("language", True), ("head", False)}


def test_critic_warmup_changes_only_the_value_head(collected):
    run = collected(algo__critic_warmup=1, learner__weight_decay=0.1, algo__entropy_bonus=0.1)
    before = run.weights()
    run.update(1)
    assert changed(before, run.weights()) == {name for name in before if name.startswith("value_head.")}
    steps = {
        key: int(value) for key, value in run.algorithm.optimizers["policy"].export().items() if key.startswith("step/")
    }
    assert all(count == (2 if "value_head" in key else 0) for key, count in steps.items())
    run.update(2)
    assert changed(before, run.weights()) == run.agent.trainable().keys()


def test_learning_rates_are_separate_and_warm_up(collected):
    """Adam's first step moves a weight by the learning rate."""
    run = collected(learner__lr=1e-3, learner__value_lr=8e-3, learner__warmup_steps=4, learner__minibatches=1)
    before = run.weights()
    run.update(1)
    moves = {name: (tensor - before[name]).abs().max().item() for name, tensor in run.weights().items()}
    assert max(move for name, move in moves.items() if name.startswith("policy.")) == pytest.approx(1e-3 / 4, rel=0.01)
    assert max(move for name, move in moves.items() if name.startswith("value_head.")) == pytest.approx(
        8e-3 / 4, rel=0.01
    )


def test_gradients_are_clipped(collected):
    run = collected(learner__max_grad_norm=1e-3, learner__minibatches=1)
    assert run.update(1)["grad_norm"] > 1e-2
    moments = [
        tensor.flatten()
        for key, tensor in run.algorithm.optimizers["policy"].export().items()
        if key.startswith("exp_avg/")
    ]
    assert torch.cat(moments).norm().item() == pytest.approx(0.1 * 1e-3, rel=0.01)


def test_the_entropy_bonus_raises_entropy(collected):
    def entropy_after(bonus):
        run = collected("oft-tokens", algo__entropy_bonus=bonus, learner__epochs=3)
        run.update(1)
        return run.gradient()[1]["entropy"]

    assert entropy_after(10) > entropy_after(0) + 0.05


def test_a_non_finite_step_is_skipped_and_counted(collected):
    run = collected(learner__minibatches=1)
    before, advantages = run.weights(), run.data["advantage"]
    advantages[0, 0] = torch.nan
    assert run.update(1) == {"optimizer_steps": 0, "skipped_steps": 1}
    assert not changed(before, run.weights())
    advantages[0, 0] = 0
    after = run.update(2)
    assert (after["optimizer_steps"], after["skipped_steps"]) == (1, 1)
    assert all(tensor.isfinite().all() for tensor in run.weights().values())


def test_returns_bootstrap_a_truncation_but_not_a_success():
    won = Trajectory(None, ending=Ending.SUCCESS, steps=5, values=[0.1, 0.2], final_value=9.0)
    cut = Trajectory(None, ending=Ending.TIME_LIMIT, steps=12, values=[0.1, 0.2, 0.3], final_value=0.8)
    targets, _ = compute_targets([won, cut], [1.0, 0.0], 4, 3, Algo(gamma=0.5, gae_lambda=1))
    assert targets["executed"].tolist() == [[4, 1, 0], [4, 4, 4]]
    torch.testing.assert_close(targets["return"], torch.tensor([[0.5, 1, 0], [0.1, 0.2, 0.4]]))


def test_without_bootstrapping_a_truncation_is_a_failure():
    won = Trajectory(None, ending=Ending.SUCCESS, steps=12, values=[0.1, 0.2, 0.3], final_value=9.0)
    cut = Trajectory(None, ending=Ending.TIME_LIMIT, steps=12, values=[0.1, 0.2, 0.3], final_value=0.8)
    targets, _ = compute_targets([won, cut], [1.0, 0.0], 4, 3, Algo(gamma=0.5, gae_lambda=1, bootstrap_timeouts=False))
    torch.testing.assert_close(targets["return"], torch.tensor([[0.25, 0.5, 1], [0, 0, 0]]))


def test_groups_with_one_outcome_are_left_out():
    episodes = [Trajectory(None, steps=3) for _ in range(6)]
    targets, metrics = compute_targets(episodes, [1, 1, 1, 0, 0, 0], 2, 2, Algo(name="grpo", group_size=2))
    assert targets["executed"].tolist() == [[0, 0]] * 2 + [[2, 1]] * 2 + [[0, 0]] * 2
    assert targets["advantage"][2:4, 0].tolist() == pytest.approx([0.7071, -0.7071], abs=1e-4)
    assert metrics["groups_kept"] == pytest.approx(1 / 3)


def test_a_simulator_fault_teaches_nothing():
    endings = [Ending.SUCCESS, Ending.FAULT, Ending.SUCCESS, Ending.LOST]
    episodes = [Trajectory(None, ending, steps=1, values=[0.5], final_value=9.0) for ending in endings]
    by_critic, _ = compute_targets(episodes, [1, 0, 1, 0], 1, 1, Algo())
    by_group, _ = compute_targets(episodes, [1, 0, 1, 0], 1, 1, Algo(name="grpo", group_size=2))
    assert by_critic["executed"].flatten().tolist() == [1, 0, 1, 1]
    assert by_critic["return"][3].item() == 0  # a loss is not bootstrapped
    assert by_group["executed"].flatten().tolist() == [0, 0, 1, 1]


def test_in_bfloat16_the_learner_rescores_what_acting_recorded(collected):
    run = collected("pi05", policy__dtype="bfloat16", rollout__episodes=8, learner__micro_batch=5, algo__ratio="chunk")
    run.data["behaviour_logp"] -= 0.05  # as another kernel's rounding might
    metrics = run.update(1)
    assert metrics["acting_ratio_error"] == pytest.approx(0.05, abs=0.02)
    assert metrics["first_ratio_error"] < 1e-3
