"""Driving the learner on the quiz."""

import math
from dataclasses import replace
from functools import partial

import numpy as np
import pytest
import torch

from tests.support import tiny, words
from tests.support.quiz import QuizSuite
from vla_rl.checkpoint.state import read_state
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.learner.sharding import local, share_of, whole
from vla_rl.learner.targets import estimate
from vla_rl.learner.update import Learner
from vla_rl.policies.loading import Checkpoint
from vla_rl.ranks import Ranks, choose_device, run_alone
from vla_rl.rewards import success_reward
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.rollout.collector import Collector
from vla_rl.rollout.rollouts import Plan
from vla_rl.rollout.schedule import training_episodes
from vla_rl.sim.pool import WorkerPool
from vla_rl.train import reinforce

ALONE = Ranks()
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
    return load_config(None, words(**defaults | {f"policy__{key}": value for key, value in options.items()} | settings))


def run_quiz(config, run, reward=success_reward, ranks=ALONE, display=None):
    run.mkdir(exist_ok=True)
    reinforce(config, run, Checkpoint.find(config.policy.path), QuizSuite(), [0, 1], reward, ranks, display or Silent())


def saved_state(run):
    return read_state(run / "latest" / "state")


def graded_reward(trajectory):
    """Between 0 and 1, and differs between any two attempts."""
    return (1 + math.tanh(trajectory.actions.sum())) / 2


def predictions(policy):
    rng = np.random.default_rng(0)
    images = list(rng.integers(256, size=(2, 32, 32, 3), dtype=np.uint8))
    state, noise = rng.uniform(-0.5, 0.5, 8), rng.standard_normal((policy.horizon, 32))
    return np.stack([policy.predict(images, text, state=state, noise=noise) for text in ("go left", "go right now")])


class Collected:
    """A learner whose trainable weights have been moved off their start, with one iteration in its buffer."""

    def __init__(self, config, folder, ranks=ALONE):
        suite, self.ranks = QuizSuite(), ranks
        plan = Plan(config, Checkpoint.find(config.policy.path), suite, [0, 1])
        self.learner = Learner(policy := plan.policy(), config, ranks, choose_device(config.run.device), plan.critic())
        self.agent, generator = self.learner.agent, torch.Generator().manual_seed(1)
        with torch.no_grad():
            for parameter in self.agent.trainable().values():
                moved = 0.05 * torch.randn(parameter.shape, generator=generator)[share_of(parameter)]
                local(parameter).add_(moved.to(local(parameter).device))
        self.buffer = ReplayBuffer(1, math.inf, folder)
        episodes = training_episodes(config, suite, [0, 1], 1)
        chunks = math.ceil(episodes[0].max_steps / policy.chunk)
        steps = self.buffer.begin(1, ranks.share(list(range(len(episodes)))), chunks)
        with WorkerPool(suite, policy.view, 1, 8) as pool, self.learner.layout.acting():
            collector = Collector(pool, self.learner.layout.actor, [0, 1], config.rollout.batch_size)
            self.trajectories = ranks.join(collector.collect(ranks.share(episodes), config.rollout.temperature, steps))
        rewards = [graded_reward(one) for one in self.trajectories]
        steps.assign(estimate(self.trajectories, rewards, policy.chunk, chunks, config.algo)[0])

    def gradient(self, minibatches=1, value_only=False):
        """Of the first minibatch, with its metrics."""
        minibatch = next(self.buffer.sample(minibatches, np.random.default_rng(0), self.ranks))
        metrics = self.learner.accumulate(self.buffer, minibatch, value_only)
        gradient = {name: whole(p.grad).cpu() for name, p in self.agent.trainable().items() if p.grad is not None}
        self.agent.zero_grad()
        return gradient, metrics

    def weights(self):
        return {name: parameter.detach().clone() for name, parameter in self.agent.named_parameters()}


def assert_same_gradient(actual, expected, tolerance=1e-4):
    """Each tensor, relative to its own size, down to a thousandth of the largest."""
    assert actual.keys() == expected.keys()
    largest = max(tensor.norm() for name, tensor in expected.items() if name.startswith("policy."))
    assert largest > 0
    for name, tensor in expected.items():
        assert (actual[name] - tensor).norm() <= tolerance * max(tensor.norm(), 1e-3 * largest), name


def save_gradients(configs, folder, ranks, display):
    """A job for `Cluster.run`. The second minibatch is one row, so that a rank has none."""
    found = []
    for config in configs:
        collected = Collected(config, folder, ranks)
        gradients = [collected.gradient(1), collected.gradient(1000)]
        found.append((gradients, collected.learner.update(collected.buffer, 1)))
    if ranks.first:
        torch.save(found, folder / "gradients.pt")


def without_actors(jobs, ranks, display):
    run_quizzes(jobs, replace(ranks, actors=()), display)


def run_quizzes(jobs, ranks, display):
    """A job for `Cluster.run`."""
    for config, run in jobs:
        run_quiz(config, run, graded_reward, ranks, display)


def assert_one_ranks_gradient(checkpoints, folder, cluster, cases, device="cpu"):
    """Each case is a kind of policy, other settings, and the settings that spread it over the ranks."""

    def gradients(launch, spread):
        configs = [
            quiz_config(checkpoints, kind, run__device=device, **UNEVEN | more | (layout if spread else {}))
            for kind, more, layout in cases
        ]
        launch(partial(save_gradients, configs, folder), Silent())
        return torch.load(folder / "gradients.pt")

    for (alone, update), (sharded, sharded_update) in zip(
        gradients(run_alone, False), gradients(cluster.run, True), strict=True
    ):
        for (expected, metrics), (actual, sharded_metrics) in zip(alone, sharded, strict=True):
            assert_same_gradient(actual, expected, tolerance=1e-3)
            assert sharded_metrics == pytest.approx(metrics, abs=1e-3)
        assert sharded_update == pytest.approx(update, rel=1e-2, abs=1e-3)
