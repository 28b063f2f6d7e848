import shutil
from types import SimpleNamespace

import pytest

from tests.support import words
from tests.support.training import quiz_config, quiz_spec
from vla_rl import UserError
from vla_rl.config.recipes import load_config
from vla_rl.doctor.context import CheckContext
from vla_rl.doctor.disk_checks import check_disk_space
from vla_rl.doctor.preflight import SaveSize, estimate_save_size
from vla_rl.learner.memory_estimate import MemoryEstimate


def test_train_refuses_a_disk_without_room_for_a_save(checkpoints, cli, tmp_path, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=1000))
    assert "Make room" in cli("train", policy__path=checkpoints / "compact", run__dir=tmp_path / "run", status=2)
    assert not list(tmp_path.iterdir())


def test_a_disk_that_is_too_small_fails_even_without_a_checkpoint(tmp_path, monkeypatch):
    context = CheckContext(load_config(None, words(run__keep_saves=1, run__keep_best=False)), tmp_path, tmp_path)
    context.save_size = SaveSize(merged_model=15 * 2**30, training_state=int(22.55 * 2**30))  # two of each: 75.1 GiB
    context.max_rows = 1
    context.memory = MemoryEstimate(updating=0, acting=0, row=1)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=70.5 * 2**30))
    with pytest.raises(UserError, match=r"needs 75.1 GiB .* 70.5 are free"):
        check_disk_space(context)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=75.2 * 2**30))
    assert "up to 75.1 GiB" in check_disk_space(context)


def test_a_merged_model_is_counted_at_the_size_of_its_base(checkpoints):
    agent = quiz_spec(quiz_config(checkpoints, "compact")).build_agent()
    file_bytes = (checkpoints / "compact/model.safetensors").stat().st_size
    assert estimate_save_size(agent).merged_model == pytest.approx(file_bytes, rel=0.05)
