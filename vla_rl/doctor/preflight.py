"""The checks that `train` makes before any long work. `doctor` makes them too."""

import os
import shutil
import tempfile
import warnings
from pathlib import Path

import torch

from vla_rl.checkpoint.fork import Fork
from vla_rl.checkpoint.provenance import read_provenance
from vla_rl.checkpoint.saves import check_base
from vla_rl.cluster.resources import check_resources
from vla_rl.cluster.settings import ClusterSettings
from vla_rl.config.schema import Config
from vla_rl.data.recording.rollouts import DATASET_FOLDER
from vla_rl.data.recording.writer import check_folder
from vla_rl.doctor.disk_space import SaveSize, estimate_save_size, peak_save_bytes
from vla_rl.doctor.job_size import check_job_size
from vla_rl.errors import UserError
from vla_rl.evaluation.episode_log import LOG_FILE
from vla_rl.evaluation.folder import require_empty_or_evaluation
from vla_rl.evaluation.protocols import check_settings
from vla_rl.evaluation.validation import warn_of_ignored_eval_settings
from vla_rl.learner.algorithm import AlgorithmSettings
from vla_rl.learner.registry import make_algorithm
from vla_rl.learner.sharding import check_tensor_parallel
from vla_rl.model_files.save_info import warn_if_part_of_run
from vla_rl.policies.agent import Agent
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.registry import from_scratch_family
from vla_rl.reporting.html import check_report
from vla_rl.reporting.trackers import check_trackers
from vla_rl.rewards.function import RewardFunction
from vla_rl.rewards.model import read_reward_model_config
from vla_rl.run_inputs import find_start
from vla_rl.run_spec import RunSpec, spill_folder
from vla_rl.runtime.profiling import GIB
from vla_rl.sim.mixture import members_of
from vla_rl.sim.protocol import Suite, View
from vla_rl.sim.registry import evaluation_suite, is_real_robot
from vla_rl.sim.rendering.opengl import choose_backend

SAVES_FIX = "lower run.keep_saves, or set run.dir to a folder on another disk"


def check_robot_processes(config: Config, suite_name: str) -> None:
    """Refuse to spread real robots' episodes over processes. Call it before loading the suite, which waits for one."""
    if not is_real_robot(suite_name):
        return
    fixes = []
    if config.learner.ranks > 1:
        fixes.append("learner.ranks=1")
    if config.rollout.actors:
        fixes.append("rollout.actors=0")
    if config.cluster.address:
        fixes.append("cluster.address=null")
    if fixes:
        raise UserError(
            f"The robots of env.suite={suite_name} connect to this one process, which cannot share them with other "
            f"ranks, rollout actors or a cluster. Set {' '.join(fixes)}."
        )


def check_run(config: Config, suite: Suite, tasks: list[int], run: Path) -> None:
    """Find the mistakes that can be found in seconds, before anything is written."""
    check_resources(ClusterSettings.from_config(config))
    check_outputs(config, run)
    check_recipe(config, suite)
    agent = check_policy(config, suite, tasks, run)
    check_spill_folder(config)
    if agent:
        _check_room_for_saves(config, run, estimate_save_size(agent))


def check_outputs(config: Config, run: Path) -> None:
    """Refuse a run whose recording, report or evaluations would take the place of the user's own files."""
    if config.run.record:
        check_folder(run / DATASET_FOLDER)
    check_report(run)
    read_provenance(run)
    for stage in ("before", "after"):
        folder = run / "eval" / stage
        holds_several_suites = any(folder.glob(f"*/{LOG_FILE}"))
        if not holds_several_suites:
            require_empty_or_evaluation(folder)


def check_recipe(config: Config, suite: Suite) -> None:
    """Check what does not depend on the checkpoint. This imports the user's own code."""
    eval_suite = evaluation_suite(config, suite)
    if suite.uses_opengl or eval_suite.uses_opengl:
        choose_backend()
    for member in members_of(suite):
        check_settings(config.eval, member)
    check_job_size(config, suite)
    check_trackers(config.log)
    warn_of_ignored_eval_settings(config)
    algorithm = make_algorithm(AlgorithmSettings.from_config(config))
    algorithm.check_user_code()
    if config.reward.function:
        RewardFunction(config.reward)
    if config.reward.model:
        read_reward_model_config(Path(config.reward.model))
    if config.critic.path:
        warn_if_part_of_run(Checkpoint.trainable(config.critic.path).folder, "this run")
    for warning in algorithm.warnings():
        warnings.warn(warning, stacklevel=1)


def check_policy(config: Config, suite: Suite, tasks: list[int], run: Path) -> Agent | None:
    """Check the policy against the robot, the ranks, the run's saves and the reward model.

    Return the agent on the meta device, or None if the run must first make a policy by imitating the expert.
    """
    start = find_start(config, suite, tasks)
    fork = Fork.find(config, run, start.policy)
    base = fork.base if fork else start.policy
    if base is None and start.bare_view:
        _check_bare_model(config, start.bare_view, suite, tasks)
        return None
    if base is None:
        _check_new_policy(config, suite, tasks)
        return None
    spec = RunSpec(config, base, suite, tasks)
    agent = spec.build_agent()
    if fork:
        fork.check_agent(agent, config)
    agent.policy.check_robot(suite.name, suite.robot)
    spec.statistics.other_policies(agent.policy)  # which refuses a suite that it has no statistics for
    check_tensor_parallel(agent.policy, config.learner.tensor_parallel)
    check_base(run, spec.base.fingerprint())
    spec.open_reward_model(agent.policy)
    warn_if_part_of_run(spec.base.folder, "this run or its adapter")
    return agent


def _check_bare_model(config: Config, view: View, suite: Suite, tasks: list[int]) -> None:
    if not suite.capabilities.expert:
        raise UserError(
            f"{config.policy.path} cannot act yet, and {suite.name} has no scripted expert for it to imitate. "
            "Train it on demonstrations with `vla-rl sft` first."
        )
    if config.demos.source == "policy":
        raise UserError(f"{config.policy.path} cannot act yet, so it cannot demonstrate. Unset demos.source.")
    suite.require_expert(tasks)
    view.check(suite.robot)


def _check_new_policy(config: Config, suite: Suite, tasks: list[int]) -> None:
    family = from_scratch_family(config.policy)
    if family is None:
        raise UserError(
            f"This recipe needs a checkpoint of {config.policy.family}. Add policy.path=FOLDER, or a hub name."
        )
    suite.require_expert(tasks)
    options = config.policy.parse_options(family.options, "policy.*")
    with torch.device("meta"):
        policy = family.create(config.compact, options, suite.robot, [], None)
        policy.check_robot(suite.name, suite.robot)
    make_algorithm(AlgorithmSettings.from_config(config)).check_policy(policy)


def existing_parent(folder: Path) -> Path:
    """Return the folder if it exists, or else its nearest ancestor that does."""
    folder = folder.resolve()
    return next(path for path in (folder, *folder.parents) if path.exists())


def _check_room_for_saves(config: Config, run: Path, save_size: SaveSize) -> None:
    needed_bytes = peak_save_bytes(config.run, run, save_size, config.eval.every)
    if needed_bytes:
        check_disk(run / "saves", needed_bytes)  # which may be a link to another disk


def check_disk(run: Path, needed_bytes: int, fix: str = SAVES_FIX) -> None:
    """Refuse a run whose folder cannot be written, or whose disk has too little room."""
    parent = existing_parent(run)
    if not parent.is_dir() or not os.access(parent, os.W_OK):
        raise UserError(f"Cannot write to {parent}. Set run.dir to another folder.")
    free_bytes = shutil.disk_usage(parent).free
    if free_bytes < needed_bytes:
        raise UserError(
            f"The run needs {needed_bytes / GIB:.3g} GiB in {parent}, and {free_bytes / GIB:.3g} are free. "
            f"Make room, {fix}."
        )


def check_spill_folder(config: Config) -> None:
    """Refuse a `rollout.spill_dir` that cannot be made or written. A cluster's is on its nodes, and not here."""
    if config.cluster.address:
        return
    folder = spill_folder(config)
    try:
        with tempfile.TemporaryFile(dir=existing_parent(folder)):
            pass
    except (OSError, RuntimeError) as error:  # pathlib raises the second for a loop of links
        cause = error.strerror if isinstance(error, OSError) else "it is a loop of links"
        raise UserError(
            f"Cannot keep the buffer in {folder}: {cause}. Set rollout.spill_dir to a local folder."
        ) from None
