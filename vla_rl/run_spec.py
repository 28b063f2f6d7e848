"""What a run trains, and on what. This is where a recipe is dealt out, so that each part gets only its own settings."""

import math
import tempfile
from dataclasses import dataclass
from pathlib import Path

from vla_rl.checkpoint.export import Exporter
from vla_rl.checkpoint.guard import RunGuard
from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.learner.algorithm import Algorithm, AlgorithmSettings
from vla_rl.learner.registry import make_algorithm
from vla_rl.model_files.card import TrainingEnv
from vla_rl.model_files.training_env import stage_perturbations
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.task_statistics import TaskStatistics
from vla_rl.rewards import SuccessReward, success_reward
from vla_rl.rewards.model import RewardModel
from vla_rl.rollout.rollouts import RolloutSpec
from vla_rl.rollout.schedule import EpisodeSchedule
from vla_rl.runtime.profiling import GIB
from vla_rl.sim.mixture import members_of
from vla_rl.sim.pool.base import PoolSettings
from vla_rl.sim.protocol import Suite
from vla_rl.sim.registry import episode_options


@dataclass(frozen=True)
class RunSpec:
    """It is sent to every rank, so it holds no weights. It is also the algorithm's `NetworkLoader`."""

    config: Config
    base: Checkpoint
    suite: Suite
    tasks: list[int]
    success: SuccessReward = success_reward
    guard: RunGuard | None = None  # None for a trial, which has no run folder

    @property
    def instructions(self) -> list[str]:
        return self.suite.instructions(self.tasks)

    @property
    def statistics(self) -> TaskStatistics:
        return TaskStatistics.of(self.base, self.config.policy, self.suite, self.tasks)

    def load_policy(self) -> Policy:
        return self.base.meta_model(self.config.policy, self.suite.statistics_name(self.tasks[0]))

    def load_network(self, path: str, key: str) -> Policy:
        network = Checkpoint.trainable(path).meta_model(self.config.policy, self.suite.statistics_name(self.tasks[0]))
        policy = self.load_policy()
        same_observations = network.view.same_images(policy.view) and network.state_size == policy.state_size
        if not same_observations or any(network.tokenize(text) != policy.tokenize(text) for text in self.instructions):
            raise UserError(f"{key}, {path}, takes other images or tokens than the policy.")
        return network

    def make_algorithm(self) -> Algorithm:
        return make_algorithm(AlgorithmSettings.from_config(self.config))

    def build_agent(self) -> Agent:
        """Build the agent that the algorithm trains, on the meta device."""
        return self.make_algorithm().build_agent(self)

    def open_reward_model(self, policy: Policy) -> RewardModel | None:
        """Check the reward model against the policy, if there is one. Its weights are not read yet."""
        if self.config.reward.model is None:
            return None
        model = RewardModel(Path(self.config.reward.model), policy, self.config.policy.family, self.instructions)
        model.check_robot(self.suite.name, self.suite.robot, policy.allowed_mismatches)
        return model

    def rollout_spec(self) -> RolloutSpec:
        config = self.config
        pool = PoolSettings.from_config(config)
        prefix_bytes = prefix_bytes_per_episode(config)
        return RolloutSpec(self.suite, self.instructions, pool, config.rollout, prefix_bytes, self.statistics)

    def make_exporter(self, policy: Policy) -> Exporter:
        task_names = tuple(self.suite.tasks[task].name for task in self.tasks)
        config = self.config
        suite = self.suite
        env = TrainingEnv(max_steps=config.env.max_steps, options=episode_options(suite.name, config.env))
        base_files = self.guard.inputs["policy.path"] if self.guard else None
        perturbations = stage_perturbations(suite.name, config.env)
        return Exporter(
            base=self.base,
            policy=policy,
            options=config.policy,
            lora=config.lora,
            suite=suite.name,
            tasks=task_names,
            robot=suite.robot,
            env=env,
            base_files=base_files,
            perturbations=perturbations,
            statistics=self.statistics,
        )


def spill_folder(config: Config) -> Path:
    """Return the local folder for rollouts that do not fit in memory. A run's own may be on a network disk."""
    return Path(config.rollout.spill_dir or tempfile.gettempdir())


def episodes_per_rank(config: Config) -> int:
    """Return the most episodes that a rank holds of one iteration."""
    return (1 + config.algo.refills) * math.ceil(config.rollout.episodes / config.learner.ranks)


def prefix_bytes_per_episode(config: Config) -> float:
    return config.learner.reuse_gib * GIB / episodes_per_rank(config)


def make_schedule(config: Config, suite: Suite, tasks: list[int], group_size: int = 1) -> EpisodeSchedule:
    init_states = None
    if config.rollout.starts == "evaluation":
        init_states = config.eval.episodes
    weights = config.env.weights
    suite_count = len(members_of(suite))
    if weights and len(weights) != suite_count:
        raise UserError(f"env.weights has {len(weights)} numbers, and env.suite names {suite_count}. Give one a suite.")
    return EpisodeSchedule(
        suite,
        tasks,
        seed=config.run.seed,
        episodes_per_iteration=config.rollout.episodes,
        group_size=group_size,
        max_steps=config.rollout.max_steps or config.env.max_steps,
        init_states=init_states,
        weights=weights,
    )
