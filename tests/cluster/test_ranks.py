"""Two ranks on Ray, against one rank without it."""

import math
import os
from functools import partial
from pathlib import Path
from unittest import mock

import psutil
import pytest
import torch

from tests.support import tiny
from tests.support.quiz import QuizSuite
from tests.support.training import (
    FULL,
    GRPO,
    UNEVEN,
    assert_one_ranks_gradient,
    graded_reward,
    open_cluster,
    quiz_config,
    quiz_spec,
    run_quiz,
    run_quizzes,
    saved_state,
)
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.errors import UserError, WorkerError
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.model_files.tensor_files import SafetensorsFile
from vla_rl.policies.loading import Checkpoint
from vla_rl.trainer import Trainer

TWO = load_config(None, ["learner.ranks=2", "run.device=cpu"])


@pytest.fixture(scope="module")
def two():
    with open_cluster(TWO) as cluster:
        yield cluster


def test_two_ranks_give_one_ranks_gradient(checkpoints, tmp_path, two):
    split = {"learner__ranks": 2, "learner__tensor_parallel": 2}
    cases = [(kind, more, {}) for kind in ("compact", "oft-l1", "pi05-noise") for more in ({}, GRPO | FULL)]
    cases += [("compact", {}, split), ("openvla", {}, split), ("pi0", GRPO | FULL, split)]
    cases += [
        ("compact", {}, {"learner__ranks": 2, "learner__replicas": 2}),
        ("compact", {}, {"learner__offload": True}),
    ]
    assert_one_ranks_gradient(checkpoints, tmp_path, two, cases)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, {"learner__ranks": 2, "learner__tensor_parallel": 2}], ids=["fsdp", "tp"])
def test_every_kind_of_policy_shards(checkpoints, tmp_path, two, layout):
    cases = [(kind, more, layout) for kind in tiny.KINDS for more in ({}, GRPO | FULL)]
    assert_one_ranks_gradient(checkpoints, tmp_path, two, cases)


def test_each_rank_reads_only_its_share(checkpoints, tmp_path, two):
    def job(ranks, display):
        for layout in ({}, {"learner__ranks": 2, "learner__tensor_parallel": 2}):
            config = quiz_config(checkpoints, "oft-tokens", **layout)
            read = {}

            def counting(file, name, box=(), real=SafetensorsFile.read, read=read):
                read[name] = (part := real(file, name, box)).numel() / math.prod(file.specs[name].shape)
                return part

            with mock.patch.object(SafetensorsFile, "read", counting):
                Trainer(quiz_spec(config), tmp_path, ranks)
            shares = ranks.all_gather(read)
            names = [name for name in read if not layout or "_proj." in name]
            assert len(names) > 10
            assert all(shares[0][name] + shares[1][name] == 1 for name in names)
            assert read["language_model.model.layers.0.mlp.down_proj.weight"] == 0.5

    two.run(job, Silent())


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_hand_over_to_one(checkpoints, tmp_path, two):
    def config(iterations, kind="oft-l1", **more):
        settings = UNEVEN | {"algo__critic_warmup": 1, "rollout__keep_iterations": 2, "learner__lr": 1e-4} | more
        return quiz_config(checkpoints, kind, run__iterations=iterations, **settings)

    split = {"learner__ranks": 2, "learner__tensor_parallel": 2}
    run_quiz(config(1), tmp_path / "handed", graded_reward)  # from inside the critic warmup: one rank, two, and one
    jobs = [(config(3), "whole"), (config(1), "resumed"), (config(3), "resumed"), (config(2, **split), "handed")]
    jobs += [(config(2, kind, policy__dtype="bfloat16", tune__head="full"), kind) for kind in ("oft-tokens", "pi05")]
    two.run(partial(run_quizzes, [(one, tmp_path / name) for one, name in jobs]), Silent())
    run_quiz(config(3), tmp_path / "handed", graded_reward)

    whole, resumed, handed = (saved_state(tmp_path / name) for name in ("whole", "resumed", "handed"))
    assert any(tensor.any() for key, tensor in whole.items() if key.startswith("weight/") and "lora_B" in key)
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    torch.testing.assert_close(handed, whole, atol=1e-5, rtol=1e-3)
    assert [read_metrics(tmp_path / kind)[-1]["optimizer_steps"] for kind in ("oft-tokens", "pi05")] == [2, 2]


def test_two_ranks_evaluate_as_one_does(checkpoints, tmp_path, two):
    config = quiz_config(checkpoints, "compact", eval__episodes=7, eval__videos=0, eval__temperature=1)
    evaluation = Evaluation(EvalSettings.from_config(config), QuizSuite(), Checkpoint.find(config.policy.path))
    shared = evaluation.run(tmp_path / "two", Silent(), launch=two.run)
    assert shared["records"] == evaluation.run(tmp_path / "one", Silent())["records"]
    assert 0 < shared["successes"] < 14


def test_sockets_stay_on_loopback_and_a_ranks_error_reaches_the_user(tmp_path, two):
    driver = os.getpid()

    def job(ranks, display):
        ranks.all_gather(None)
        if not ranks.is_main:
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
        ranks.all_gather(None)

    with pytest.raises(UserError, match="bad input on rank 1"):
        two.run(job, Silent())
    addresses = set((tmp_path / "addresses").read_text().split())
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
def test_a_ranks_own_traceback_reaches_the_user(two):
    def job(ranks, display):
        ranks.all_gather({0: 0}[ranks.rank])

    with pytest.raises(WorkerError, match=r"(?s)Rank 1 failed.*in job.*KeyError: 1"):
        two.run(job, Silent())
