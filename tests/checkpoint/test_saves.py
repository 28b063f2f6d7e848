import json
import os
import pickle
import resource
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from torch.distributed.checkpoint.metadata import BytesStorageMetadata

from tests.support import read_json
from tests.support.quiz import QuizSuite
from tests.support.training import INLINE_QUIZ, graded_reward, quiz_config, run_quiz, saved_state
from vla_rl import UserError, load_policy
from vla_rl.checkpoint.metrics_file import read_metrics
from vla_rl.checkpoint.saves import saved_iteration

FORMAT_1 = ("place", "images", "state", "prompt", "choice", "old_logp", "value", "advantage", "return", "executed")


@pytest.fixture
def train(checkpoints, tmp_path):
    """Return a function that trains or resumes a named run, and returns the state that it saved."""

    def run(name, iterations, kind="compact", suite=INLINE_QUIZ, **settings):
        defaults = {"env__max_steps": 5, "algo__critic_warmup": 2, "learner__warmup_steps": 5}
        config = quiz_config(checkpoints, kind, run__iterations=iterations, **defaults | settings)
        run_quiz(config, tmp_path / name, graded_reward, suite=suite)
        return saved_state(tmp_path / name)

    return run


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"rollout__keep_iterations": 3, "rollout__spill_gib": 0},
        {"kind": "pi05-noise", "algo__name": "grpo", "algo__group_low": 0, "algo__group_high": 1, "tune__head": "full"},
    ],
)
def test_a_resumed_run_equals_an_uninterrupted_one(train, settings):
    whole = train("whole", 5, **settings)
    assert any(tensor.any() for key, tensor in whole.items() if key.startswith("weight/") and "lora_B" in key)
    train("resumed", 1, **settings)  # inside the critic warmup
    train("resumed", 3, suite=QuizSuite(), env__workers=2, **settings)
    torch.testing.assert_close(train("resumed", 5, **settings), whole, atol=0, rtol=0)


def test_only_the_newest_save_keeps_its_merged_model(train, tmp_path):
    train("run", 4, run__save_every=1, run__keep_saves=3, run__keep_best=False)
    saves = tmp_path / "run" / "saves"
    assert sorted(str(path.relative_to(saves)) for path in saves.glob("*/*") if path.name in ("adapter", "merged")) == [
        "000002/adapter", "000003/adapter", "000004/adapter", "000004/merged",
    ]  # fmt: skip
    assert (tmp_path / "run" / "latest").readlink() == Path("saves/000004")


@pytest.mark.parametrize("failing", ["vla_rl.checkpoint.export.write_merged", "vla_rl.checkpoint.saves.point_latest"])
def test_a_save_that_fails_leaves_the_last_one_whole(train, tmp_path, monkeypatch, failing):
    def full_disk(*_):
        raise OSError("No space left on device")

    train("run", 3)
    with monkeypatch.context() as patch, pytest.raises(OSError, match="No space"):
        patch.setattr(failing, full_disk)
        train("run", 4)
    assert saved_iteration(tmp_path / "run") == 3
    assert (tmp_path / "run/latest/merged/model.safetensors").is_file()
    torch.testing.assert_close(train("run", 4), train("whole", 4), atol=0, rtol=0)


def test_a_run_copied_without_its_link_resumes(train, tmp_path):
    train("run", 3)
    shutil.copytree(tmp_path / "run", tmp_path / "copy")
    torch.testing.assert_close(train("copy", 4), train("run", 4), atol=0, rtol=0)


def test_resuming_on_other_base_weights_is_refused(train, tmp_path):
    train("run", 3)
    with pytest.raises(UserError, match="other base weights"):
        train("run", 4, policy__path=shutil.copytree(tmp_path / "run/latest/merged", tmp_path / "other"))


def test_the_best_save_is_kept_beside_the_last(train, tmp_path):
    train("run", 8, run__save_every=1, run__keep_saves=1, learner__lr=1e-6)
    best = max((line["success_rate"], line["iteration"]) for line in read_metrics(tmp_path / "run"))[1]
    assert best != 8
    assert sorted(path.name for path in (tmp_path / "run/saves").iterdir()) == [f"{best:06d}", "000008"]
    assert (tmp_path / "run/best").readlink() == Path(f"saves/{best:06d}")
    assert load_policy(tmp_path / "run/best/adapter").family == "compact"


def test_a_disk_that_fills_during_a_save_leaves_the_last_one_whole(train, tmp_path):
    train("run", 3)
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    with pytest.raises(OSError, match=r"(?s)Cannot save iteration 4.*File too large.*Earlier saves are whole"):
        resource.setrlimit(resource.RLIMIT_FSIZE, (200_000, limits[1]))
        try:
            train("run", 4)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert [path.name for path in (tmp_path / "run/saves").iterdir()] == ["000003"]
    torch.testing.assert_close(train("run", 4), train("whole", 4), atol=0, rtol=0)


def test_a_save_of_format_1_resumes(train, tmp_path):
    state, save = train("run", 3, rollout__keep_iterations=2), tmp_path / "run/latest"
    save_file(state, save / "state.safetensors")
    shutil.rmtree(save / "state")
    rows = {key: column.clone() for key, column in load_file(save / "buffer-0.safetensors").items()}
    save_file(
        {key: column for key, column in rows.items() if key.split("/")[1] in FORMAT_1}, save / "buffer-0.safetensors"
    )
    (save / "state.json").write_text(
        json.dumps({"format": 1, "iteration": 3, "base": read_json(save / "state.json")["base"]})
    )
    resumed, whole = (train(name, 4, rollout__keep_iterations=2) for name in ("run", "whole"))
    torch.testing.assert_close(resumed, whole, atol=0, rtol=0)


def test_a_saves_index_cannot_run_code(train, tmp_path):
    class Trap:
        def __reduce__(self):
            return os.mkdir, (str(tmp_path / "sprung"),)

    train("run", 1)
    path = tmp_path / "run/latest/state/.metadata"
    index = pickle.loads(path.read_bytes())
    index.state_dict_metadata["skipped_steps"] = BytesStorageMetadata()  # which torch would unpickle freely
    for content in (Trap(), index):
        path.write_bytes(pickle.dumps(content))
        with pytest.raises(UserError, match="could run code"):
            train("run", 2)
    assert not (tmp_path / "sprung").exists()
