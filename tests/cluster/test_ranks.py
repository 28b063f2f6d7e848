"""Two ranks on Ray, against one rank without it."""

import os
import signal
from functools import partial
from pathlib import Path

import psutil
import pytest
import torch
from safetensors.torch import load_file

from tests.support import tiny
from tests.support.training import (
    assert_same_gradient,
    graded_reward,
    quiz_config,
    run_quiz,
    run_quizzes,
    save_gradients,
)
from vla_rl.checkpoint.run_folder import read_metrics
from vla_rl.cluster.launch import run_on_ranks
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.errors import UserError, WorkerError
from vla_rl.ranks import Ranks

TWO = load_config(None, ["learner.ranks=2", "run.device=cpu"])
# Odd counts and small micro-batches, so that the ranks have unequal shares and numbers of batches.
UNEVEN = {
    "rollout__episodes": 15,
    "algo__group_size": 5,
    "env__max_steps": 5,
    "learner__micro_batch": 4,
    "rollout__batch_size": 3,
}
GRPO = {"algo__name": "grpo", "algo__group_low": 0, "algo__group_high": 1, "algo__entropy_bonus": 0.01}
FULL = {
    "tune__vision": "frozen",
    "tune__language": "full",
    "tune__head": "full",
    "learner__activation_checkpointing": True,
}


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_two_ranks_give_one_ranks_gradient(checkpoints, tmp_path, device):
    if device == "cuda" and torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    configs = [
        quiz_config(checkpoints, kind, run__device=device, **UNEVEN | more)
        for kind in tiny.KINDS
        for more in ({}, GRPO | FULL)
    ]
    job = partial(save_gradients, configs, tmp_path)
    job(Ranks(), Silent())
    run_on_ranks(job, load_config(None, ["learner.ranks=2", f"run.device={device}"]), Silent())
    for alone, sharded in zip(torch.load(tmp_path / "1.pt"), torch.load(tmp_path / "2.pt"), strict=True):
        for (expected, metrics), (actual, sharded_metrics) in zip(alone, sharded, strict=True):
            assert_same_gradient(actual, expected, tolerance=1e-3)
            assert sharded_metrics == pytest.approx(metrics, abs=1e-3)


def test_two_ranks_resume_exactly_and_hand_over_to_one(checkpoints, tmp_path):
    def config(iterations, kind="oft-l1", **more):
        settings = UNEVEN | {"algo__critic_warmup": 1, "rollout__keep_iterations": 2, "learner__lr": 1e-4} | more
        return quiz_config(checkpoints, kind, run__iterations=iterations, **settings)

    jobs = [(config(3), "whole"), (config(1), "resumed"), (config(3), "resumed"), (config(2), "handed")]
    jobs += [(config(2, kind, policy__dtype="bfloat16", tune__head="full"), kind) for kind in ("oft-tokens", "pi05")]
    run_on_ranks(partial(run_quizzes, [(one, tmp_path / name) for one, name in jobs]), TWO, Silent())
    run_quiz(config(3), tmp_path / "handed", graded_reward)

    whole, resumed, handed = (
        load_file(tmp_path / name / "latest/state.safetensors") for name in ("whole", "resumed", "handed")
    )
    assert any(tensor.any() for key, tensor in whole.items() if key.startswith("weight/") and "lora_B" in key)
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    torch.testing.assert_close(handed, whole, atol=1e-5, rtol=1e-3)
    assert [read_metrics(tmp_path / kind)[-1]["optimizer_steps"] for kind in ("oft-tokens", "pi05")] == [2, 2]


def test_sockets_stay_on_loopback_and_a_ranks_error_reaches_the_user(tmp_path):
    driver = os.getpid()

    def job(ranks, display):
        ranks.gather(None)
        if not ranks.first:
            family = [psutil.Process(driver), *psutil.Process(driver).children(recursive=True)]
            ends = {
                end.ip
                for process in family
                for one in process.net_connections()
                for end in (one.laddr, one.raddr)
                if end
            }
            Path(tmp_path, "addresses").write_text(" ".join(ends))
            raise UserError("bad input on rank 1")
        ranks.gather(None)

    with pytest.raises(UserError, match="bad input on rank 1"):
        run_on_ranks(job, TWO, Silent())
    addresses = set((tmp_path / "addresses").read_text().split())
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
def test_a_killed_rank_ends_the_run_with_a_message():
    def job(ranks, display):
        if not ranks.first:
            os.kill(os.getpid(), signal.SIGKILL)
        ranks.gather(None)

    with pytest.raises(WorkerError, match=r"(?i)rank"):
        run_on_ranks(job, TWO, Silent())
