"""`run.fork`, `run.keep_every`, and the record of what trained a run."""

import shutil
from pathlib import Path

import pytest
import torch

from tests.support import edit_json, read_json
from tests.support.training import reproducible_metrics, saved_state
from vla_rl import __version__
from vla_rl.checkpoint.state import read_state

pytestmark = pytest.mark.usefixtures("project")
FORK = ("train", "recipe.yaml", "run.dir=fork", "run.fork=run/saves/000001")


def test_with_the_same_settings_it_is_its_parent_and_outlives_it(cli):
    cli(*FORK)
    torch.testing.assert_close(saved_state(Path("fork")), saved_state(Path("run")), atol=0, rtol=0)
    assert reproducible_metrics(Path("fork")) == reproducible_metrics(Path("run"))

    record = read_json("fork/provenance.json")
    assert (
        record["fork"]["run"] == read_json("run/latest/state.json")["run"] != read_json("fork/latest/state.json")["run"]
    )
    assert (record["fork"]["iteration"], record["fork"]["changed_settings"]) == (1, {})
    (setup,) = record["setups"]
    assert (setup["code"]["version"], setup["packages"]["torch"]) == (__version__, torch.__version__.partition("+")[0])
    assert setup["hardware"]["device"] == "CPU, 1 thread"
    assert "It is a fork of" in Path("fork/report.html").read_text()

    shutil.rmtree("run")
    cli(*FORK, run__iterations=6, run__keep_every=2, run__keep_saves=1, run__save_every=5)
    assert sorted(save.name for save in Path("fork/saves").iterdir()) == ["000002", "000004", "000006"]
    assert len(read_json("fork/provenance.json")["setups"]) == 1
    assert "Give that again to keep those saves" in cli(*FORK, run__iterations=7, status=2)


def test_a_parent_is_found_through_a_link_to_its_saves_and_passes_on_its_score(cli, tmp_path):
    Path("run/saves").rename(tmp_path / "other disk")
    Path("run/saves").symlink_to(tmp_path / "other disk")
    edit_json("run/saves/000001/state.json", score=2.0)  # which no later save can beat
    with pytest.warns(UserWarning, match=r"Changing sft\.steps makes no new one"):
        cli(*FORK, run__fork="run/saves/1", run__keep_best=True, sft__steps=61)
    assert read_json("fork/provenance.json")["fork"]["changed_settings"] == {"sft.steps": [60, 61]}
    assert Path("fork/best").resolve().name == "000001"

    cli("publish", "run", "--out", "model")
    assert "| sft.steps | 60 |" in Path("model/README.md").read_text()
    cli("publish", "fork", "--out", "forked model")
    _, parent_settings = Path("forked model/README.md").read_text().split("had these settings instead")
    assert "| sft.steps | 60 |" in parent_settings


@pytest.mark.slow
def test_another_algorithm_keeps_the_policy_and_its_optimizer(cli):
    parent = read_state(Path("run/saves/000001/state"))
    cli(*FORK, algo__name="grpo", algo__group_size=2, lora__alpha=16)
    first = read_state(Path("fork/saves/000001/state"))
    torch.testing.assert_close(first, {key: parent[key] for key in parent if "value_head" not in key}, atol=0, rtol=0)
    assert read_json("fork/provenance.json")["fork"]["changed_settings"]["algo.name"] == ["ppo", "grpo"]

    with pytest.warns(UserWarning, match=r"critic starts untrained.* 2 \+ N"):
        printed = cli("train", "recipe.yaml", run__dir="back", run__fork="fork", run__iterations=3)
    assert "These start anew: value_head." in printed


@pytest.mark.slow
def test_kept_episodes_go_along_unless_the_reward_changes(cli):
    keeping = {"rollout__keep_iterations": 2, "policy__path": "run/base", "run__iterations": 3, "run__keep_saves": 3}
    cli("train", "recipe.yaml", run__dir="parent", **keeping)
    cli("train", "recipe.yaml", run__dir="same", run__fork="parent/saves/000002", learner__ranks=1, **keeping)
    torch.testing.assert_close(saved_state(Path("same")), saved_state(Path("parent")), atol=0, rtol=0)
    printed = cli("train", "recipe.yaml", run__dir="other", run__fork="parent/saves/000002", algo__gamma=0.5, **keeping)
    assert "left behind, since algo.gamma changed" in printed
    assert not list(Path("other/saves/000002").glob("buffer-*"))

    Path("reward.py").write_text("def distance(rollout):\n    return 1.0\n")
    printed = cli("train", "recipe.yaml", run__dir="edited", run__fork="parent/saves/000002", **keeping)
    assert "left behind, since reward.function changed" in printed


@pytest.mark.slow
def test_the_doctor_tries_the_parents_base_and_sees_a_recording_in_the_way(cli):
    printed = cli("doctor", *FORK[1:])
    assert f"compact in {Path('run/base').resolve()}" in printed

    Path("run/dataset").mkdir()
    Path("run/dataset/notes.txt").write_text("mine")
    assert "holds no recording" in cli("doctor", "recipe.yaml", run__dir="run", run__record=True, status=2)


@pytest.mark.slow
def test_it_may_have_more_ranks(cli):
    cli(*FORK, learner__ranks=2)
    first, parent = (read_state(Path(run, "saves/000001/state")) for run in ("fork", "run"))
    torch.testing.assert_close(first, parent, atol=0, rtol=0)


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        ("run.fork=run/saves/000007", "has 000001, 000002, and run.keep_every keeps more"),
        ("run.fork=run", "Set run.iterations above that"),
        ("lora.rank=2", "has trained weights that this run lacks"),
        ("tune.head=full", "has trained weights that this run lacks"),
        ("lora.alpha=3", "scales its adapters by 1"),
        ("policy.path=run/latest/merged", "trained on other weights than policy.path"),
    ],
)
def test_what_would_not_be_the_saves_policy_is_refused(cli, setting, message):
    assert message in cli(*FORK, setting, status=2)
    assert not Path("fork").exists()


def test_a_damaged_save_is_refused(cli):
    Path("run/saves/000001/adapter/adapter_model.safetensors").write_bytes(b"")
    assert "Fork another save" in cli(*FORK, status=2)


@pytest.mark.slow
def test_another_setup_is_added_to_the_record(cli):
    (setup,) = read_json("run/provenance.json")["setups"]
    edit_json("run/provenance.json", setups=[setup | {"packages": {"torch": "1.0"}}])
    cli("train", "recipe.yaml", run__iterations=3)
    assert [setup["after_iteration"] for setup in read_json("run/provenance.json")["setups"]] == [0, 2]
