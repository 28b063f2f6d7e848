"""Scoring the newest rows again with the learner's pass, to see whether it rounds as acting did."""

import math

from torch import Tensor

from vla_rl.learner.micro_batch import MicroBatchRunner
from vla_rl.rollout.buffer import Minibatch, ReplayBuffer
from vla_rl.runtime.ranks import Ranks

MIN_SAMPLE_ROWS = 32
FLOAT32_RATIO_ERROR = 1e-5  # what float32 alone can differ by; one other rounding in bfloat16 gives far more


def draw_sample(runner: MicroBatchRunner, rows: Minibatch, ranks: Ranks) -> Minibatch | None:
    """Return enough of the shuffled `rows` to tell, in whole passes, or None if that would be all of them."""
    pass_rows = max(runner.pass_sizes(rows).values()) * ranks.world_size
    size = math.ceil(MIN_SAMPLE_ROWS / pass_rows) * pass_rows
    return rows.first(size) if len(rows.all_rows) > size else None


def rescore(
    runner: MicroBatchRunner, buffer: ReplayBuffer, rows: Minibatch | None, ranks: Ranks
) -> tuple[Tensor, float]:
    """Return a column of the rows' log-probabilities, and how far from 1 a ratio to acting's is at most."""
    logp = runner.score_rows(buffer, rows)
    if rows is None:
        return logp, 0.0
    storage = buffer.newest
    scored = storage.index(rows.rows["episode"], rows.rows["chunk"])
    errors = (logp[scored] - storage.data["behaviour_logp"][scored]).expm1().abs()
    largest = errors.max().item() if len(errors) else 0.0
    return logp, max(ranks.all_gather(largest))
