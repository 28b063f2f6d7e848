"""`learner.chunk_share`: training on some of the chunks, with the whole minibatch's gradient in expectation."""

import math

import numpy as np
import pytest
import torch

from tests.support.training import GRPO, Collected, assert_same_gradient, quiz_config
from vla_rl.algorithms.subsampling import inclusion_probabilities, systematic_sample
from vla_rl.learner.on_policy.objective import draw_by_advantage

OFFSETS = (np.arange(2000) + 0.5) / 2000  # all draws, evenly


@pytest.mark.parametrize("count", [1, 3, 6, 7])
@pytest.mark.parametrize("priorities", [[0.0] * 7, [0, 0.1, 1, 1, 2, 40, 900]])
def test_each_row_is_drawn_with_its_probability(priorities, count):
    probabilities = inclusion_probabilities(torch.tensor(priorities), count)
    assert (probabilities > 0).all()
    assert (probabilities.diff() >= 0).all()
    draws = torch.stack([systematic_sample(probabilities, offset) for offset in OFFSETS])
    assert draws.shape[1] == count
    frequencies = draws.flatten().bincount(minlength=7) / len(OFFSETS)
    torch.testing.assert_close(frequencies, probabilities.float(), atol=1e-3, rtol=0)


def test_a_larger_advantage_is_drawn_more_often():
    probabilities = inclusion_probabilities(torch.tensor([0.0, 0, 1, 3]), count=1)
    torch.testing.assert_close(probabilities.float(), torch.tensor([0.05, 0.05, 0.25, 0.65]))


class FixedOffset:
    def __init__(self, offset):
        self.random = lambda: offset


@pytest.mark.parametrize("settings", [{"algo__entropy_bonus": 0.1}, GRPO], ids=["ppo", "grpo"])
def test_the_mean_gradient_over_all_draws_is_the_whole_minibatchs(checkpoints, tmp_path, monkeypatch, settings):
    whole = Collected(quiz_config(checkpoints, "compact", **settings), tmp_path)
    expected, _ = whole.gradient()
    drawing = Collected(quiz_config(checkpoints, "compact", learner__chunk_share=0.4, **settings), tmp_path)
    row_counts = []
    score = drawing.algorithm.runner.score
    monkeypatch.setattr(
        drawing.algorithm.runner, "score", lambda batch, *rest: row_counts.append(len(batch)) or score(batch, *rest)
    )

    gradients = []
    for offset in OFFSETS[10::20]:
        monkeypatch.setattr(
            "vla_rl.learner.on_policy.update.draw_by_advantage",
            lambda *arguments, offset=offset: draw_by_advantage(*arguments[:-1], FixedOffset(offset)),
        )
        gradients.append(drawing.gradient()[0])
    mean = {name: torch.stack([gradient[name] for gradient in gradients]).mean(0) for name in expected}
    assert_same_gradient(mean, expected, tolerance=0.03)  # the offsets are 0.01 apart
    with pytest.raises(AssertionError):
        assert_same_gradient(gradients[0], expected, tolerance=0.03)
    assert sum(row_counts) == len(gradients) * math.ceil(0.4 * whole.data["executed"].count_nonzero())
