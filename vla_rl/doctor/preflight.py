"""The checks that `train` makes before any long work. `doctor` makes them too."""

import os
import shutil
import warnings
from pathlib import Path

import torch

from vla_rl.checkpoint.saves import check_base, saved_iteration
from vla_rl.cluster.launch import check_resources
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.evaluation.protocols import check_settings
from vla_rl.learner.algorithm import AlgorithmSettings
from vla_rl.learner.registry import make_algorithm
from vla_rl.learner.sharding import check_tensor_parallel
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.registry import from_scratch_family
from vla_rl.reporting.trackers import check_trackers
from vla_rl.rewards.function import RewardFunction
from vla_rl.rewards.model import read_reward_model_config
from vla_rl.run_spec import RunSpec
from vla_rl.sim.protocol import Suite
from vla_rl.sim.rendering.opengl import choose_backend


def check_run(config: Config, suite: Suite, tasks: list[int], run: Path) -> None:
    """Find what can be found in seconds, before anything is written."""
    check_resources(ClusterSettings.from_config(config))
    check_recipe(config, suite)
    agent = check_policy(config, suite, tasks, run)
    if agent and saved_iteration(run) < config.run.iterations:
        check_disk(run, sum(save_bytes(agent)))


def check_recipe(config: Config, suite: Suite) -> None:
    """Check what does not depend on the checkpoint. This imports the user's own code."""
    choose_backend()
    check_settings(config.eval, suite)
    check_trackers(config.log)
    algorithm = make_algorithm(AlgorithmSettings.from_config(config))
    if config.reward.function:
        RewardFunction(config.reward)
    if config.reward.model:
        read_reward_model_config(Path(config.reward.model))
    if config.critic.path:
        Checkpoint.trainable(config.critic.path)
    for warning in algorithm.warnings():
        warnings.warn(warning, stacklevel=1)


def check_policy(config: Config, suite: Suite, tasks: list[int], run: Path) -> Agent | None:
    """Return the agent on the meta device, or None if the run has first to imitate the expert."""
    if config.policy.path is None:
        family = from_scratch_family(config.policy)
        if family is None:
            raise UserError(
                f"This recipe needs a checkpoint of {config.policy.family}. Add policy.path=FOLDER, or a hub name."
            )
        suite.require_expert()
        with torch.device("meta"):
            family.create(config.compact, suite.robot, [], None).check_robot(suite.name, suite.robot)
        return None
    spec = RunSpec(config, Checkpoint.trainable(config.policy.path), suite, tasks)
    agent = spec.build_agent()
    agent.policy.check_robot(suite.name, suite.robot)
    check_tensor_parallel(agent.policy, config.learner.tensor_parallel)
    check_base(run, spec.base.fingerprint())
    spec.open_reward_model(agent.policy)
    return agent


def save_bytes(agent: Agent) -> tuple[int, int]:
    """Of the merged model, at bfloat16's size; and of the rest of a save: Adam's three tensors and the adapter."""
    values = sum(parameter.numel() for parameter in agent.policy.parameters())
    return 2 * values, 4 * sum(parameter.nbytes for parameter in agent.trainable().values())


def existing_parent(folder: Path) -> Path:
    return next(path for path in (folder.resolve(), *folder.resolve().parents) if path.exists())


def check_disk(run: Path, needed: int) -> None:
    if not ((parent := existing_parent(run)).is_dir() and os.access(parent, os.W_OK)):
        raise UserError(f"Cannot write to {parent}. Set run.dir to another folder.")
    if (free := shutil.disk_usage(parent).free) < needed:
        raise UserError(
            f"The run needs {needed / 2**30:.3g} GiB in {parent}, and {free / 2**30:.3g} are free. "
            "Make room, or set run.dir to a folder on another disk."
        )
