"""The public home of `Rewards`, which a user's advantage estimator is given."""

from vla_rl.learner.on_policy.targets import Rewards

__all__ = ["Rewards"]
