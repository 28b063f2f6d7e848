"""A policy loss, CISPO's: the ratio is clipped as a fixed weight, so that every token keeps a gradient.

train-vla algo.loss=examples/loss.py:cispo run.dir=checkpoints/cispo
"""

from torch import Tensor

from vla_rl.config.schema import Algo
from vla_rl.learner.objective import Elements


def cispo(elements: Elements, algo: Algo) -> Tensor:
    """Return one loss for each element. The learner masks, weights and sums them."""
    ratio = elements.log_ratio.detach().exp()
    weight = ratio.clamp(1 - algo.clip_low, 1 + algo.clip_high)
    return -weight * elements.advantages * elements.logp
