"""Builds the parts that one rank trains with. The loop in `train.py` and the doctor's trial run them."""

import math
from contextlib import AbstractContextManager
from functools import partial
from pathlib import Path

import torch

from vla_rl.checkpoint.manager import CheckpointManager
from vla_rl.cluster.launch import open_rollouts
from vla_rl.display import Display
from vla_rl.evaluation.validation import Validation
from vla_rl.folders import make_folder
from vla_rl.learner.memory_estimate import MemoryModel, device_memory, reserved_while_updating, scenes_gpu_bytes
from vla_rl.learner.sharding import ParallelModel
from vla_rl.policies.tuning import recompute_blocks
from vla_rl.reporting.metrics import validation_metrics
from vla_rl.rewards.experience import Experience
from vla_rl.rewards.manager import RewardManager
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.rollout.rollouts import Rollouts
from vla_rl.run_spec import RunSpec, make_schedule
from vla_rl.runtime.devices import choose_device
from vla_rl.runtime.profiling import GIB, Profiler
from vla_rl.runtime.ranks import Ranks


class Trainer:
    """Each rank holds a shard of the weights, and the frames of its own episodes."""

    def __init__(self, spec: RunSpec, spill_dir: Path, ranks: Ranks) -> None:
        config = spec.config
        device = choose_device(ranks.device or config.run.device)
        parallelize = partial(ParallelModel, settings=config.learner, world_size=ranks.world_size, device=device)
        self._spec = spec
        self._ranks = ranks

        self.algorithm = spec.make_algorithm()
        agent = self.algorithm.build_agent(spec)
        if config.learner.activation_checkpointing == "auto":
            share = _least_recomputation(spec, device)
            for network in agent.networks():
                recompute_blocks(network, share)
        self.model = parallelize(agent)
        self.algorithm.setup(self.model, ranks)
        self.policy = self.model.agent.policy

        reward_model = spec.open_reward_model(self.policy)
        if reward_model:
            reward_model.load_weights(parallelize, ranks, config.learner.micro_batch, config.run.seed)
        self.reward_manager = RewardManager(config.reward, spec.suite, spec.success, reward_model)

        self.schedule = make_schedule(config, spec.suite, spec.tasks, self.algorithm.group_size)
        make_folder(spill_dir)
        self.buffer = ReplayBuffer(config.rollout.keep_iterations, config.rollout.spill_gib * GIB, spill_dir)
        self.profiler = Profiler(device, ranks)
        self._validation = Validation.plan(config, spec.suite, spec.tasks, spec.base) if config.eval.every else None

    def make_checkpoint_manager(self, run: Path, display: Display) -> CheckpointManager:
        config = self._spec.config
        exporter = self._spec.make_exporter(self.policy)
        return CheckpointManager(
            run, config.run, config.faults, self.algorithm, self.buffer, exporter, self._ranks, display
        )

    def validate(self, rollouts: Rollouts, iterations_done: int, display: Display) -> dict[str, float]:
        """Return the metrics of the present weights on the validation starts."""
        assert self._validation
        progress = partial(display.progress, "Validating")
        with self.profiler.phase("validation"):
            trajectories = self._validation.play(rollouts, iterations_done, self._ranks, progress)
        return validation_metrics(trajectories, self._spec.suite) | self.profiler.pop_metrics()

    def open_rollouts(self) -> AbstractContextManager[Rollouts]:
        """Start this rank's simulators, or connect to the rollout actors."""
        return open_rollouts(self._spec.rollout_spec(), self.model, self._spec.build_agent, self._ranks)

    def new_experience(self, iteration: int) -> Experience:
        """Make room in the buffer for the most that an iteration can collect."""
        episodes_per_round = math.ceil(self.schedule.episodes_per_iteration / self._ranks.world_size)
        max_chunks = math.ceil(self.schedule.longest_episode / self.policy.chunk)
        storage = self.buffer.add_iteration(iteration, self.algorithm.max_rounds * episodes_per_round, max_chunks)
        return Experience(iteration, storage, self._ranks)


def _least_recomputation(spec: RunSpec, device: torch.device) -> float:
    """Return the smallest share of the blocks that must be recomputed, by the estimate, for an update to fit."""
    config = spec.config
    agent = spec.build_agent()
    model = MemoryModel(agent, prompt_tokens=agent.policy.prompts(spec.instructions).shape[1])
    reserved = 0.0
    if device.type == "cuda":
        reserved = reserved_while_updating(config, scenes_gpu_bytes(config, spec.suite, len(spec.tasks)))
    return model.recomputed_share(config.learner, device_memory(config, device), reserved)
