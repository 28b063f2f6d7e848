"""In bfloat16, rows are scored again only where that changes their ratios."""

import pytest
import torch

from tests.support.training import Collected, assert_same_gradient, quiz_config


@pytest.fixture
def collected(checkpoints, tmp_path):
    """Acting and training have batches of one shape, and there are more rows than a sample takes."""

    def collect(**settings):
        sizes = {"rollout__episodes": 32, "env__max_steps": 6, "rollout__batch_size": 16, "learner__micro_batch": 16}
        return Collected(quiz_config(checkpoints, "oft-tokens", policy__dtype="bfloat16", **sizes | settings), tmp_path)

    return collect


def add_old_logp(run):
    """Return how many rows that scored, and its metrics."""
    rows = []
    hook = run.agent.register_forward_pre_hook(lambda agent, arguments: rows.append(len(arguments[1])))
    metrics = run.algorithm.add_old_logp(run.buffer)
    hook.remove()
    return sum(rows), metrics


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_sample_tells_whether_all_rows_need_scoring(collected, device):
    run = collected(run__device=device, tune__vision="frozen", learner__reuse_vision=True)
    trained = run.data["executed"] > 0
    rescored = run.algorithm.runner.log_probs(run.buffer)

    rows, _ = add_old_logp(run)
    assert rows == 32 < trained.sum()
    torch.testing.assert_close(run.data["old_logp"][trained], rescored[trained], atol=1e-5, rtol=0)

    run.data["behaviour_logp"] = run.data["behaviour_logp"] - 1e-3  # as another kernel's rounding might
    _, metrics = add_old_logp(run)
    assert torch.equal(run.data["old_logp"], rescored)
    assert metrics["acting_ratio_error"] == pytest.approx(1e-3, rel=0.05)


def test_one_step_takes_its_ratios_from_its_own_pass(collected):
    run = collected(learner__minibatches=1)
    run.data["behaviour_logp"] -= 0.3
    rows, _ = add_old_logp(run)
    assert rows == 32
    own, metrics = run.gradient()
    assert metrics["ratio_error"] == 0

    run.algorithm.add_old_logp(run.buffer, may_use_own=False)
    assert torch.equal(run.data["old_logp"], run.algorithm.runner.log_probs(run.buffer))
    assert_same_gradient(own, run.gradient()[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "keys", [{"learner__epochs": 2}, {"rollout__keep_iterations": 2}, {"algo__loss": "kl_cov"}], ids=str
)
def test_one_minibatch_is_scored_first_if_its_ratios_are_needed_elsewhere(collected, keys):
    run = collected(learner__minibatches=1, **keys)
    run.data["behaviour_logp"] -= 0.3
    add_old_logp(run)
    assert torch.equal(run.data["old_logp"], run.algorithm.runner.log_probs(run.buffer))
