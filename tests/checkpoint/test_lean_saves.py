"""Saves without a merged model, and saves that hold fully trained weights once."""

import shutil

import pytest
import torch
from safetensors.torch import load_file, save_file

from tests.support import edit_json, read_json
from tests.support.damage import contents, zero_bytes
from tests.support.training import FULL, graded_reward, quiz_config, run_quiz, saved_state
from vla_rl import UserError, load_policy
from vla_rl.checkpoint.checksums import find_damage
from vla_rl.checkpoint.manager import CheckpointManager
from vla_rl.checkpoint.run_folder import lock_run, merged_model
from vla_rl.checkpoint.state import read_state
from vla_rl.config.recipes import RUN_HEADER, as_yaml
from vla_rl.display import Silent
from vla_rl.errors import BaseChanged
from vla_rl.model_files.watched_files import WatchedFiles
from vla_rl.serving.versions import open_newest_whole_save

pytestmark = pytest.mark.slow


@pytest.fixture
def train(checkpoints, tmp_path):
    """Return a function that trains or resumes a named run, and returns its folder."""

    def run(name, iterations, kind="compact", **settings):
        defaults = {"run__iterations": iterations, "run__save_every": 1, "rollout__episodes": 8}
        config = quiz_config(checkpoints, kind, **defaults | settings)
        run_quiz(config, tmp_path / name, graded_reward)
        (tmp_path / name / "config.yaml").write_text(RUN_HEADER + as_yaml(config))
        return tmp_path / name

    return run


@pytest.fixture
def base(checkpoints):
    return str(checkpoints / "compact")


@pytest.mark.parametrize("tuning", [{}, FULL], ids=["lora", "full"])
def test_merging_at_the_end_gives_the_model_of_merging_at_every_save(train, base, tuning):
    expected = contents(train("every", 2, **tuning) / "latest/merged")
    run = train("end", 2, run__merge="end", **tuning)
    assert not list(run.glob("saves/*/merged"))
    served = open_newest_whole_save(run)

    assert contents(merged_model(run, base)) == expected
    assert served.is_unchanged()
    zero_bytes(run / "latest/merged/model.safetensors")
    with pytest.raises(UserError, match="is damaged"):
        load_policy(run / "latest/merged")


def test_extending_a_finished_run_prunes_its_merged_model(train, base):
    run = train("run", 1, run__merge="end")
    merged_model(run, base)
    train("run", 2, run__merge="end")
    assert not list(run.glob("saves/*/merged"))
    assert find_damage(run / "saves/000001") is None


def test_whoever_names_a_missing_merged_model_is_sent_to_the_adapter(train, monkeypatch):
    monkeypatch.chdir(train("run", 1, run__merge="end"))
    for save in ("latest", "best", "saves/000001"):  # the first two look like hub names
        with pytest.raises(UserError, match=f"Use {save}/adapter, or merge it: vla-rl merge {save}/adapter"):
            load_policy(f"{save}/merged")
    assert load_policy("best/adapter").family == "compact"


def test_the_last_merge_refuses_a_changed_base(train, base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "base")
    run = train("run", 1, run__merge="end", policy__path=copy)
    base_files = WatchedFiles.of(copy.iterdir())
    edit_json(copy / "config.json", note="edited")
    with pytest.raises(BaseChanged, match=r"config\.json"):
        merged_model(run, str(copy), base_files=base_files)
    assert not (run / "latest/merged").exists()


def test_the_last_merge_says_what_rounding_cost(train, base, tmp_path):
    copy = shutil.copytree(base, tmp_path / "base")
    weights = load_file(f"{base}/model.safetensors")
    save_file({name: tensor.bfloat16() for name, tensor in weights.items()}, copy / "model.safetensors")
    said = []
    display = Silent()
    display.say = said.append
    run = train("run", 1, run__merge="end", learner__lr=1e-5, policy__path=copy)
    merged_model(run, str(copy), display)
    assert "Rounding cost the merged model" in said[0]


def test_what_a_killed_merge_left_is_removed(train, checkpoints):
    run = train("run", 1, run__merge="end")
    before = contents(run / "saves")
    scratch = run / "latest/.merged.0123abcd.partial"
    scratch.mkdir()
    (scratch / "model.safetensors").write_text("half")
    with lock_run(run, quiz_config(checkpoints, "compact", rollout__episodes=8)):
        assert contents(run / "saves") == before


@pytest.mark.parametrize(
    ("kind", "tuning"),
    [("compact", FULL), ("oft-l1", {"tune__head": "full", "policy__dtype": "bfloat16"}), ("pi05-noise", FULL)],
)
def test_fully_trained_weights_are_stored_once_and_resume_as_format_3_does(train, monkeypatch, kind, tuning):
    with monkeypatch.context() as patch:
        patch.setattr(CheckpointManager, "_find_adapter_keys", lambda *_: {})
        old = train("old", 1, kind, **tuning)
    new = train("new", 1, kind, **tuning)
    assert [read_json(run / "latest/state.json")["format"] for run in (old, new)] == [3, 4]
    torch.testing.assert_close(saved_state(new), saved_state(old), atol=0, rtol=0)

    adapter = load_file(new / "latest/adapter/adapter_model.safetensors")
    whole_bytes = sum(tensor.nbytes for key, tensor in adapter.items() if ".lora_" not in key)
    old_bytes, new_bytes = (sum(map(len, contents(run / "latest/state").values())) for run in (old, new))
    assert old_bytes - new_bytes >= whole_bytes > 0

    whole = saved_state(train("whole", 2, kind, **tuning))
    for name in ("old", "new"):
        torch.testing.assert_close(saved_state(train(name, 2, kind, **tuning)), whole, atol=0, rtol=0)


def test_a_lora_save_keeps_its_format_and_needs_no_adapter_to_be_read(train, tmp_path):
    run = train("run", 1)
    assert read_json(run / "latest/state.json")["format"] == 3
    alone = shutil.copytree(run / "latest/state", tmp_path / "state")
    torch.testing.assert_close(read_state(alone), saved_state(run), atol=0, rtol=0)


def test_a_state_finds_its_adapter_through_a_link_and_names_a_missing_one(train, tmp_path):
    run = train("run", 1, **FULL)
    expected = saved_state(run)
    moved = (run / "latest/state").rename(tmp_path / "state")
    (run / "latest/state").symlink_to(moved)
    torch.testing.assert_close(saved_state(run), expected, atol=0, rtol=0)
    with pytest.raises(UserError, match=r"keeps its fully trained weights in .*adapter_model.safetensors"):
        read_state(moved)
