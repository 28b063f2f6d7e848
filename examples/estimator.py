"""An advantage estimator: each attempt's rank within its group, which no outlying reward can distort.

train-vla algo.name=examples/estimator.py:by_rank run.dir=checkpoints/by_rank
"""

from torch import Tensor

from vla_rl.config.schema import Algo
from vla_rl.learner.targets import Rewards


def by_rank(rewards: Rewards, algo: Algo) -> Tensor:
    """Return each episode's advantage: the share of its group that it beat, less the share that beat it."""
    totals = rewards.totals.view(-1, algo.group_size)  # [groups, episodes]
    differences = totals[:, :, None] - totals[:, None, :]  # [groups, episode, other episode]
    return differences.sign().mean(dim=2).flatten()
