"""Driving the learner on the quiz."""

import math
from collections import Counter
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

from tests.support import tiny, words
from tests.support.inline_pool import InlineQuizSuite
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.checkpoint.state import read_state
from vla_rl.cluster.launch import Cluster
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.learner.sharding import full_tensor, local_slices, local_tensor
from vla_rl.policies.loading import Checkpoint
from vla_rl.rewards import success_reward
from vla_rl.rollout.collector import no_progress
from vla_rl.run_spec import RunSpec
from vla_rl.runtime.ranks import Ranks, run_alone
from vla_rl.train import train_loop
from vla_rl.trainer import Trainer

ALONE = Ranks()
INLINE_QUIZ = InlineQuizSuite()
# Odd counts and small micro-batches, so that the ranks have unequal shares and numbers of batches.
UNEVEN = {
    "rollout__episodes": 15,
    "algo__group_size": 5,
    "env__max_steps": 5,
    "learner__micro_batch": 4,
    "rollout__batch_size": 3,
}
GRPO = {"algo__name": "grpo", "algo__group_low": 0, "algo__group_high": 1, "algo__entropy_bonus": 0.01}
FULL = {
    "tune__vision": "frozen",
    "tune__language": "full",
    "tune__head": "full",
    "learner__activation_checkpointing": True,
}


def quiz_config(checkpoints, kind, **settings):
    folder, options = tiny.KINDS[kind]
    defaults = {
        "policy__path": checkpoints / folder,
        "run__device": "cpu",
        "run__iterations": 2,
        "env__workers": 1,
        "rollout__episodes": 24,
        "lora__rank": 4,
        "algo__group_size": 4,
        "algo__critic_warmup": 0,
        "learner__lr": 3e-3,
        "learner__epochs": 1,
        "learner__minibatches": 2,
    }
    policy_keys = {f"policy__{key}": value for key, value in options.items()}
    return load_config(None, words(**defaults | policy_keys | settings))


def quiz_spec(config, reward=success_reward, suite=INLINE_QUIZ):
    return RunSpec(config, Checkpoint.find(config.policy.path), suite, [0, 1], reward)


def run_quiz(config, run, reward=success_reward, ranks=ALONE, display=None, suite=INLINE_QUIZ):
    """Train on the quiz. Pass `suite=QuizSuite()` to simulate it in worker processes."""
    run.mkdir(exist_ok=True)
    train_loop(quiz_spec(config, reward, suite), run, ranks, display or Silent())


def open_cluster(config, shared=None):
    return Cluster(ClusterSettings.from_config(config), shared)


def saved_state(run):
    return read_state(run / "latest" / "state")


def reproducible_metrics(run):
    """Return a run's metrics without the measurements of time and memory."""
    lines = []
    for line in read_metrics(run):
        lines.append({key: value for key, value in line.items() if not key.endswith(("_seconds", "_gib"))})
    return lines


def graded_reward(trajectory):
    """Return a reward between 0 and 1 that differs between any two attempts."""
    return (1 + math.tanh(trajectory.actions.sum())) / 2


def predictions(policy):
    rng = np.random.default_rng(0)
    images = list(rng.integers(256, size=(2, 32, 32, 3), dtype=np.uint8))
    state = rng.uniform(-0.5, 0.5, 8)
    noise = rng.standard_normal((policy.horizon, getattr(policy, "width", 32)))
    return np.stack([policy.predict(images, text, state=state, noise=noise) for text in ("go left", "go right now")])


class Collected:
    """An algorithm whose trainable weights have been moved off their start, with one iteration in its buffer."""

    def __init__(self, config, folder, ranks=ALONE):
        trainer = Trainer(quiz_spec(config, graded_reward), folder, ranks)
        self.ranks = ranks
        self.algorithm = trainer.algorithm
        self.agent = trainer.model.agent
        self.buffer = trainer.buffer
        self._perturb_weights()

        experience = trainer.new_experience(1)
        episodes = trainer.schedule.episodes(1)
        experience.start_round(len(episodes))
        with trainer.open_rollouts() as rollouts:
            rollouts.sync_weights(0)
            trajectories = rollouts.collect(episodes, experience.storage, no_progress)
            rollouts.finish_iteration()
        experience.add(trajectories, trainer.reward_manager.score(trajectories, experience.storage))
        self.algorithm.add_targets(experience, self.buffer)
        self.data = experience.storage.data
        self.data["old_logp"] = self.data["behaviour_logp"].clone()

    def _perturb_weights(self):
        generator = torch.Generator().manual_seed(1)
        for parameter in self.agent.trainable().values():
            noise = 0.05 * torch.randn(parameter.shape, generator=generator)
            shard = local_tensor(parameter)
            shard.add_(noise[local_slices(parameter)].to(shard.device))

    def update(self, iteration=1):
        """Train on the buffer, and return the metrics."""
        return self.algorithm.add_old_logp(self.buffer) | self.algorithm.train(self.buffer, iteration)

    def gradient(self, minibatches=1, value_only=False):
        """Return the gradient of the first minibatch, and its metrics."""
        minibatch = next(self.buffer.sample(minibatches, np.random.default_rng(0), self.ranks))
        metrics = self.algorithm.updater.accumulate_gradient(self.buffer, minibatch, value_only)
        gradient = {
            name: full_tensor(parameter.grad).cpu()
            for name, parameter in self.agent.trainable().items()
            if parameter.grad is not None
        }
        self.agent.zero_grad()
        return gradient, metrics

    def weights(self):
        return {name: parameter.detach().clone() for name, parameter in self.agent.named_parameters()}


class Collectives(TorchDispatchMode):
    """Sums the bytes of the tensors that are given to each kind of collective inside its block."""

    def __init__(self):
        super().__init__()
        self.bytes = Counter()

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        if func.namespace == "c10d":
            tensors = [leaf for leaf in tree_leaves(args) if isinstance(leaf, torch.Tensor)]
            self.bytes[func.overloadpacket.__name__] += sum(tensor.nbytes for tensor in tensors)
        return func(*args, **(kwargs or {}))


def assert_same_gradient(actual, expected, tolerance=1e-4):
    """Compare each tensor relative to its own size, down to a thousandth of the largest."""
    assert actual.keys() == expected.keys()
    largest = max(tensor.norm() for name, tensor in expected.items() if name.startswith("policy."))
    assert largest > 0
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= tolerance * max(tensor.norm(), 1e-3 * largest), name


def save_gradients(configs, folder, ranks, display):
    """Run as a job of `Cluster.run`. The second minibatch is one row, so that a rank has none."""
    results = []
    for config in configs:
        collected = Collected(config, folder, ranks)
        gradients = [collected.gradient(1), collected.gradient(1000)]
        results.append((gradients, collected.update()))
    if ranks.is_main:
        torch.save(results, folder / "gradients.pt")


def without_actors(jobs, ranks, display):
    run_quizzes(jobs, replace(ranks, actors=()), display)


def run_quizzes(jobs, ranks, display, suite=INLINE_QUIZ):
    """Run as a job of `Cluster.run`. Each of `jobs` is a config and its run's folder."""
    for config, run in jobs:
        run_quiz(config, run, graded_reward, ranks, display, suite)


def assert_one_ranks_gradient(checkpoints, folder, cluster, cases, device="cpu"):
    """Each case is a kind of policy, other settings, and the settings that spread it over the ranks."""

    def run_cases(launch, spread):
        configs = [
            quiz_config(checkpoints, kind, run__device=device, **UNEVEN | settings | (layout if spread else {}))
            for kind, settings, layout in cases
        ]
        launch(partial(save_gradients, configs, folder), Silent())
        return torch.load(folder / "gradients.pt")

    alone = run_cases(run_alone, spread=False)
    sharded = run_cases(cluster.run, spread=True)
    for (gradients, update), (sharded_gradients, sharded_update) in zip(alone, sharded, strict=True):
        for (expected, metrics), (actual, sharded_metrics) in zip(gradients, sharded_gradients, strict=True):
            assert_same_gradient(actual, expected, tolerance=1e-3)
            assert sharded_metrics == pytest.approx(metrics, abs=1e-3)
        assert sharded_update == pytest.approx(update, rel=1e-2, abs=1e-3)
