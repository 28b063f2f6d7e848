"""`vla-rl publish`."""

import re
import shlex
import shutil
from pathlib import Path

import numpy as np
import pytest
from huggingface_hub import ModelCard

from tests.support import read_json, tiny
from tests.support.stand_in_hub import REPOSITORY, TOKEN, stand_in_hub
from tests.support.training import graded_reward, predictions, quiz_config, run_quiz
from vla_rl import load_policy
from vla_rl.config.recipes import load_config
from vla_rl.evaluation.statistics import describe
from vla_rl.files import shipped
from vla_rl.publishing.local_paths import Scrubber, without_folders
from vla_rl.publishing.model_card import _markdown_text


def contents(folder):
    return {str(path.relative_to(folder)): path.read_bytes() for path in Path(folder).rglob("*") if path.is_file()}


def files_naming(folder, *paths):
    return [name for name, data in contents(folder).items() if any(str(path).encode() in data for path in paths)]


def card_command(folder):
    (command,) = re.findall(r"^    vla-rl (eval .*)", Path(folder, "README.md").read_text(), re.MULTILINE)
    return shlex.split(command)


def test_a_run_gets_a_card_with_its_scores_and_settings(quickstart, cli, tmp_path):
    cli("publish", quickstart, "--out", tmp_path / "model")
    assert files_naming(tmp_path / "model", tmp_path.parent.parent, "my run") == []
    card = ModelCard.load(tmp_path / "model/README.md")
    assert card.data.pipeline_tag == "robotics"
    for stage in ("before", "after"):
        assert describe(read_json(quickstart / f"eval/{stage}/results.json")) in card.text
    assert "| standard | 0.0 |" in card.text
    assert "| learner.lr | 0.0015 |" in card.text
    recorded = load_config(quickstart / "config.yaml").changed("run", dir=None)
    assert load_config(tmp_path / "model/training.yaml").model_dump() == recorded.model_dump()


def test_an_unmerged_save_gets_no_score_of_other_weights(quickstart, cli, tmp_path):
    save = quickstart / "saves/000008"
    printed = cli("publish", save, "--eval", quickstart / "eval/after", "--out", tmp_path / "model", status=2)
    assert "an evaluation of other weights" in printed
    with pytest.warns(UserWarning, match="have not been evaluated"):
        cli("publish", save, "--out", tmp_path / "model")
    assert "95% interval" not in (tmp_path / "model/README.md").read_text()
    np.testing.assert_allclose(predictions(load_policy(tmp_path / "model")), predictions(load_policy(save)))


@pytest.mark.slow
@pytest.mark.parametrize("kind", tiny.KINDS)
def test_every_family_loads_with_nothing_else(checkpoints, cli, tmp_path, kind):
    home = tmp_path / "home"
    shutil.copytree(checkpoints / tiny.KINDS[kind].folder, home / tiny.KINDS[kind].folder)
    steered = {"algo__name": "dsrl"} if kind == "compact-flow" else {}
    run_quiz(quiz_config(home, kind, run__iterations=1, run__merge="end", **steered), home / "run", graded_reward)
    cli("publish", home / "run/latest", "--out", tmp_path / "model")
    cli("merge", home / "run/latest/adapter", "--out", tmp_path / "merged")
    merged = predictions(load_policy(tmp_path / "merged"))

    shutil.rmtree(home)
    moved = (tmp_path / "model").rename(tmp_path / "moved")
    assert not any(path.is_symlink() for path in moved.rglob("*"))
    assert files_naming(moved, tmp_path.parent.parent) == []
    np.testing.assert_array_equal(predictions(load_policy(moved)), merged)


@pytest.mark.slow
@pytest.mark.parametrize("base", [None, "l1"])
def test_the_cards_command_repeats_the_score_on_a_users_scene_elsewhere(checkpoints, cli, tmp_path, monkeypatch, base):
    home, elsewhere = tmp_path / "private, home", tmp_path / "elsewhere"
    for folder in (home, elsewhere):
        folder.mkdir()
        shutil.copy(shipped("envs") / "tabletop/blocks.yaml", folder)
    monkeypatch.chdir(home)
    suite = {"env__suite": "blocks.yaml", "env__tasks": 0, "env__workers": 1}
    cli("collect", "--out", "demos", demos__episodes=2, **suite)
    start = {"policy__path": checkpoints / base, "policy__chunk": 2} if base else {}
    cli("sft", "demos", "--out", "sft", sft__steps=2, sft__batch_size=2, env__suite="blocks.yaml", **start)
    short = {"eval__episodes": 2, "eval__videos": 0, "env__max_steps": 6}
    cli("eval", "sft/merged" if base else "sft", "--out", "scores", **suite | short)
    cli("publish", "sft", "--eval", "scores", "--out", elsewhere / "model")
    played = sorted(Path("scores/episodes.jsonl").read_text().splitlines()[1:])

    monkeypatch.chdir(elsewhere)
    shutil.rmtree(home)
    assert files_naming("model", tmp_path.parent.parent, "private") == []
    cli(*card_command("model"), eval__videos=0)
    assert sorted(Path("results/episodes.jsonl").read_text().splitlines()[1:]) == played


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("/home/me/my scenes/blocks.yaml", "blocks.yaml"),
        ("/home/me, you/tasks/", "tasks/"),
        ("gym:/home/me/reach.py:Reach", "gym:reach.py:Reach"),
        ("/a/b/one.yaml,libero_goal,/c/two.yaml", "one.yaml,libero_goal,two.yaml"),
        ("~/models/base", "base"),
        ("../../base", "base"),
        ("/sweep/algo.name=ppo,run.seed=0/base", "base"),
        ("--scene /srv/me/x.xml", "--scene x.xml"),
        ("file:///srv/me/x.xml", "x.xml"),
        (f"/cache/models--lab--base/snapshots/{'a' * 40}", f"lab/base@{'a' * 40}"),
        *((same, same) for same in ("lab/base", "gym:ALE/Pong-v5", "https://example.org/a/b", "</s>", "/", "a / b")),
        *((same, same) for same in ("/think", "Answer /yes or /no")),
    ],
)
def test_paths_lose_their_folders(text, expected):
    assert without_folders(text) == expected
    assert Scrubber().scrub({text: [text], "instruction": text}) == {expected: [expected], "instruction": text}


def test_scrubbing_keeps_names_apart_and_withholds_secrets():
    content = {
        "/a/scenes": 1,
        "/b/scenes": 2,
        "stats_key": "/b/scenes",
        "cameras": ["/left/rgb", "/right/rgb"],
        "state_keys": ["/arm/joints"],
        "bos_token": "<s>",
        "arguments": {"api_key": "123", "token": "456", "server": "https://me:789@lab.example/x"},
    }
    assert Scrubber(content["cameras"]).scrub(content) == {
        "scenes": 1,
        "scenes-2": 2,
        "stats_key": "scenes-2",
        **{key: content[key] for key in ("cameras", "state_keys", "bos_token")},
        "arguments": {"api_key": "withheld", "token": "withheld", "server": "https://lab.example/x"},
    }


@pytest.mark.parametrize(
    ("key", "secret"),
    [("api_keys", ["1"]), ("credentials", {"user": "me"}), ("password", 1), ("wandb_token", "1"), ("openai_key", "1")],
)
def test_a_secret_argument_of_any_type_is_withheld(key, secret):
    assert Scrubber().scrub(secret, f"reward.arguments.{key}") == "withheld"
    assert Scrubber().scrub({"server": {key: secret}}, "env.arguments") == {"server": {key: "withheld"}}


def test_names_that_look_like_paths_are_kept():
    content = {"arguments": {"command_topic": "/arm/left/cmd"}, "additional_special_tokens": ["/a/b"]}
    assert Scrubber().scrub(content) == content


def test_the_users_own_files_in_a_base_are_left_out(quickstart, cli, tmp_path):
    base = shutil.copytree(quickstart / "base", tmp_path / "base")
    (base / "launch.sh").write_text("export HF_TOKEN=123")
    (base / "LICENSE").write_text("MIT")
    printed = cli("publish", base, "--eval", quickstart / "eval/before", "--out", tmp_path / "model")
    assert "no part of the model: launch.sh" in printed
    assert contents(tmp_path / "model").keys() == {
        "LICENSE",
        "README.md",
        "config.json",
        "model.safetensors",
        "vla_rl.json",
    }

    command = ["publish", base, "--eval", quickstart / "eval/before", "--out", tmp_path / "other"]
    assert "with policy.action_units=robot, not unit_range" in cli(
        *command, policy__action_units="unit_range", status=2
    )


@pytest.mark.slow
def test_steered_saves_do_not_pass_for_their_base(checkpoints, cli, tmp_path):
    run = tmp_path / "run"
    short = {"run__iterations": 1, "rollout__episodes": 2, "eval__episodes": 1, "eval__videos": 0, "env__max_steps": 4}
    cli("train", "steering_cpu", run__dir=run, policy__path=checkpoints / "compact-flow", **short)
    assert "other weights" in cli("publish", run, "--eval", run / "eval/before", "--out", tmp_path / "model", status=2)
    cli("publish", run / "latest/adapter", "--eval", run / "eval/after", "--out", tmp_path / "model")


def test_users_text_stays_text_in_the_card():
    escaped = _markdown_text("a|b <img> [x](http://y) `z` $1$ _i_ lift_red\n# title")
    assert escaped == r"a\|b \<img\> \[x\](http\://y) \`z\` \$1\$ \_i\_ lift_red\\n\# title"


@pytest.fixture
def hub(monkeypatch):
    with stand_in_hub() as server:
        monkeypatch.setenv("HF_ENDPOINT", server.url)
        monkeypatch.setenv("HF_TOKEN", TOKEN)
        monkeypatch.setattr("huggingface_hub.constants.ENDPOINT", server.url)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_XET", True)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DISABLE_TELEMETRY", True)
        yield server


def test_an_upload_is_the_folder_and_replaces_nothing_unasked(quickstart, hub, cli, tmp_path):
    assert "which is private" in cli("publish", quickstart, "--hub", REPOSITORY, "--out", tmp_path / "model")
    assert hub.files == contents(tmp_path / "model")
    assert hub.creation.get("private") or hub.creation.get("visibility") == "private"
    assert card_command(tmp_path / "model")[1] == REPOSITORY

    hub.files["old.safetensors"] = b"stale"
    assert "add --replace" in cli("publish", quickstart, "--hub", REPOSITORY, status=2)
    cli("publish", quickstart, "--hub", REPOSITORY, "--replace")
    assert hub.files == contents(tmp_path / "model")


def test_a_bad_login_or_name_is_found_before_anything_is_written(quickstart, hub, cli, tmp_path, monkeypatch):
    assert "OWNER/NAME" in cli("publish", quickstart, "--hub", "policy", status=2)
    assert "--out" in cli("publish", quickstart, status=2)
    monkeypatch.setenv("HF_TOKEN", "hf_wrong")
    assert "hf auth login" in cli("publish", quickstart, "--hub", REPOSITORY, "--out", tmp_path / "model", status=2)
    assert hub.creation is None
    assert not (tmp_path / "model").exists()
