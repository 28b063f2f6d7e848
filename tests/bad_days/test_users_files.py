"""No command overwrites or deletes what it did not write."""

import shutil
from pathlib import Path

import pytest

from tests.support import edit_json, read_json
from tests.support.damage import contents, edit_text
from vla_rl.checkpoint import saves
from vla_rl.checkpoint.run_folder import lock_run
from vla_rl.config.recipes import load_config, load_run
from vla_rl.files import shipped
from vla_rl.folders import lock_folder
from vla_rl.policies.loading import Checkpoint
from vla_rl.sft.folder import marked_unfinished, record_start

pytestmark = pytest.mark.usefixtures("project")


def put(name, text="mine"):
    Path(name).parent.mkdir(parents=True, exist_ok=True)
    Path(name).write_text(text)


@pytest.mark.parametrize("config_is_a_copy", [False, True])
@pytest.mark.parametrize("name", ["report.html", "eval/before/notes.txt", "eval/after/notes.txt", "inputs.json"])
def test_a_folder_with_a_config_is_not_thereby_a_run(cli, name, config_is_a_copy):
    put(f"mine/{name}")
    shutil.copy("run/config.yaml" if config_is_a_copy else "recipe.yaml", "mine/config.yaml")
    before = contents("mine")
    cli("train", "recipe.yaml", run__dir="mine", status=2)
    assert contents("mine") == before


@pytest.mark.parametrize("name", ["results.json", "report.html", "episodes.jsonl", "videos/demo.mp4"])
@pytest.mark.parametrize("several", [False, True])
def test_an_evaluation_refuses_a_folder_with_the_users_file(cli, checkpoints, name, several):
    put(f"mine/{name}", "{}")
    suites = f"tabletop,{shipped('envs') / 'tabletop/blocks.yaml'}" if several else "tabletop"
    assert "mine" in cli("eval", checkpoints / "compact", "--out", "mine", env__suite=suites, status=2)
    assert contents("mine") == {name: b"{}"}


def test_filming_again_replaces_only_our_own_videos(cli):
    put("run/eval/after/videos/for the talk.mp4")
    for count in (2, 1):
        cli("eval", "run/latest/merged", "recipe.yaml", "--out", "run/eval/after", eval__videos=count)
    (video,) = read_json("run/eval/after/results.json")["videos"]
    assert contents("run/eval/after/videos").keys() == {"for the talk.mp4", Path(video["file"]).name}


@pytest.mark.parametrize(
    "command",
    [
        "sft run/demos recipe.yaml",
        "sft run/demos recipe.yaml policy.path=run/base",
        "collect recipe.yaml",
        "eval run/base recipe.yaml",
        "merge run/latest/adapter",
        "compare run/eval/before run/eval/after",
    ],
)
def test_a_second_command_with_the_same_out_is_refused(cli, command):
    with lock_folder(Path("out")):
        assert "Another process is writing" in cli(*command.split(), "--out", "out", status=2)


def test_a_running_sft_is_not_taken_for_a_killed_one(cli):
    with lock_folder(Path("out")):
        put("out/.unfinished")
        put("out/adapter/adapter_model.safetensors")
        cli("sft", "run/demos", "recipe.yaml", "--out", "out", policy__path="run/base", status=2)
    assert Path("out/adapter/adapter_model.safetensors").exists()


def test_extending_a_run_keeps_its_evaluation_and_the_users_files_in_its_saves(cli):
    mine = ["saves/000001/notes.txt", "saves/000002/merged/eval/results.json", "saves/2024/notes.txt"]
    for name in mine:
        put(f"run/{name}")
    evaluation = contents("run/eval/after")

    assert "run/eval/after.earlier-1" in cli("train", "recipe.yaml", run__iterations=3)

    assert contents("run/eval/after.earlier-1") == evaluation
    assert "saves/000003" in read_json("run/eval/after/results.json")["checkpoint"]
    assert all(Path("run", name).read_text() == "mine" for name in mine)
    assert contents("run/saves/000001").keys() == {"notes.txt"}
    assert contents("run/saves/000002/merged").keys() == {"eval/results.json"}
    assert [save.name for save in saves.kept_saves(Path("run"))] == ["000002", "000003"]


def test_going_back_to_an_older_save_keeps_the_later_ones():
    later = contents("run/saves/000002")
    saves.point_latest(Path("run"), Path("run/saves/000001"))
    saves.clear_unfinished(Path("run"))
    assert contents("run/saves/000002.superseded-1") == later


def test_going_back_keeps_the_later_metrics():
    metrics = Path("run/metrics.jsonl").read_bytes()
    saves.point_latest(Path("run"), Path("run/saves/000001"))
    with pytest.warns(UserWarning, match="goes back"), lock_run(Path("run"), load_config("recipe.yaml")):
        assert Path("run/metrics.jsonl.earlier-1").read_bytes() == metrics


def test_a_merge_that_the_user_put_in_a_save_is_not_pruned(cli):
    cli("merge", "run/saves/000001/adapter", "--out", "run/saves/000001/merged")
    merged = contents("run/saves/000001/merged")
    saves.prune(Path("run"), keep=1, keep_best=False)
    assert contents("run/saves/000001/merged") == merged


def test_keeping_fewer_saves_is_announced():
    config = load_config("recipe.yaml", {"run.keep_saves": 1})
    with pytest.warns(UserWarning, match="keeps fewer saves"), lock_run(Path("run"), config):
        assert len(saves.kept_saves(Path("run"))) == 2


def test_a_copy_of_a_runs_config_among_other_files_is_only_a_recipe():
    shutil.copy("run/config.yaml", ".")
    put("metrics.jsonl")
    edit_text("config.yaml", "dir: run", "dir: second")
    assert load_run("config.yaml", ())[1] == Path("second")


def test_a_merge_leaves_out_the_results_that_lie_in_its_base(cli):
    shutil.copytree("run/eval/before", "run/base/eval")
    cli("merge", "run/latest/adapter", "--out", "out")
    assert not Path("out/eval").exists()


def test_a_save_of_another_run_is_not_resumed(cli):
    edit_json("run/saves/000002/state.json", run="another")
    assert "two different runs" in cli("train", "recipe.yaml", run__iterations=3, status=2)


def test_an_environment_may_lie_in_a_folder_with_a_comma(project, cli):
    Path("arms, 2026").mkdir()
    shutil.copy("reach.py", "arms, 2026")
    cli("eval", "run/latest/merged", "--out", "again", env__suite="gym:arms, 2026/reach.py:Reach", eval__episodes=1)
    suites = read_json(Path("again/results.json"))["suites"]
    assert [suite["suite"] for suite in suites] == [f"gym:{Path.cwd()}/arms, 2026/reach.py:Reach"]


def test_a_copy_of_a_run_does_not_prune_the_saves_that_it_links_to(cli):
    Path("run/saves").rename("scratch")
    Path("run/saves").symlink_to(Path("scratch").resolve())
    with lock_run(Path("run"), load_config("recipe.yaml")):
        before = contents("scratch")
    shutil.copytree("run", "fork", symlinks=True)
    assert "one folder of saves" in cli("train", "fork/config.yaml", run__iterations=4, status=2)
    assert contents("scratch") == before


def test_a_failed_sft_removes_only_what_it_wrote():
    with pytest.raises(KeyboardInterrupt), lock_folder(Path("out")), marked_unfinished(Path("out")):
        put("out/start/config.json", "ours")
        Path("out/start/linked").symlink_to(Path("run/base").resolve())
        record_start(Path("out"))
        put("out/start/notes.txt")
        put("out/adapter/notes.txt")
        raise KeyboardInterrupt
    assert contents("out").keys() == {"start/notes.txt", "adapter/notes.txt"}
    assert Path("run/base/config.json").exists()


def test_a_file_with_the_name_of_our_lock_stays(cli):
    put("mine/.lock")
    assert "is not a lock" in cli("eval", "run/base", "recipe.yaml", "--out", "mine", status=2)
    assert Path("mine/.lock").read_text() == "mine"


def test_a_held_lock_is_empty():
    with lock_folder(Path("out")):
        assert Path("out/.lock").read_bytes() == b""


def test_sft_names_a_base_that_a_run_will_remove_and_a_suite_that_is_left_out(cli):
    with pytest.warns(UserWarning, match="part of another run"), pytest.warns(UserWarning, match="one for tabletop"):
        cli("sft", "run/demos", "--out", "out", policy__path="run/latest/merged", sft__steps=1)


def test_the_doctor_finds_what_training_would_refuse(cli):
    edit_json("run/base/config.json", state_mean=[9.0] * len(read_json("run/base/config.json")["state_mean"]))
    with lock_folder(Path("run")):
        printed = cli("doctor", "recipe.yaml", status=2)
    assert "Another process is writing" in printed
    assert "began with another config.json" in printed
    assert "no effect on greedy" in cli("doctor", "recipe.yaml", run__dir="new", eval__top_k=2, status=2)


@pytest.mark.parametrize("moved", ["saves/000002/merged", "saves/000002"])
def test_pruning_does_not_follow_a_link(cli, moved):
    Path("run", moved).rename("kept")
    Path("run", moved).symlink_to(Path("kept").resolve())
    before = contents("kept")
    cli("train", "recipe.yaml", run__iterations=3)
    assert contents("kept") == before


def test_pruning_keeps_the_files_that_were_edited(cli):
    shutil.copytree("run/base", "base")
    put("base/README.md", "the base's")
    settings = {"policy__path": "base", "run__dir": "new"}
    cli("train", "recipe.yaml", run__iterations=1, **settings)
    put("new/latest/merged/README.md")
    with pytest.warns(UserWarning, match="README.md has been edited"):
        Checkpoint.find("new/latest/merged")
    (weights,) = Path("new/saves/000001/merged").glob("*.safetensors")
    put(weights)
    cli("train", "recipe.yaml", run__iterations=2, **settings)
    assert contents("new/saves/000001/merged") == {"README.md": b"mine", weights.name: b"mine"}
