import shutil
from itertools import count
from types import SimpleNamespace

import pytest

from tests.support import words
from tests.support.training import FULL, graded_reward, quiz_config, quiz_spec, run_quiz
from vla_rl import UserError
from vla_rl.checkpoint import saves
from vla_rl.checkpoint.run_folder import merged_model
from vla_rl.config.recipes import load_config
from vla_rl.config.schema import Run
from vla_rl.doctor.context import CheckContext
from vla_rl.doctor.disk_checks import check_disk_space
from vla_rl.doctor.disk_space import SaveSize, estimate_save_size, peak_save_bytes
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


@pytest.fixture
def spilling(tmp_path):
    """Return a function that makes the context of a run with 10 GiB of saves and a buffer of 6, and no checkpoint."""

    def make_context(**settings):
        defaults = {"run__iterations": 1, "rollout__episodes": 8, "rollout__spill_dir": tmp_path / "spill"}
        context = CheckContext(load_config(None, words(**defaults | settings)), tmp_path / "run", tmp_path)
        context.save_size = SaveSize(merged_model=4 * 2**30, training_state=6 * 2**30)
        context.max_rows = 16
        context.memory = MemoryEstimate(updating=0, acting=0, row=2**28)
        return context

    return make_context


def test_a_spilled_buffer_adds_to_the_saves_on_one_disk(spilling, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=15 * 2**30))
    with pytest.raises(UserError, match=r"needs 16 GiB .*rollout\.spill_dir"):
        check_disk_space(spilling())
    assert "6.0 GiB of memory" in check_disk_space(spilling(rollout__spill_gib=7))


def test_a_buffer_on_another_disk_is_checked_there(spilling, tmp_path, monkeypatch):
    (tmp_path / "spill").mkdir()
    free_gib = {"spill": 7, tmp_path.name: 11}
    monkeypatch.setattr("vla_rl.doctor.disk_checks._device", lambda folder: folder.name)
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=free_gib[path.name] * 2**30))
    assert "11.0 GiB and 7.0 GiB are free" in check_disk_space(spilling())
    free_gib["spill"] = 5
    with pytest.raises(UserError, match=r"needs 6 GiB in .*spill, and 5 are free"):
        check_disk_space(spilling())


def test_a_plan_for_another_machine_does_not_fail_on_this_ones_disk(spilling, monkeypatch):
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=0))
    assert "up to 10.0 GiB for saves" in check_disk_space(spilling(run__gpu_memory_gib=24))


def test_an_unusable_spill_folder_is_refused_before_the_run_starts(spilling, cli, tmp_path):
    (tmp_path / "spill").write_text("a file")
    with pytest.raises(UserError, match=r"Set rollout\.spill_dir"):
        check_disk_space(spilling())
    printed = cli("train", run__dir=tmp_path / "run", rollout__spill_dir=tmp_path / "spill/buffer", status=2)
    assert "Set rollout.spill_dir" in printed
    assert not (tmp_path / "run").exists()


def test_train_refuses_a_disk_with_room_for_one_save_but_not_for_the_peak(checkpoints, cli, tmp_path, monkeypatch):
    size = estimate_save_size(quiz_spec(quiz_config(checkpoints, "compact", lora__rank=32)).build_agent())
    monkeypatch.setattr(shutil, "disk_usage", lambda path: SimpleNamespace(free=2 * sum(size)))
    printed = cli("train", policy__path=checkpoints / "compact", lora__rank=32, run__dir=tmp_path / "run", status=2)
    assert "lower run.keep_saves" in printed


@pytest.mark.parametrize(
    ("settings", "expected"),
    [
        ({"iterations": 5}, (1, 1)),
        ({"iterations": 6}, (2, 2)),
        ({"iterations": 6, "merge": "end"}, (2, 1)),
        ({}, (4, 2)),
        ({"keep_best": False}, (3, 2)),
        ({"remote": "memory://copy"}, (5, 2)),
        ({"merge": "end"}, (4, 0)),
    ],
)
def test_the_peak_counts_only_the_saves_that_are_there_at_once(tmp_path, settings, expected):
    peak = peak_save_bytes(Run(**settings), tmp_path, SaveSize(merged_model=1, training_state=10))
    assert divmod(peak, 10) == expected


def test_each_validation_counts_as_a_save(tmp_path):
    size = SaveSize(merged_model=1, training_state=10)
    validating = peak_save_bytes(Run(iterations=5, save_every=5), tmp_path, size, validate_every=1)
    assert validating == peak_save_bytes(Run(iterations=5, save_every=1), tmp_path, size) == 42


@pytest.mark.slow
@pytest.mark.parametrize("merge", ["every_save", "end"])
@pytest.mark.parametrize("tuning", [{"lora__rank": 32}, FULL], ids=["lora", "full"])
def test_the_peak_is_that_of_a_real_run_and_of_its_extension(checkpoints, tmp_path, monkeypatch, merge, tuning):
    run = tmp_path / "run"
    sizes = []

    def measure():
        sizes.append(sum(path.stat().st_size for path in (run / "saves").rglob("*") if path.is_file()))

    def measure_and_prune(*arguments):
        measure()
        return prune(*arguments)

    prune = saves.prune
    monkeypatch.setattr(saves, "prune", measure_and_prune)
    falling_scores = count(100, -1)  # so that the best save is kept besides the newest
    monkeypatch.setattr("vla_rl.checkpoint.manager.fmean", lambda scores: next(falling_scores))
    for iterations in (2, 5, 6):
        settings = {"run__iterations": iterations, "run__save_every": 1, "run__merge": merge, "rollout__episodes": 4}
        config = quiz_config(checkpoints, "compact", **settings | tuning)
        estimate = peak_save_bytes(config.run, run, estimate_save_size(quiz_spec(config).build_agent()))
        sizes.clear()
        measure()
        run_quiz(config, run, graded_reward)
        merged_model(run, config.policy.path)
        measure()
        assert estimate == pytest.approx(max(sizes) - sizes[0], rel=0.05)


def test_a_merged_model_is_counted_at_the_size_of_its_base(checkpoints):
    agent = quiz_spec(quiz_config(checkpoints, "compact")).build_agent()
    file_bytes = (checkpoints / "compact/model.safetensors").stat().st_size
    assert estimate_save_size(agent).merged_model == pytest.approx(file_bytes, rel=0.05)
