import pytest
import torch
from torch.utils.checkpoint import checkpoint

from tests.support.training import Collected, assert_same_gradient, quiz_config, quiz_spec
from vla_rl import UserError
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.config.recipes import load_config
from vla_rl.learner.memory import with_less_memory
from vla_rl.learner.memory_estimate import MemoryModel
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


def recomputed_blocks(agent):
    return sum(getattr(block.forward, "func", None) is checkpoint for block in agent.policy.blocks())


@pytest.mark.slow
def test_auto_recomputes_only_as_far_as_memory_needs(checkpoints, tmp_path):
    def run(**settings):
        config = quiz_config(checkpoints, "oft-tokens", learner__micro_batch=4096, **settings)
        return config, Collected(config, tmp_path)

    config, plain = run()
    model = MemoryModel(quiz_spec(config).build_agent(), prompt_tokens=plain.data["prompt"].shape[2])
    half_gib = model.updating(config.learner, recomputed_share=0.5) / 0.9 / 2**30

    counts = []
    for gib in (20, half_gib * 1.001, 1e-3):
        _, auto = run(learner__activation_checkpointing="auto", run__gpu_memory_gib=gib)
        counts.append(recomputed_blocks(auto.agent))
        assert_same_gradient(auto.gradient()[0], plain.gradient()[0])
    assert counts == [0, 3, 5]


@pytest.mark.slow
def test_auto_recomputes_more_before_it_halves_the_micro_batch(checkpoints, tmp_path, room_for):
    config = quiz_config(checkpoints, "compact", learner__activation_checkpointing="auto", learner__micro_batch=8)
    run = Collected(config, tmp_path)
    assert recomputed_blocks(run.agent) == 0
    room_for(4)
    with pytest.warns(UserWarning) as warned:
        run.update(1)
    assert [str(warning.message).split()[-1] for warning in warned] == [
        "learner.activation_checkpointing=true.",
        "learner.micro_batch=4.",
    ]
    assert recomputed_blocks(run.agent) == len(run.agent.policy.blocks())


@pytest.mark.parametrize("value", ["sometimes", "1.5", "-1"])
def test_a_wrong_share_of_recomputation_is_refused(value):
    with pytest.raises(UserError, match=r"^[^\n]*true, false, auto or a share from 0 to 1[^\n]*$"):
        load_config(None, [f"learner.activation_checkpointing={value}"])


def test_sharded_ranks_recompute_everything_before_they_halve():
    config = load_config(None, ["learner.activation_checkpointing=auto", "learner.micro_batch=8"])
    with pytest.warns(UserWarning, match="Out of memory"):
        first = with_less_memory(config).learner
        second = with_less_memory(with_less_memory(config)).learner
    assert (first.activation_checkpointing, first.micro_batch, second.micro_batch) == (True, 8, 4)
