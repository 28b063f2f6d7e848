"""Runs that were damaged, zipped or moved, and results that were edited."""

import json
import shutil
import warnings
from contextlib import suppress
from pathlib import Path

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from tests.support import edit_json, read_json
from tests.support.damage import contents, mutate, zero_bytes
from vla_rl import UserError, api, load_policy
from vla_rl.checkpoint import saves
from vla_rl.checkpoint.run_folder import lock_run
from vla_rl.config.recipes import load_config
from vla_rl.config.schema import Policy
from vla_rl.display import Silent
from vla_rl.evaluation.episode_log import EpisodeLog
from vla_rl.evaluation.folder import claim_folder
from vla_rl.policies.family import TrainingData
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.preparation import Preparation
from vla_rl.reporting.html import write_run_report
from vla_rl.sim.robot import LIBERO_ROBOT

pytestmark = pytest.mark.usefixtures("project")

RUN = Path("run")
WEIGHTS = Path("run/latest/merged/model.safetensors")


def test_a_damaged_save_gives_way_and_the_run_ends_with_the_same_weights(cli):
    weights = WEIGHTS.read_bytes()
    zero_bytes("run/latest/state/__0_0.distcp")
    with pytest.warns(UserWarning, match=r"state/__0_0\.distcp .* Going back to the save of iteration 1"):
        assert "Resuming after iteration 1" in cli("train", "recipe.yaml")
    assert WEIGHTS.read_bytes() == weights
    assert [line["iteration"] for line in api.metrics(RUN)] == [1, 2]
    assert Path("run/saves/000002.damaged-1/adapter").is_dir()


@pytest.mark.parametrize("damage", [zero_bytes, Path.unlink, lambda path: path.write_bytes(b"")])
@pytest.mark.parametrize("name", ["state.json", "state/.metadata", "adapter/adapter_model.safetensors"])
def test_damage_to_any_file_of_a_save_is_noticed(name, damage):
    damage(RUN / "latest" / name)
    with pytest.warns(UserWarning, match=name):
        saves.set_aside_damaged(RUN)
    assert saves.saved_iteration(RUN) == 1


def test_a_run_without_a_whole_save_is_refused_and_left_as_it_is(cli):
    for save in saves.kept_saves(RUN):
        zero_bytes(save / "state/__0_0.distcp")
    before = contents(RUN)
    assert "no whole save" in cli("train", "recipe.yaml", run__iterations=3, status=2)
    assert contents(RUN) == before


def test_a_save_from_a_later_release_is_not_taken_for_a_damaged_one(cli):
    edit_json("run/latest/state.json", format=99)
    assert "Upgrade vla-rl" in cli("train", "recipe.yaml", run__iterations=3, status=2)
    assert saves.saved_iteration(RUN) == 2


@pytest.mark.parametrize("name", ["adapter/adapter_model.safetensors", "merged/model.safetensors"])
def test_a_damaged_model_in_a_save_is_not_loaded(name):
    zero_bytes(RUN / "latest" / name)
    with pytest.raises(UserError, match=f"{name} .*checksum"):
        load_policy((RUN / "latest" / name).parent)


def test_a_damaged_merged_model_and_evaluation_are_made_again(cli):
    weights = WEIGHTS.read_bytes()
    steps = [record["steps"] for record in read_json("run/eval/after/results.json")["records"]]
    zero_bytes(WEIGHTS)
    Path("run/eval/after/results.json").write_text("{}")
    with pytest.warns(UserWarning, match="merged again"), pytest.warns(UserWarning, match="run again"):
        cli("train", "recipe.yaml")
    assert WEIGHTS.read_bytes() == weights
    assert [record["steps"] for record in read_json("run/eval/after/results.json")["records"]] == steps


def test_a_run_resumes_although_its_last_metrics_line_is_cut(cli):
    path = Path("run/metrics.jsonl")
    cut = path.read_bytes()[:-40]
    path.write_bytes(cut)
    with pytest.warns(UserWarning, match="damaged lines"):
        cli("train", "recipe.yaml", run__iterations=3)
    assert [line["iteration"] for line in api.metrics(RUN)] == [1, 3]
    assert Path("run/metrics.jsonl.damaged-1").read_bytes() == cut


def follow_links(source, destination):
    """As `zip -r` and `scp -r` do."""
    shutil.copytree(source, destination)


def pythons_zip(source, destination):
    """A link to a folder becomes an empty folder."""
    shutil.unpack_archive(shutil.make_archive("archive", "zip", source), destination)


def drop_links(source, destination):
    shutil.copytree(source, destination, ignore=shutil.ignore_patterns("latest", "best"))


@pytest.mark.parametrize("copy", [follow_links, pythons_zip, drop_links])
def test_an_archived_run_merges_and_resumes(cli, copy):
    weights = WEIGHTS.read_bytes()
    copy(RUN, "far/away")
    shutil.rmtree(RUN)
    cli("merge", "far/away/latest/adapter", "--out", "merged")
    assert Path("merged/model.safetensors").read_bytes() == weights
    assert "Resuming after iteration 2" in cli("train", "far/away/config.yaml", run__iterations=3)
    assert Path("far/away/latest").readlink() == Path("saves/000003")
    assert not list(Path("far/away").glob("latest.*"))


@pytest.mark.parametrize("name", ["results.json", "episodes.jsonl"])
@pytest.mark.parametrize("content", [b"{}", b"", b"\x80\xff\x00\n\x01", b"[" * 100_000])
def test_a_broken_evaluation_gives_a_message(cli, name, content):
    Path("run/eval/before", name).write_bytes(content)
    assert name in cli("eval", "run/base", "recipe.yaml", "--out", "run/eval/before", status=2)


@pytest.mark.parametrize("examples", [25, pytest.param(1000, marks=pytest.mark.slow)])
def test_any_edit_of_a_result_gives_a_result_or_a_user_error(examples):
    paths = [Path("run/eval/after", name) for name in ("results.json", "episodes.jsonl")]
    paths += [RUN / "metrics.jsonl", RUN / "inputs.json", RUN / "latest/state.json"]
    readers = [
        lambda: api.compare("run/eval/before", "run/eval/after", "out", {"eval.videos": 0}, display=Silent()),
        lambda: EpisodeLog(Path("run/eval/after")).read(),
        lambda: write_run_report(RUN, "before", "after"),
        lambda: saves.find_damaged_saves(RUN),
    ]

    @settings(max_examples=examples)
    @given(st.sampled_from([paths[0], *paths]), st.data())
    def check(path, data):
        original = path.read_text()
        texts = original.splitlines() if path.suffix == ".jsonl" else [original]
        index = data.draw(st.integers(0, len(texts) - 1))
        texts[index] = json.dumps(mutate(data, json.loads(texts[index])))
        path.write_text("\n".join(texts) + "\n")
        try:
            for read in readers:
                with suppress(UserError), warnings.catch_warnings(action="ignore"):
                    read()
        finally:
            path.write_text(original)
            shutil.rmtree("out", ignore_errors=True)

    check()


def test_a_prepared_base_outlives_a_move_of_the_checkpoint_that_it_came_from(checkpoints, tmp_path):
    base = Checkpoint.find(shutil.copytree(checkpoints / "tokens", tmp_path / "tokens"))
    values = np.random.default_rng(0).uniform(-1, 1, (20, 8))
    preparation = Preparation(base, Policy(family="openvla-oft"), "tabletop", "dataset", LIBERO_ROBOT)
    preparation.write(tmp_path / "start", TrainingData(LIBERO_ROBOT, [values], [values[:, :7]]), seed=0)
    shutil.rmtree(base.folder)
    assert load_policy(tmp_path / "start", family="openvla-oft").action_size == 7


def test_a_link_to_a_save_that_is_gone_does_not_stand_for_an_earlier_one(cli):
    Path("run/saves/000002").rename("run/saves/000002_good")
    assert "000002" in cli("merge", "run/latest/adapter", "--out", "merged", status=2)
    metrics = Path("run/metrics.jsonl").read_text()
    with pytest.warns(UserWarning) as caught, lock_run(Path("run"), load_config("recipe.yaml")):
        assert saves.saved_iteration(Path("run")) == 1
    assert "names saves/000002, which is gone" in str(caught[0].message)
    assert Path("run/metrics.jsonl.earlier-1").read_text() == metrics


def test_a_link_to_where_the_run_was_still_names_its_save():
    Path("run/latest").unlink()
    Path("run/latest").symlink_to("/gone/run/saves/000001")
    assert Checkpoint.find("run/latest/adapter").adapter.folder == Path("run/saves/000001/adapter").resolve()


def test_videos_that_are_gone_are_filmed_again(cli):
    command = ("eval", "run/base", "recipe.yaml", "eval.videos=1", "--out", "run/eval/before")
    cli(*command)
    videos = contents("run/eval/before/videos")
    shutil.rmtree("run/eval/before/videos")
    cli(*command)
    assert len(videos) == 1
    assert contents("run/eval/before/videos").keys() == videos.keys()


def test_an_evaluation_that_is_half_set_aside_is_still_known(monkeypatch):
    folder = Path("run/eval/after")
    rename = Path.rename

    def rename_unless_last(path, target):
        if len(list(folder.iterdir())) == 1:
            raise KeyboardInterrupt
        return rename(path, target)

    monkeypatch.setattr(Path, "rename", rename_unless_last)
    with pytest.raises(KeyboardInterrupt):
        claim_folder(folder, lambda *_: ["weights"], replace=True, display=Silent())
    assert list(contents(folder)) == ["episodes.jsonl"]
