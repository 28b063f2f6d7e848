import pytest
import torch

from tests.support.training import Collected, assert_same_gradient, quiz_config
from vla_rl import UserError
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.policies.compact.policy import CompactPolicy


@pytest.fixture
def room_for(monkeypatch):
    """Return a function that sets the most rows that fit in memory.

    A backward pass over more rows asks the allocator for too much, after the head has its gradient.
    """
    score = CompactPolicy.score

    def set_limit(rows):
        def score_within_limit(policy, inputs, choice, temperature):
            decision = score(policy, inputs, choice, temperature)
            if len(choice) > rows and decision.features.requires_grad:
                decision.features.register_hook(lambda gradient: torch.empty(2**50, device=gradient.device))
            return decision

        monkeypatch.setattr(CompactPolicy, "score", score_within_limit)

    return set_limit


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_out_of_memory_halves_the_micro_batch_and_keeps_the_gradient(checkpoints, tmp_path, room_for, device):
    def update():
        settings = {"env__max_steps": 5, "learner__minibatches": 1, "learner__micro_batch": 32, "run__device": device}
        run = Collected(quiz_config(checkpoints, "compact", **settings), tmp_path)
        run.update(1)
        return run.algorithm.optimizers["policy"].export(prefix="exp_avg/"), run.algorithm.runner.micro_batch

    expected, _ = update()
    room_for(9)
    with pytest.warns(UserWarning, match="Out of memory"):
        actual, size = update()
    assert size == 8
    assert_same_gradient(actual, expected, tolerance=1e-4 if device == "cpu" else 1e-2)  # cuDNN convolves in TF32
    room_for(0)
    with pytest.warns(UserWarning), pytest.raises(UserError, match=r"even with learner\.micro_batch=1"):
        update()


def test_a_sharded_learner_starts_again_with_half(checkpoints, cli, tmp_path, room_for):
    room_for(4)
    settings = {"rollout__episodes": 8, "env__max_steps": 8, "eval__episodes": 1, "eval__videos": 0, "env__tasks": 0}
    settings |= {"learner__offload": True, "learner__micro_batch": 8, "run__iterations": 3, "run__save_every": 1}
    with pytest.warns(UserWarning, match="micro_batch=4"):
        printed = cli("train", policy__path=checkpoints / "compact", run__dir=tmp_path / "run", **settings)
    assert "Resuming after iteration 2" in printed  # the critic's warmup needed less
    assert [line["iteration"] for line in read_metrics(tmp_path / "run")] == [1, 2, 3]
