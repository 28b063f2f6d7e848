"""A result is never reused, or credited to the weights, after something that it depends on has changed."""

import shutil
from pathlib import Path

import pytest
from safetensors.torch import load_file, save_file

from tests.support import edit_json, read_json, tiny
from tests.support.damage import contents, edit_text
from tests.support.quiz import QuizSuite
from vla_rl.checkpoint.run_folder import lock_run
from vla_rl.config.recipes import load_config, load_run
from vla_rl.display import Terminal
from vla_rl.evaluation.evaluate import Evaluation
from vla_rl.evaluation.published import mention_published_score
from vla_rl.evaluation.settings import EvalSettings
from vla_rl.evaluation.statistics import summarize
from vla_rl.files import shipped
from vla_rl.policies.loading import Checkpoint
from vla_rl.sim.registry import find_suite

pytestmark = pytest.mark.usefixtures("project")

EVALUATE_BASE = ("eval", "run/base", "recipe.yaml", "--out", "run/eval/before")


def edit_statistics():
    edit_json("run/base/config.json", state_mean=[0.5, 0.5])


def edit_one_weight():
    """Change a value that a fingerprint does not sample."""
    fingerprint = Checkpoint.find("run/base").fingerprint()
    weights = load_file("run/base/model.safetensors")
    max(weights.values(), key=lambda tensor: tensor.numel()).view(-1)[-1] += 1
    save_file(weights, "run/base/model.safetensors")
    assert Checkpoint.find("run/base").fingerprint() == fingerprint


@pytest.mark.parametrize(("edit", "name"), [(edit_statistics, "config.json"), (edit_one_weight, "model.safetensors")])
def test_an_edited_checkpoint_is_named_by_an_evaluation_and_by_its_run(cli, edit, name):
    edit()
    before = contents("run/eval")
    assert f"files of the checkpoint ({name})" in cli(*EVALUATE_BASE, status=2)
    assert f"began with another {name} in policy.path" in cli("train", "recipe.yaml", run__iterations=3, status=2)
    assert contents("run/eval") == before


def test_notes_beside_a_checkpoint_change_nothing(cli):
    Path("run/base/README.md").write_text("mine")
    journal = Path("run/eval/before/episodes.jsonl").read_bytes()
    cli(*EVALUATE_BASE)
    assert Path("run/eval/before/episodes.jsonl").read_bytes() == journal


def test_an_edited_scene_is_named_and_a_moved_one_is_the_same(cli, checkpoints):
    def evaluate(scene, status=0):
        settings = {"env__suite": scene, "env__tasks": 0, "env__max_steps": 1, "eval__episodes": 1, "eval__videos": 0}
        return cli("eval", checkpoints / "compact", "--out", "out", env__workers=1, status=status, **settings)

    shutil.copy(shipped("envs") / "tabletop/blocks.yaml", "scene.yaml")
    evaluate("scene.yaml")
    Path("elsewhere").mkdir()
    Path("scene.yaml").rename("elsewhere/scene.yaml")
    evaluate("elsewhere/scene.yaml")
    edit_text("elsewhere/scene.yaml", "lifted red_block", "lifted blue_block")
    assert "files of the environment (scene.yaml)" in evaluate("elsewhere/scene.yaml", status=2)


def test_a_run_names_and_records_edited_code_and_evaluates_afresh(cli):
    old_successes = read_json("run/eval/before/results.json")["successes"]
    edit_text("reach.py", "success = self.task in touched", "success = True")
    edit_text("reward.py", "sum()", "mean()")

    with pytest.warns(UserWarning) as warned:
        cli("train", "recipe.yaml", run__iterations=3)

    for text in ("reach.py, of env.suite, was changed after iteration 2", "reward.py, of reward.function, was changed"):
        assert any(text in str(warning.message) for warning in warned)
        assert text in Path("run/report.html").read_text()
    changes = read_json("run/inputs.json")["changes"]
    assert [(change["file"], change["after_iteration"]) for change in changes] == [("reach.py", 2), ("reward.py", 2)]
    assert old_successes < read_json("run/eval/before/results.json")["successes"] == 8

    with pytest.warns(UserWarning, match="differ in their environment: reach.py"):
        printed = cli("compare", "run/eval/before.earlier-1", "run/eval/before", "--out", "compared")
    assert "No videos" in printed
    assert "reach.py" in read_json("compared/comparison.json")["differences"][0]
    assert "differ in their environment" in Path("compared/report.html").read_text()


def test_reordered_tasks_are_paired_by_name(cli):
    edit_text("reach.py", "success = self.task in touched", 'success = self.task == "red"')
    cli("eval", "run/base", "recipe.yaml", "--out", "a")
    edit_text("reach.py", 'dot" for color in COLORS', 'dot" for color in reversed(COLORS)')
    cli("eval", "run/base", "recipe.yaml", "--out", "b")
    assert [task["name"] for task in read_json("b/results.json")["tasks"]] == ["blue", "red"]

    with pytest.warns(UserWarning, match="reach.py"):
        cli("compare", "a", "b", "--out", "compared")

    tasks = read_json("compared/comparison.json")["tasks"]
    assert [(task["name"], task["successes"]) for task in tasks] == [("red", [4, 4]), ("blue", [0, 0])]


def test_an_evaluation_says_when_its_step_limit_is_not_that_of_training(cli):
    with pytest.warns(UserWarning, match="trained with env.max_steps=12, and is evaluated with the default"):
        cli("eval", "run/latest/adapter", "recipe.yaml", "--out", "out", env__max_steps="null", eval__episodes=1)


def test_a_copied_environment_file_may_move_but_another_may_not_take_its_place(cli):
    Path("other").mkdir()
    shutil.copy("reward.py", "other")
    cli("train", "recipe.yaml", reward__function="other/reward.py:distance")
    edit_text("reward.py", "sum()", "mean()")
    assert "reward.function was" in cli("train", "recipe.yaml", status=2)


@pytest.mark.parametrize(("kind", "key"), [("pi05", "chunk"), ("oft-l1", "stats_key")])
def test_results_record_the_values_that_the_checkpoint_decided(checkpoints, kind, key):
    folder, options = tiny.KINDS[kind]
    given = {f"policy.{name}": value for name, value in options.items() if name != key}
    config = load_config(None, given)
    checkpoint = Checkpoint.find(checkpoints / folder)
    evaluation = Evaluation(EvalSettings.from_config(config), QuizSuite(), checkpoint)
    in_force = getattr(checkpoint.meta_model(config.policy, QuizSuite().name), key)
    assert in_force is not None
    assert evaluation._settings()["policy"][key] == in_force


def test_a_result_far_below_the_published_one_is_pointed_out(libero_assets, capsys):
    def mention(name, successes):
        results = summarize([True] * successes + [False] * (100 - successes)) | {"tasks": [{}] * 10}
        mention_published_score(name, find_suite("libero_object"), results, Terminal())
        return capsys.readouterr().out

    with pytest.warns(UserWarning, match=r"report 88\.4%.*far below"):
        mention("openvla/openvla-7b-finetuned-libero-object", 60)
    assert "88.4%" in mention("openvla/openvla-7b-finetuned-libero-object", 85)
    assert mention("openvla/openvla-7b-finetuned-libero-goal", 0) == ""


@pytest.mark.parametrize(("edit", "name"), [(edit_statistics, "config.json"), (edit_one_weight, "model.safetensors")])
def test_an_adapter_names_the_files_of_its_base_that_have_changed(edit, name):
    edit()
    with pytest.warns(UserWarning, match=f"{name} in .*base has been edited or damaged since"):
        Checkpoint.find("run/latest/adapter")


def test_an_exit_in_a_plug_in_is_not_a_finished_run(cli):
    Path("estimator.py").write_text("import sys\n\ndef quits(*arguments):\n    sys.exit(0)\n")
    settings = {
        "run__dir": "new",
        "policy__path": "run/base",
        "algo__name": "estimator.py:quits",
        "algo__group_size": 2,
    }
    assert "estimator.py" in cli("train", "recipe.yaml", eval__episodes=1, status=2, **settings)


def test_an_edit_of_the_config_is_named_once_the_base_has_been_made():
    for name in ("saves", "eval"):
        shutil.rmtree(Path("run", name))
    Path("run/latest").unlink()
    edit_text("run/config.yaml", "steps: 60", "steps: 600")
    config, run = load_run("run/config.yaml", ())
    with pytest.warns(UserWarning, match="sft.steps was changed from 60 to 600"), lock_run(run, config):
        assert [change["key"] for change in read_json(run / "inputs.json")["changes"]] == ["sft.steps"]
