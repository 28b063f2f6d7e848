"""A policy loss, CISPO's: the ratio is clipped as a fixed weight, so that every token keeps a gradient.

train-vla algo.loss=examples/loss.py:cispo run.dir=checkpoints/cispo
"""

from torch import Tensor

from vla_rl.config.schema import Algo
from vla_rl.learner.objective import Elements


def cispo(it: Elements, algo: Algo) -> Tensor:
    """One loss for each element. The learner masks, weights and sums them."""
    weight = it.log_ratio.detach().exp().clamp(1 - algo.clip_low, 1 + algo.clip_high)
    return -weight * it.advantages * it.logp
