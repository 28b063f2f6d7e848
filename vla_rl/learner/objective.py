"""The public home of `Elements`, which a user's policy loss is given."""

from vla_rl.learner.on_policy.objective import Elements

__all__ = ["Elements"]
