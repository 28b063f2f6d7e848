"""Inputs and folders that change while a command is using them."""

import shutil
import sys
from pathlib import Path

import pytest

from tests.support import edit_json, read_json
from tests.support.damage import contents, edit_text
from vla_rl.checkpoint import saves
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.plugins import load_plugin
from vla_rl.rewards.manager import RewardManager

pytestmark = pytest.mark.usefixtures("project")


@pytest.fixture
def meanwhile(monkeypatch):
    """Return a function that has `action` happen once, after the first call of a method."""

    def arrange(owner, name, action):
        method = getattr(owner, name)

        def call_and_act(*arguments, **keywords):
            monkeypatch.setattr(owner, name, method)
            result = method(*arguments, **keywords)
            action()
            return result

        monkeypatch.setattr(owner, name, call_and_act)

    return arrange


def edit_base():
    edit_json("run/base/config.json", state_mean=[0.5, 0.5])


def test_a_changed_base_is_not_merged_and_edited_code_is_recorded(cli, meanwhile):
    def edit():
        edit_base()
        edit_text("reward.py", "sum()", "mean()")

    meanwhile(RewardManager, "score", edit)
    with pytest.warns(UserWarning, match="reward.py, of reward.function, was changed after iteration 2.*old file may"):
        assert "config.json in " in cli("train", "recipe.yaml", run__iterations=3, status=2)
    assert saves.saved_iteration(Path("run")) == 3
    assert Path("run/latest/adapter").is_dir()
    assert not Path("run/latest/merged").exists()


def test_a_run_that_is_moved_writes_nothing_into_what_takes_its_name(cli, meanwhile):
    def replace_run():
        Path("run").rename("old")
        shutil.copytree("old", "run", symlinks=True)

    meanwhile(RewardManager, "score", replace_run)
    assert "was moved or removed" in cli("train", "recipe.yaml", run__iterations=3, status=2)
    assert contents("run") == contents("old")


def test_an_evaluation_stops_when_its_folder_is_replaced(cli, meanwhile):
    def replace_folder():
        shutil.rmtree("out")
        shutil.copytree("run/eval/after", "out")

    meanwhile(EpisodeLog, "append", replace_folder)
    assert "was moved or removed" in cli("eval", "run/base", "recipe.yaml", "--out", "out", status=2)
    assert contents("out") == contents("run/eval/after")


def test_no_episode_of_an_edited_environment_is_logged_under_the_old_one(cli, meanwhile):
    meanwhile(EpisodeLog, "begin", lambda: edit_text("reach.py", "DISTANCE = 0.7", "DISTANCE = 0.2"))
    assert "reach.py was changed during" in cli("eval", "run/base", "recipe.yaml", "--out", "out", status=2)
    assert EpisodeLog(Path("out")).read() == {}


def test_two_suites_are_not_pooled_over_two_checkpoints(cli, meanwhile):
    shutil.copy("reach.py", "other.py")
    meanwhile(Evaluation, "run", edit_base)
    suites = "gym:reach.py:Reach,gym:other.py:Reach"
    printed = cli("eval", "run/base", "recipe.yaml", "--out", "out", env__suite=suites, eval__episodes=1, status=2)
    assert "config.json was changed during" in printed
    assert not Path("out/results.json").exists()


def test_a_module_that_is_edited_in_a_notebook_is_imported_anew(monkeypatch):
    monkeypatch.syspath_prepend(Path.cwd())
    for value in (1, -1000):
        Path("edited_reward.py").write_text(f"def reward():\n    return {value}\n")
        assert load_plugin("edited_reward:reward", "reward.function")() == value
    del sys.modules["edited_reward"]


def test_a_setting_that_is_edited_in_the_runs_own_config_is_named(cli):
    edit_text("run/config.yaml", "function_weight: 1.0", "function_weight: -5.0")
    with pytest.warns(UserWarning, match="reward.function_weight was changed from 1.0 to -5.0 in config.yaml"):
        cli("train", "run/config.yaml")
    assert [change["key"] for change in read_json("run/inputs.json")["changes"]] == ["reward.function_weight"]
