import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file

from tests.support.training import graded_reward, quiz_config, run_quiz
from vla_rl import UserError
from vla_rl.checkpoint.saves import saved_iteration


@pytest.fixture
def train(checkpoints, tmp_path):
    def run(name, iterations, kind="compact", **settings):
        settings = {"env__max_steps": 5, "algo__critic_warmup": 2, "learner__warmup_steps": 5} | settings
        run_quiz(quiz_config(checkpoints, kind, run__iterations=iterations, **settings), tmp_path / name, graded_reward)
        return load_file(tmp_path / name / "latest" / "state.safetensors")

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
    train("resumed", 3, env__workers=2, **settings)
    torch.testing.assert_close(train("resumed", 5, **settings), whole, atol=0, rtol=0)


def test_only_the_newest_save_keeps_its_merged_model(train, tmp_path):
    train("run", 4, run__save_every=1, run__keep_saves=3)
    saves = tmp_path / "run" / "saves"
    assert sorted(str(path.relative_to(saves)) for path in saves.glob("*/*") if path.is_dir()) == [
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
