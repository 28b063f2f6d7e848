import numpy as np
import pytest
import torch

from vla_rl.policies.distributions import Gaussian, Laplace, Tokens


def rngs(*seeds):
    return [np.random.default_rng(seed) for seed in seeds]


def test_tokens_are_drawn_with_their_probabilities():
    logits = torch.tensor([-torch.inf, 1.0, 0.0, -torch.inf, 2.0, -torch.inf])
    drawn = Tokens(logits.expand(1, 40_000, 6), 2.0).sample(rngs(0))
    shares = torch.bincount(drawn[0], minlength=6) / 40_000
    torch.testing.assert_close(shares, (logits / 2).softmax(0), atol=0.01, rtol=0)
    assert shares[[0, 3, 5]].sum() == 0


def test_a_rows_draw_does_not_depend_on_its_batch():
    logits = torch.randn(3, 20, 9, generator=torch.Generator().manual_seed(0))
    assert torch.equal(Tokens(logits, 1.0).sample(rngs(5, 6, 7))[2], Tokens(logits[2:], 1.0).sample(rngs(7))[0])


def test_impossible_bins_leave_entropy_and_its_gradient_finite():
    logits = torch.tensor([[0.0, 1.0, -torch.inf]], requires_grad=True)
    entropy = Tokens(logits, 1.0).entropy()
    entropy.backward()
    assert entropy.item() == pytest.approx(0.5822, abs=1e-4)
    assert logits.grad.isfinite().all()


@pytest.mark.parametrize(
    ("ours", "stock"), [(Gaussian, torch.distributions.Normal), (Laplace, torch.distributions.Laplace)]
)
def test_continuous_distributions_agree_with_torch(ours, stock):
    mean, scale = torch.tensor([0.3, -1.0]).expand(1, 20_000, 2), torch.tensor([0.1, 0.7])
    law, expected = ours(mean, scale), stock(mean, scale)
    drawn = law.sample(rngs(0))
    torch.testing.assert_close(law.log_prob(drawn), expected.log_prob(drawn))
    torch.testing.assert_close(law.entropy(), expected.entropy())
    torch.testing.assert_close(drawn[0].std(0), expected.stddev[0, 0], rtol=0.03, atol=0)
    assert torch.equal(ours(mean, 0 * scale).sample(rngs(0)), mean)
