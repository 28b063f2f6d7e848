"""Tests that start clusters of their own."""

import os
import signal

import pytest
import torch
from safetensors.torch import load_file

from tests.support import words
from tests.support.training import (
    FULL,
    GRPO,
    assert_one_ranks_gradient,
    open_cluster,
    quiz_config,
    reproducible_metrics,
)
from vla_rl import UserError
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.errors import WorkerError


@pytest.mark.slow
def test_four_ranks_in_two_dimensions_give_one_ranks_gradient(checkpoints, tmp_path):
    cases = [
        (kind, more, {"learner__ranks": 4, f"learner__{axis}": 2})
        for axis in ("replicas", "tensor_parallel")
        for kind, more in (("compact", {}), ("oft-tokens", {}), ("pi05", GRPO | FULL))
    ]
    with open_cluster(load_config(None, ["learner.ranks=4", "run.device=cpu"])) as cluster:
        assert_one_ranks_gradient(checkpoints, tmp_path, cluster, cases)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_one_rank_offloads_without_ray(checkpoints, tmp_path, device):
    offload = {"learner__offload": True}
    with open_cluster(quiz_config(checkpoints, "compact", run__device=device, **offload)) as cluster:
        cases = [("oft-l1", {}, offload), ("pi05", GRPO | FULL, offload)]
        assert_one_ranks_gradient(checkpoints, tmp_path, cluster, cases, device)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
def test_two_gpus_give_one_gpus_gradient(checkpoints, tmp_path):
    layouts = ({}, {"learner__ranks": 2, "learner__tensor_parallel": 2})
    cases = [(kind, {}, layout) for kind in ("openvla", "oft-l1", "pi05") for layout in layouts]
    with open_cluster(load_config(None, ["learner.ranks=2", "run.device=cuda"])) as cluster:
        assert_one_ranks_gradient(checkpoints, tmp_path, cluster, cases, "cuda")


@pytest.mark.slow
def test_a_rank_that_keeps_dying_ends_the_run():
    def job(ranks, display):
        if not ranks.is_main:
            os.kill(os.getpid(), signal.SIGKILL)
        ranks.barrier()

    config = load_config(None, words(learner__ranks=2, run__device="cpu", faults__rank_restarts=1))
    with (
        pytest.warns(UserWarning, match="1 of 1"),
        pytest.raises(WorkerError, match="restarted 1 times"),
        open_cluster(config) as cluster,
    ):
        cluster.run(job, Silent())


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"learner__ranks": 3, "learner__tensor_parallel": 2}, "multiple of replicas"),
        ({"rollout__staleness": 1}, "Set rollout.actors"),
        ({"cluster__address": "local"}, "HOST:PORT"),
        ({"cluster__address": "127.0.0.1:1"}, "No Ray cluster answers"),
        ({"cluster__simulators": "cpu_nodes"}, "Set cluster.address"),
    ],
)
def test_impossible_settings_are_refused(settings, message):
    with pytest.raises(UserError, match=message), open_cluster(load_config(None, words(**settings))):
        pass


def test_a_split_that_does_not_divide_the_heads_is_refused(checkpoints, cli, tmp_path):
    settings = {"policy__family": "openvla", "policy__stats_key": "quiz", "learner__tensor_parallel": 4}
    printed = cli(
        "train",
        policy__path=checkpoints / "tokens",
        learner__ranks=4,
        run__dir=tmp_path,
        run__device="cpu",
        status=2,
        **settings,
    )
    assert "has to divide 2" in printed


@pytest.mark.slow
def test_supervised_training_and_every_reward_are_the_same_on_two_ranks(checkpoints, quickstart, cli, tmp_path):
    alone = tmp_path / "one rank"
    sharded = tmp_path / "two ranks"
    start = {"policy__path": quickstart / "base", "sft__steps": 4, "sft__batch_size": 6, "sft__lr": 1e-4}
    labelled = {"demos__source": "policy", "demos__keep": "all", "demos__episodes": 6}
    cli("collect", "quickstart", "--out", tmp_path / "rollouts", **start | labelled)

    rl = {"reward__model": alone / "reward", "critic__separate": True, "prime__weight": 1, "prime__update": "before"}
    rl |= {"algo__kl_weight": 0.1, "algo__critic_warmup": 0, "run__iterations": 1, "rollout__episodes": 9}
    for ranks, out in ((1, alone), (2, sharded)):
        common = start | {"learner__ranks": ranks, "eval__episodes": 1, "eval__videos": 0, "learner__lr": 1e-4}
        cli("sft", quickstart / "demos", "--out", out / "sft", **common)
        cli("train-reward", tmp_path / "rollouts", "--out", out / "reward", **common)
        cli("train", run__dir=out / "run", **common | rl)

    for file in ("sft/adapter/adapter_model.safetensors", "reward/reward_model.safetensors"):
        torch.testing.assert_close(load_file(alone / file), load_file(sharded / file), atol=2e-5, rtol=0)
    (expected,) = reproducible_metrics(alone / "run")
    (actual,) = reproducible_metrics(sharded / "run")
    assert actual == pytest.approx(expected, rel=0.02, abs=1e-3)
