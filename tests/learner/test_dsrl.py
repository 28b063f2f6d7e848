"""DSRL on the quiz: its transitions, one update, learning, resuming, and the checkpoint that it leaves."""

import shutil
from copy import deepcopy
from dataclasses import replace
from statistics import fmean

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from torch.distributions import AffineTransform, Normal, TanhTransform, TransformedDistribution

from tests.support import tiny, words
from tests.support.training import ALONE, quiz_config, quiz_spec, reproducible_metrics, run_quiz
from vla_rl import UserError, load_policy
from vla_rl.checkpoint.state import read_state
from vla_rl.config.recipes import RUN_HEADER, load_config
from vla_rl.learner.algorithm import AlgorithmSettings
from vla_rl.learner.dsrl.augmentation import augment
from vla_rl.learner.dsrl.replay import TransitionBuffer, episode_rows
from vla_rl.learner.registry import make_algorithm
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.steering import SteeringObservation
from vla_rl.rollout.collector import no_progress
from vla_rl.serving.model import ServedPolicy
from vla_rl.sim.protocol import Ending
from vla_rl.trainer import Trainer

DSRL = {
    "algo__name": "dsrl",
    "algo__warmup_transitions": 0,
    "algo__batch_size": 16,
    "algo__hidden_size": 32,
    "algo__updates_per_transition": 0.1,
    "env__max_steps": 5,
}
IMAGES = list(np.random.default_rng(0).integers(256, size=(2, 32, 32, 3), dtype=np.uint8))
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]


def dsrl_config(checkpoints, kind="compact-flow", **settings):
    return quiz_config(checkpoints, kind, **DSRL | settings)


def predict(policy, **noise):
    return policy.predict(IMAGES, "go left", state=np.zeros(8), **noise)


@pytest.fixture
def collected(checkpoints, tmp_path):
    """A trainer, and its first iteration's episodes. Each failure has three chunks."""
    trainer = Trainer(quiz_spec(dsrl_config(checkpoints, algo__gamma=0.9, algo__initial_alpha=0.3)), tmp_path, ALONE)
    experience = trainer.new_experience(1)
    episodes = trainer.schedule.episodes(1)
    experience.start_round(len(episodes))
    with trainer.open_rollouts() as rollouts:
        trajectories = rollouts.collect(episodes, experience.storage, no_progress)
    experience.add(trajectories, trainer.reward_manager.score(trajectories, experience.storage))
    return trainer, experience


def test_transitions_hold_the_noise_that_acted_and_go_on_past_the_step_limit(collected):
    trainer, experience = collected
    policy = trainer.policy
    outcomes = [trajectory.success for trajectory in experience.trajectories]
    success = episode_rows(experience, outcomes.index(True), policy)
    assert success["earned"].tolist() == [1, 0]
    assert success["terminated"].tolist() == [True, False]

    index = outcomes.index(False)
    trajectory = experience.trajectories[index]
    failure = episode_rows(experience, index, policy)
    assert failure["starts_transition"].tolist() == [True, True, True, False]
    assert not failure["terminated"].any() and not failure["earned"].any()
    stored = experience.storage.data[index]
    for chunk in range(4):
        observation = list(stored["images"][chunk].numpy()), trajectory.instructions[0], stored["state"][chunk].numpy()
        inputs = policy.observe(*observation)
        expected = torch.cat([policy.features(inputs), inputs.state], dim=1)[0]
        torch.testing.assert_close(failure["vector"][chunk], expected, atol=1e-5, rtol=0)
        if chunk < 3:
            actions = policy.predict(*observation, noise=failure["noise"][chunk].expand(2, -1).numpy())
            np.testing.assert_allclose(actions, trajectory.chunks[chunk], atol=1e-5)

    experience.trajectories[index] = replace(trajectory, ending=Ending.LOST)
    assert episode_rows(experience, index, policy)["terminated"].tolist() == [False, False, True, False]
    experience.trajectories[index] = replace(trajectory, ending=Ending.FAULT)
    assert episode_rows(experience, index, policy)["starts_transition"].tolist() == [True, True, False]


def test_a_full_buffer_drops_its_oldest_rows_and_never_joins_two_episodes(collected):
    trainer, experience = collected
    episodes = [episode_rows(experience, index, trainer.policy) for index in range(len(experience.trajectories))]
    for number, rows in enumerate(episodes):
        rows["vector"] = torch.tensor([[number, chunk] for chunk in range(len(rows))])
    buffer = TransitionBuffer(capacity=21)
    buffer.add(episodes[:10])
    buffer.add(episodes[10:])
    assert len(buffer.rows) == 21
    batch = buffer.sample(500, torch.Generator().manual_seed(0), torch.device("cpu"))
    assert (batch.next_observation.vector - batch.observation.vector).unique(dim=0).tolist() == [[0, 1]]
    assert batch.observation.vector[:, 0].max() == len(episodes) - 1


class RecordsGradients:
    """Stands in for an optimizer, and changes no weight."""

    def __init__(self, parameters):
        self.parameters = list(parameters)

    def step(self):
        self.gradients = [parameter.grad for parameter in self.parameters]
        for parameter in self.parameters:
            parameter.grad = None
        return 1.0


def test_one_update_has_the_papers_gradients(collected):
    trainer, experience = collected
    trainer.algorithm.update(experience, trainer.buffer, no_progress)  # so that the targets lag, and the actor is not 0
    sac = trainer.algorithm.sac
    batch = trainer.algorithm.replay.sample(64, torch.Generator().manual_seed(0), torch.device("cpu"))
    assert batch.terminated.any() and not batch.terminated.all()
    old_targets = deepcopy(sac.target_critics)
    owners = {"policy": sac.actor.parameters(), "critic": sac.critics.parameters(), "alpha": [sac.log_alpha]}
    optimizers = {name: RecordsGradients(parameters) for name, parameters in owners.items()}
    metrics = sac.step(batch, optimizers, torch.Generator().manual_seed(1))

    generator = torch.Generator().manual_seed(1)

    def sample(observation):
        mean, log_std = sac.actor(observation)
        noise = 2.5 * torch.tanh(mean + log_std.exp() * torch.randn(64, 7, generator=generator))
        density = TransformedDistribution(Normal(mean, log_std.exp()), [TanhTransform(), AffineTransform(0, 2.5)])
        return noise, density.log_prob(noise).sum(1)

    success = batch.reward
    next_q = old_targets(batch.next_observation, sample(batch.next_observation)[0]).mean(0).detach()
    target = (success - 1) + 0.9 * (1 - success) * next_q
    noise, logp = sample(batch.observation)
    alpha = sac.log_alpha.exp()
    losses = {
        "critic": ((sac.critics(batch.observation, batch.noise) - target) ** 2).mean(),
        "policy": (alpha.item() * logp - sac.critics(batch.observation, noise).mean(0)).mean(),
        "alpha": alpha * (-logp.mean().item() + 3.5),
    }
    assert metrics["critic_loss"] == pytest.approx(losses["critic"].item(), rel=1e-4)
    for name, loss in losses.items():
        expected = torch.autograd.grad(loss, optimizers[name].parameters, allow_unused=True)
        torch.testing.assert_close(optimizers[name].gradients, expected, atol=1e-5, rtol=1e-3)
    weights = zip(old_targets.parameters(), sac.critics.parameters(), sac.target_critics.parameters(), strict=True)
    for old, critic, new in weights:
        torch.testing.assert_close(new, 0.995 * old + 0.005 * critic)


def test_augmenting_shifts_each_image_by_a_few_pixels_and_tints_it():
    pixels = torch.zeros(200, 3, 64, 64, dtype=torch.uint8)
    pixels[:, :, 30, 20] = 100
    augmented = augment(SteeringObservation(torch.zeros(200, 1), pixels), torch.Generator().manual_seed(0)).pixels
    _, _, rows, columns = augmented.nonzero().T
    assert set(rows.tolist()) == set(range(26, 35))
    assert set(columns.tolist()) == set(range(16, 25))
    assert 90 <= augmented[augmented > 0].min() < 92 < 108 < augmented.max() <= 110


@pytest.mark.parametrize(
    ("kind", "pixels", "device"),
    [
        ("compact-flow", False, "cpu"),
        pytest.param("compact-flow", True, "cpu", marks=pytest.mark.slow),
        pytest.param("pi05", False, "cpu", marks=pytest.mark.slow),
        pytest.param("pi05", True, "cuda", marks=pytest.mark.gpu),
    ],
)
def test_it_learns_the_quiz(checkpoints, tmp_path, kind, pixels, device):
    settings = {"rollout__episodes": 64, "rollout__batch_size": 64, "env__episodes_per_worker": 64, "env__max_steps": 1}
    settings |= {"algo__updates_per_transition": 0.5, "algo__batch_size": 64, "algo__initial_alpha": 0.02}
    settings |= {"algo__gamma": 0.01, "learner__value_lr": 3e-3, "run__iterations": 8, "run__save_every": 8}
    run_quiz(dsrl_config(checkpoints, kind, algo__pixels=pixels, run__device=device, **settings), tmp_path)
    rates = [line["success_rate"] for line in reproducible_metrics(tmp_path)]
    assert rates[0] < 0.5
    assert fmean(rates[-2:]) > 0.8


@pytest.mark.parametrize("pixels", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_a_resumed_run_is_the_same_bit_for_bit(checkpoints, tmp_path, pixels):
    settings = {"algo__pixels": pixels, "algo__warmup_transitions": 80, "algo__replay_size": 200}
    config = dsrl_config(checkpoints, run__iterations=4, **settings)
    run_quiz(config, tmp_path / "whole")
    for iterations in (1, 3, 4):  # in the warm-up, and once the buffer has dropped rows
        run_quiz(config.changed("run", iterations=iterations), tmp_path / "resumed")

    metrics = reproducible_metrics(tmp_path / "whole")
    assert [line["optimizer_steps"] > 0 for line in metrics] == [False, True, True, True]
    assert reproducible_metrics(tmp_path / "resumed") == metrics
    whole, resumed = (tmp_path / run / "latest" for run in ("whole", "resumed"))
    for state in ("state", "critic", "alpha"):
        torch.testing.assert_close(read_state(resumed / state), read_state(whole / state), rtol=0, atol=0)
    for file in ("buffer-0.safetensors", "merged/steering.safetensors"):
        torch.testing.assert_close(load_file(resumed / file), load_file(whole / file), rtol=0, atol=0)


@pytest.mark.parametrize(
    "kind", ["compact-flow", *(pytest.param(k, marks=pytest.mark.slow) for k in ("pi0", "smolvla", "vlm-smolvlm"))]
)
@pytest.mark.parametrize("device", DEVICES)
def test_the_adapter_and_its_merge_steer_an_unchanged_policy(checkpoints, tmp_path, kind, device):
    run_quiz(dsrl_config(checkpoints, kind, algo__pixels=True, run__iterations=1, run__device=device), tmp_path)
    base = tiny.load(checkpoints, kind, device=device)
    adapted, merged = (load_policy(tmp_path / "latest" / name, device=device) for name in ("adapter", "merged"))
    assert np.array_equal(predict(adapted), predict(merged))
    assert np.array_equal(predict(merged), predict(merged))

    zeros = np.zeros((base.horizon, base.width))
    assert not np.allclose(predict(merged), predict(base, noise=zeros))
    assert np.array_equal(predict(merged, noise=zeros), predict(base, noise=zeros))
    mixed = [merged.query(IMAGES, "go left", np.zeros(8), noise) for noise in (None, zeros)]
    assert np.array_equal(merged.predict_batch(mixed), [predict(merged), predict(base, noise=zeros)])


def test_the_server_follows_its_saves_and_other_training_refuses_them(checkpoints, tmp_path):
    run = tmp_path / "run"
    config = dsrl_config(checkpoints, run__iterations=1)
    run_quiz(config, run)
    (run / "config.yaml").write_text(RUN_HEADER)
    served = ServedPolicy(str(run), load_config().policy, None, "cpu")
    first_actions = predict(served.policy)
    first_fingerprint = Checkpoint.find(run / "latest/adapter").fingerprint()
    run_quiz(config.changed("run", iterations=2), run)
    assert served.switch_to(served.find_update())
    assert not np.allclose(predict(served.policy), first_actions)
    assert np.array_equal(predict(served.policy), predict(load_policy(run / "latest/merged")))
    assert Checkpoint.find(run / "latest/adapter").fingerprint() != first_fingerprint

    with pytest.raises(UserError, match="is steered"):
        Checkpoint.trainable(str(run / "latest/merged"))
    copy = shutil.copytree(run / "latest/merged", tmp_path / "copy")
    (copy / "steering.safetensors").unlink()
    with pytest.raises(UserError, match=r"steering\.safetensors"):
        load_policy(copy)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({}, "policy.head=flow"),
        ({"policy__head": "tokens"}, "Set it to flow"),
        ({"algo__gamma": 1}, "algo.gamma"),
        ({"learner__ranks": 2}, "rollout.actors"),
        ({"algo__replay_size": 100}, "algo.warmup_transitions"),
        ({"algo__name": "ppo", "algo__critics": 2}, "does not apply to ppo"),
    ],
)
@pytest.mark.filterwarnings("ignore:algo.name=dsrl does not read")
def test_what_it_cannot_run_is_refused_before_any_work(cli, tmp_path, settings, message):
    assert message in cli("train", *words(**{"algo__name": "dsrl"} | settings), run__dir=tmp_path / "run", status=2)
    assert not (tmp_path / "run").exists()


def test_it_names_the_keys_that_it_does_not_read():
    config = load_config(None, ["algo.name=dsrl", "algo.gamma=0.9", "algo.kl_weight=1", "learner.epochs=4"])
    (warning,) = make_algorithm(AlgorithmSettings.from_config(config)).warnings()
    assert warning == "algo.name=dsrl does not read algo.kl_weight, learner.epochs."


@pytest.mark.slow
def test_the_doctor_tries_the_recipe(cli, tmp_path):
    printed = cli("doctor", "steering_cpu", run__dir=tmp_path / "run")
    assert "up to 240 steps draw 128 each" in printed
    assert "Ready to train" in printed
