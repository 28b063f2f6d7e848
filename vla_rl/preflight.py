"""The checks that `train` makes before any long work. `doctor` makes them too."""

import os
import shutil
import warnings
from pathlib import Path

from vla_rl.checkpoint.saves import check_base, saved_iteration
from vla_rl.cluster.launch import check_resources
from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.evaluation.protocols import check_settings
from vla_rl.learner.objective import Objective
from vla_rl.learner.sharding import check_split
from vla_rl.learner.targets import find_estimator
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.source import refuse_options
from vla_rl.policies.tuning import make_agent
from vla_rl.rewards import success_reward
from vla_rl.rewards.function import UserFunction
from vla_rl.rewards.model import read_settings
from vla_rl.rewards.outcomes import Outcomes
from vla_rl.rollout.rollouts import Plan
from vla_rl.sim.protocol import Suite
from vla_rl.sim.rendering import choose_backend
from vla_rl.watching.trackers import check_trackers


def check_run(config: Config, suite: Suite, tasks: list[int], run: Path) -> None:
    """Find what can be found in seconds, before anything is written."""
    check_resources(config)
    check_recipe(config, suite)
    agent = check_policy(config, suite, tasks, run)
    if agent and saved_iteration(run) < config.run.iterations:
        check_disk(run, sum(save_bytes(agent)))


def check_recipe(config: Config, suite: Suite) -> None:
    choose_backend()
    check_settings(config, suite)
    check_trackers(config)
    Objective(config.algo, stale=False)  # these three import the user's own code
    if config.algo.grouped:
        find_estimator(config.algo)
    if config.reward.function:
        UserFunction(config.reward)
    if config.reward.model:
        read_settings(Path(config.reward.model))
    if config.critic.path:
        Checkpoint.trainable(config.critic.path)
    if config.algo.loss == "gpg" and config.learner.epochs * config.learner.minibatches > 1:
        warnings.warn(
            "algo.loss=gpg has no ratio, and further steps on the same episodes can ruin the policy. "
            "Set learner.epochs=1 learner.minibatches=1.",
            stacklevel=1,
        )


def check_policy(config: Config, suite: Suite, tasks: list[int], run: Path) -> Agent | None:
    """Returns the agent with its weights unread, or None if the run has first to imitate the expert."""
    if config.policy.path is None:
        if config.policy.family not in (None, "compact"):
            raise UserError(
                f"This recipe needs a checkpoint of {config.policy.family}. Add policy.path=FOLDER, or a hub name."
            )
        refuse_options(config.policy, "a new compact policy")
        suite.expert()
        return None
    plan = Plan(config, Checkpoint.trainable(config.policy.path), suite, tasks)
    policy = plan.policy()
    policy.check_fits(suite.name, suite.action_size, suite.state_size)
    check_split(policy, config.learner.tensor_parallel)
    check_base(run, plan.base.fingerprint())
    Outcomes(plan, policy, success_reward)
    return make_agent(policy, config, plan.critic())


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
