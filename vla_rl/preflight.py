"""The checks that `train` makes before any long work."""

from pathlib import Path

from vla_rl.checkpoint.saves import check_base
from vla_rl.cluster.launch import check_resources
from vla_rl.config.schema import Config
from vla_rl.demos.supervised import check_batch
from vla_rl.errors import UserError
from vla_rl.evaluation.protocols import check_settings
from vla_rl.learner.objective import Objective
from vla_rl.learner.sharding import check_split
from vla_rl.learner.targets import find_estimator
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.source import refuse_options
from vla_rl.rewards import success_reward
from vla_rl.rewards.function import UserFunction
from vla_rl.rewards.outcomes import Outcomes
from vla_rl.rollout.rollouts import Plan
from vla_rl.sim.protocol import Suite
from vla_rl.sim.rendering import choose_backend


def check_run(config: Config, suite: Suite, tasks: list[int], run: Path) -> None:
    """Find what can be found in seconds, before anything is written."""
    check_resources(config)
    choose_backend()
    check_settings(config, suite)
    Objective(config.algo, stale=False)  # these three import the user's own code
    if config.algo.grouped:
        find_estimator(config.algo)
    if config.reward.function:
        UserFunction(config.reward)
    if config.policy.path:
        plan = Plan(config, Checkpoint.trainable(config.policy.path), suite, tasks)
        policy = plan.policy()
        policy.check_fits(suite.name, suite.action_size, suite.state_size)
        policy.truncate(config.rollout.top_k, config.rollout.top_p)
        check_split(policy, config.learner.tensor_parallel)
        check_base(run, plan.base.fingerprint())
        plan.critic()
        Outcomes(plan, policy, success_reward)
    elif config.policy.family not in (None, "compact"):
        raise UserError(
            f"This recipe needs a checkpoint of {config.policy.family}. Add policy.path=FOLDER, or a hub name."
        )
    else:
        refuse_options(config.policy, "a new compact policy")
        check_batch(config)
        suite.expert()
