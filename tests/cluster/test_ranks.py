"""Two ranks on Ray, against one rank without it."""

import math
import os
from contextlib import suppress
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
    Collected,
    Collectives,
    assert_one_ranks_gradient,
    assert_same_gradient,
    graded_reward,
    open_cluster,
    quiz_config,
    quiz_spec,
    run_quiz,
    run_quizzes,
    saved_state,
)
from vla_rl.checkpoint.checksums import find_damage
from vla_rl.checkpoint.manager import CheckpointManager
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.checkpoint.remote import Remote
from vla_rl.config.recipes import load_config
from vla_rl.display import Silent
from vla_rl.errors import UserError, WorkerError
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.model_files.checksums import checksum_folder
from vla_rl.model_files.save_info import read_save_info
from vla_rl.model_files.tensor_files import SafetensorsFile
from vla_rl.policies.loading import Checkpoint
from vla_rl.runtime.ranks import run_alone
from vla_rl.trainer import Trainer

TENSOR_PARALLEL = {"learner__ranks": 2, "learner__tensor_parallel": 2}
REPLICAS = {"learner__ranks": 2, "learner__replicas": 2}


@pytest.fixture(scope="module")
def two_ranks():
    with open_cluster(load_config(None, ["learner.ranks=2", "run.device=cpu"])) as cluster:
        yield cluster


def test_two_ranks_give_one_ranks_gradient(checkpoints, tmp_path, two_ranks):
    cases = [
        ("compact", {}, {}),
        ("oft-l1", GRPO | FULL, {}),
        ("pi05-noise", {}, {}),
        ("openvla", {}, TENSOR_PARALLEL),
        ("compact", GRPO | FULL, TENSOR_PARALLEL),
        ("compact", {}, REPLICAS),
        ("compact", {"learner__chunk_share": 0.4}, {}),
        ("compact", {}, {"learner__offload": True}),
    ]
    assert_one_ranks_gradient(checkpoints, tmp_path, two_ranks, cases)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, TENSOR_PARALLEL], ids=["fsdp", "tp"])
def test_every_kind_of_policy_shards(checkpoints, tmp_path, two_ranks, layout):
    cases = [(kind, more, layout) for kind in tiny.KINDS for more in ({}, GRPO | FULL)]
    assert_one_ranks_gradient(checkpoints, tmp_path, two_ranks, cases)


@pytest.mark.slow
@pytest.mark.parametrize("layout", [{}, TENSOR_PARALLEL, REPLICAS], ids=["fsdp", "tp", "replicas"])
def test_rows_move_between_ranks_with_their_stored_prefix(checkpoints, tmp_path, two_ranks, layout):
    """The last budget holds each episode's first chunk alone. GRPO's bounds leave the ranks unequal shares."""
    head = {"tune__vision": "frozen", "tune__language": "frozen", "tune__head": "full"}
    reusing = {"learner__reuse_vision": True} | layout
    cases = [
        ("pi0", head, reusing),
        ("oft-film", {"tune__vision": "frozen"} | GRPO, reusing),
        ("smolvla", head, reusing),
        ("vlm-keypoints", head, reusing),
        ("pi05", head, reusing | {"learner__reuse_gib": 8 * 5000 / 2**30}),
    ]
    assert_one_ranks_gradient(checkpoints, tmp_path, two_ranks, cases)


@pytest.mark.slow
@pytest.mark.parametrize("kind", ["oft-film", "pi05"])
def test_gathering_in_bfloat16_keeps_the_gradient(checkpoints, tmp_path, two_ranks, kind):
    settings = {"policy__dtype": "bfloat16", "tune__vision": "full", "tune__language": "full", "tune__head": "full"}
    config = quiz_config(checkpoints, kind, learner__activation_checkpointing=0.5, **UNEVEN | settings)

    def gradient(ranks, autocasts_blocks):
        """Return the gradient, and the bytes that were gathered for it."""
        with mock.patch.object(type(quiz_spec(config).load_policy()), "autocasts_blocks", autocasts_blocks):
            collected = Collected(config, tmp_path, ranks)
        with Collectives() as collectives:
            result, _ = collected.gradient()
        return result, collectives.bytes["_allgather_base_"]

    def job(ranks, display):
        plain, plain_bytes = gradient(ranks, autocasts_blocks=False)
        rounded, rounded_bytes = gradient(ranks, autocasts_blocks=True)
        assert_same_gradient(rounded, plain, tolerance=1e-5)
        assert rounded_bytes < plain_bytes

    two_ranks.run(job, Silent())


@pytest.mark.slow
def test_replicas_exchange_gradients_once_a_step_and_have_the_runs_timeout(checkpoints, tmp_path, two_ranks):
    def reduced_bytes(ranks, micro_batch):
        config = quiz_config(checkpoints, "compact", **UNEVEN | REPLICAS | {"learner__micro_batch": micro_batch})
        collected = Collected(config, tmp_path, ranks)
        mesh = next(collected.agent.parameters()).device_mesh
        for group in mesh.get_all_groups():
            timeout = group._get_backend(torch.device("cpu")).options._timeout
            assert timeout.total_seconds() == config.faults.timeout_s
        with Collectives() as collectives:
            collected.gradient()
        return collectives.bytes["allreduce_"]

    def job(ranks, display):
        assert reduced_bytes(ranks, micro_batch=2) == reduced_bytes(ranks, micro_batch=1000) > 0

    two_ranks.run(job, Silent())


def test_each_rank_reads_only_its_share(checkpoints, tmp_path, two_ranks):
    def fractions_read(layout, ranks):
        """Load a policy, and return the fraction of each tensor that this rank read."""
        fractions = {}
        read = SafetensorsFile.read

        def read_and_count(file, name, *arguments, **options):
            part = read(file, name, *arguments, **options)
            fractions[name] = part.numel() / math.prod(file.specs[name].shape)
            return part

        with mock.patch.object(SafetensorsFile, "read", read_and_count):
            Trainer(quiz_spec(quiz_config(checkpoints, "oft-tokens", **layout)), tmp_path, ranks)
        return fractions

    def job(ranks, display):
        for layout in ({}, TENSOR_PARALLEL):
            fractions = fractions_read(layout, ranks)
            first, second = ranks.all_gather(fractions)
            sharded_names = [name for name in fractions if not layout or "_proj." in name]
            assert len(sharded_names) > 10
            assert all(first[name] + second[name] == 1 for name in sharded_names)
            assert fractions["language_model.model.layers.0.mlp.down_proj.weight"] == 0.5

    two_ranks.run(job, Silent())


@pytest.mark.slow
def test_two_ranks_resume_exactly_and_hand_over_to_one(checkpoints, tmp_path, two_ranks):
    def config(iterations, kind="oft-l1", **more):
        settings = UNEVEN | {"algo__critic_warmup": 1, "rollout__keep_iterations": 2, "learner__lr": 1e-4} | more
        return quiz_config(checkpoints, kind, run__iterations=iterations, **settings)

    # From inside the critic warmup: one rank, then two, then one.
    run_quiz(config(1), tmp_path / "handed", graded_reward)
    jobs = [
        (config(3), "whole"),
        (config(1), "resumed"),
        (config(3), "resumed"),
        (config(2, **TENSOR_PARALLEL), "handed"),
    ]
    jobs += [(config(2, kind, policy__dtype="bfloat16", tune__head="full"), kind) for kind in ("oft-tokens", "pi05")]
    two_ranks.run(partial(run_quizzes, [(run_config, tmp_path / name) for run_config, name in jobs]), Silent())
    run_quiz(config(3), tmp_path / "handed", graded_reward)

    whole, resumed, handed = (saved_state(tmp_path / name) for name in ("whole", "resumed", "handed"))
    assert any(tensor.any() for key, tensor in whole.items() if key.startswith("weight/") and "lora_B" in key)
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)
    torch.testing.assert_close(handed, whole, atol=1e-5, rtol=1e-3)
    assert [read_metrics(tmp_path / kind)[-1]["optimizer_steps"] for kind in ("oft-tokens", "pi05")] == [2, 2]


@pytest.mark.slow
def test_fully_trained_weights_resume_exactly_on_any_layout(checkpoints, tmp_path, two_ranks):
    def config(iterations, **layout):
        settings = UNEVEN | FULL | {"run__merge": "end", "rollout__keep_iterations": 2} | layout
        return quiz_config(checkpoints, "oft-l1", run__iterations=iterations, **settings)

    def resume_and_gather(layout, run, ranks, display):
        spec = quiz_spec(config(2, **layout))
        trainer = Trainer(spec, run, ranks)
        exporter = spec.make_exporter(trainer.policy)
        parts = (trainer.algorithm, trainer.buffer, exporter, ranks, display)
        manager = CheckpointManager(run, spec.config.run, spec.config.faults, *parts)
        manager.resume()
        state = trainer.algorithm.optimizers["policy"].export()
        if ranks.is_main:
            torch.save(state, run / "restored.pt")

    jobs = [(config(2), tmp_path / "whole"), (config(1), tmp_path / "resumed"), (config(2), tmp_path / "resumed")]
    two_ranks.run(partial(run_quizzes, jobs), Silent())
    whole = saved_state(tmp_path / "whole")
    torch.testing.assert_close(saved_state(tmp_path / "resumed"), whole, atol=0, rtol=0)

    save = tmp_path / "whole/latest"
    on_disk = checksum_folder(save)
    del on_disk["state.json"]
    assert read_save_info(save).checksums == on_disk
    assert {"state/__1_0.distcp", "buffer-1.safetensors", "state/in_adapter.json"} <= on_disk.keys()

    for launch, layout in ((two_ranks.run, TENSOR_PARALLEL), (run_alone, {})):
        launch(partial(resume_and_gather, layout, tmp_path / "whole"), Silent())
        torch.testing.assert_close(torch.load(tmp_path / "whole/restored.pt"), whole, atol=0, rtol=0)


@pytest.mark.slow
def test_the_main_rank_finishes_its_upload_after_the_others_have_returned(checkpoints, tmp_path, two_ranks):
    remote = tmp_path / "remote"
    config = quiz_config(checkpoints, "compact", run__remote=remote, run__save_every=1, rollout__episodes=4)
    two_ranks.run(partial(run_quizzes, [(config, tmp_path / "run")]), Silent())
    assert Remote(str(remote), 60).iteration == 2
    assert find_damage(remote / "saves/000002") is None


def test_two_ranks_evaluate_as_one_does(checkpoints, tmp_path, two_ranks):
    config = quiz_config(checkpoints, "compact", eval__episodes=7, eval__videos=0, eval__temperature=1)
    evaluation = Evaluation(EvalSettings.from_config(config), QuizSuite(), Checkpoint.find(config.policy.path))
    shared = evaluation.run(tmp_path / "two", Silent(), launch=two_ranks.run)
    assert shared["records"] == evaluation.run(tmp_path / "one", Silent())["records"]
    assert 0 < shared["successes"] < 14


def test_sockets_stay_on_loopback_and_a_ranks_error_reaches_the_user(tmp_path, two_ranks):
    driver = os.getpid()

    def socket_addresses(pid):
        """Return both ends' addresses of every socket that a process or its descendants have open."""
        root = psutil.Process(pid)
        addresses = set()
        for process in [root, *root.children(recursive=True)]:
            with suppress(psutil.NoSuchProcess):
                for connection in process.net_connections():
                    addresses |= {end.ip for end in (connection.laddr, connection.raddr) if end}
        return addresses

    def job(ranks, display):
        ranks.all_gather(None)
        if not ranks.is_main:
            Path(tmp_path, "addresses").write_text(" ".join(socket_addresses(driver)))
            raise UserError("bad input on rank 1")
        ranks.all_gather(None)

    with pytest.raises(UserError, match="bad input on rank 1"):
        two_ranks.run(job, Silent())
    addresses = set((tmp_path / "addresses").read_text().split())
    assert addresses
    assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}


@pytest.mark.slow
def test_a_ranks_own_traceback_reaches_the_user(two_ranks):
    def job(ranks, display):
        ranks.all_gather({0: 0}[ranks.rank])

    with pytest.raises(WorkerError, match=r"(?s)Rank 1 failed.*in job.*KeyError: 1"):
        two_ranks.run(job, Silent())
