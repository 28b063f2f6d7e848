"""Today's code opens the files that release 0.1.0 wrote. `write_fixtures.py` lists them.

Only `reach` episodes are compared with stored ones, because what OpenGL renders differs between machines.
"""

from pathlib import Path

import numpy as np
import pytest
import torch
import yaml
from safetensors.torch import load_file

from tests.release.support import (
    FIXTURES,
    REWARDS_RUN,
    SHORT_SFT,
    key_paths,
    policy_outputs,
    read_json,
    read_json_lines,
    state_norms,
)
from vla_rl import api
from vla_rl.checkpoint.state import read_state
from vla_rl.display import Silent

pytestmark = pytest.mark.usefixtures("stored")

EXPECTED = read_json(FIXTURES / "expected.json")
RUNS = ["tabletop", "reach", "critic_prime", "rewards", "format_1"]


def close_to(expected):
    return pytest.approx(expected, rel=2e-3, abs=2e-5)


def assert_contains(actual, expected):
    """Check that two JSON values agree, apart from rounding and from keys that `actual` has gained."""
    if isinstance(expected, dict):
        assert actual.keys() >= expected.keys()
        for key, value in expected.items():
            assert_contains(actual[key], value)
    elif isinstance(expected, list):
        for actual_item, expected_item in zip(actual, expected, strict=True):
            assert_contains(actual_item, expected_item)
    elif isinstance(expected, float):
        assert actual == close_to(expected)
    else:
        assert actual == expected


def journal_state(evaluation):
    """Return what changes when an episode is played into this folder, even one that ends as it did before."""
    journal = Path(evaluation, "episodes.jsonl")
    return journal.read_bytes(), journal.stat().st_mtime_ns


def actions_by_episode(evaluation):
    actions = {}
    for line in read_json_lines(Path(evaluation, "episodes.jsonl"))[1:]:
        episode = line["episode"]
        actions[episode["task"], episode["init_state"]] = line["actions"]
    return actions


def resume(run, recipe, settings):
    """Train a stored run for a third iteration, check what holds on any machine, and return the new metrics."""
    old_metrics = read_json_lines(Path(run, "metrics.jsonl"))
    old_journal = journal_state(f"{run}/eval/before")
    expected = EXPECTED["resumed"][run]

    api.train(recipe, settings | {"run.iterations": 3, "eval.videos": 0}, display=Silent())

    metrics = api.metrics(run)
    assert metrics[:-1] == old_metrics
    assert metrics[-1]["iteration"] == 3
    assert metrics[-1]["optimizer_steps"] == 2
    assert metrics[-1].keys() >= expected["metrics"].keys()
    assert Path(run, "latest").resolve().name == "000003"
    assert state_norms(Path(run, "latest"))["state/step"] == close_to(expected["state"]["state/step"])
    assert journal_state(f"{run}/eval/before") == old_journal
    assert "saves/000003" in read_json(f"{run}/eval/after/results.json")["checkpoint"]
    return metrics[-1]


def assert_same_iteration_as_the_release(run, metrics):
    expected = EXPECTED["resumed"][run]
    for key in expected["metrics"].keys() - {"format"}:
        assert metrics[key] == close_to(expected["metrics"][key]), key
    assert state_norms(Path(run, "latest")) == pytest.approx(expected["state"], rel=2e-3)


@pytest.mark.parametrize(("run", "save_format"), [("tabletop", 2), ("format_1", 1)])
def test_a_tabletop_run_resumes_with_its_buffer_rows(run, save_format):
    assert read_json(f"{run}/latest/state.json")["format"] == save_format

    metrics = resume(run, f"{run}/config.yaml", {})

    # Only the stored rows come from older weights. On new rows alone, this error is that of rounding.
    assert metrics["first_ratio_error"] > 1e-3


@pytest.mark.parametrize("run", ["reach", "critic_prime"])
def test_a_reach_run_resumes_as_it_did_in_the_release(run):
    metrics = resume(run, f"{run}/config.yaml", {})
    assert_same_iteration_as_the_release(run, metrics)


def test_a_run_resumes_with_its_dict_of_reward_arguments_and_its_reward_model_scores():
    metrics = resume("rewards", "quickstart", REWARDS_RUN)
    assert 0 < metrics["reward/model"] < 1
    assert_same_iteration_as_the_release("rewards", metrics)


def test_the_config_of_every_run_and_recipe_is_accepted_and_keeps_its_values(cli):
    paths = [*(Path(run, "config.yaml") for run in RUNS), *Path("recipes").iterdir()]
    for path in paths:
        stored_config = yaml.safe_load(path.read_text())
        printed_config = yaml.safe_load(cli("config", path))
        del stored_config["format"]
        stored_config.get("reward", {}).pop("arguments", None)  # its numbers may be printed as text or as numbers
        assert_contains(printed_config, stored_config)


def test_metrics_and_optimizer_states_are_read():
    for run in RUNS:
        assert api.metrics(run=run) == read_json_lines(f"{run}/metrics.jsonl")
    for run, norms in EXPECTED["state"].items():
        assert state_norms(Path(run, "latest")) == pytest.approx(norms, rel=1e-6)
    assert read_state(folder=Path("tabletop/latest/state"))["skipped_steps"] == 0


def test_checkpoints_predict_what_they_did_in_the_release():
    for checkpoint, outputs in EXPECTED["outputs"].items():
        assert_contains(policy_outputs(checkpoint), outputs)
    for run in RUNS:
        assert_contains(policy_outputs(f"{run}/latest/merged"), EXPECTED["outputs"][f"{run}/latest/adapter"])


def test_adapters_merge_into_the_stored_merged_models():
    for run in RUNS:
        lost = api.merge(adapter=f"{run}/latest/adapter", out=f"merged_{run}", base=None, force=False, display=Silent())
        assert 0 <= lost < 0.05
        merged = load_file(f"merged_{run}/model.safetensors")
        torch.testing.assert_close(merged, load_file(f"{run}/latest/merged/model.safetensors"), rtol=0, atol=1e-6)


def test_stored_fingerprints_still_refuse_a_wrong_base_and_a_second_merge(cli):
    cli("merge", "reach/latest/adapter", "--base", "reach/base", "--force", "--out", "right")
    cli("merge", "reach/latest/adapter", "--base", "rewards/latest/merged", "--out", "wrong", status=2)
    cli("merge", "reach/latest/adapter", "--base", "reach/latest/merged", "--out", "twice", status=2)


@pytest.mark.parametrize(
    ("checkpoint", "run", "folder"),
    [
        ("tabletop/latest/merged", "tabletop", "tabletop/eval/after"),
        ("reach/base", "reach", "reach/eval/before"),
        ("reach/latest/adapter", "reach", "evaluation"),
    ],
)
def test_a_finished_evaluation_is_recognised_and_not_played_again(cli, checkpoint, run, folder):
    old_results = read_json(f"{folder}/results.json")
    old_journal = journal_state(folder)

    results = api.evaluate(checkpoint, folder, recipe=f"{run}/config.yaml", display=Silent())

    assert results["records"] == old_results["records"]
    assert journal_state(folder) == old_journal
    cli("eval", checkpoint, f"{run}/config.yaml", "eval.episodes=7", "--out", folder, status=2)


def test_an_interrupted_evaluation_continues():
    old_results = read_json("evaluation/results.json")
    journal = Path("evaluation/episodes.jsonl")
    lines = journal.read_text().splitlines(keepends=True)
    journal.write_text("".join(lines[:-2]))
    Path("evaluation/results.json").unlink()

    results = api.evaluate("reach/latest/adapter", "evaluation", {"eval.videos": 0}, recipe="reach/config.yaml")

    assert_contains(results["records"], old_results["records"])
    assert journal.read_text().splitlines(keepends=True)[1:-2] == lines[1:-2]
    assert len(read_json_lines(journal)) == len(lines)


def test_a_new_evaluation_equals_the_stored_one_and_compares_with_it(cli):
    results = api.evaluate(
        checkpoint="reach/latest/merged", out="new", settings={}, recipe="reach/config.yaml", display=Silent()
    )

    old_results = read_json("reach/eval/after/results.json")
    assert results == read_json("new/results.json")
    assert key_paths(results) >= key_paths(old_results)
    for key in ("successes", "episodes", "success_rate", "interval", "protocol", "tasks", "records", "faults"):
        assert_contains(results[key], old_results[key])
    new_actions = actions_by_episode("new")
    for episode, actions in actions_by_episode("reach/eval/after").items():
        np.testing.assert_allclose(new_actions[episode], actions, atol=1e-6)

    # The video replays the stored actions, and fails if they no longer lead to the stored outcome.
    comparison = api.compare(
        first="reach/eval/before",
        second="new",
        out="old_new",
        settings={},
        recipe="reach/config.yaml",
        display=Silent(),
    )
    old_comparison = read_json("comparison/comparison.json")
    assert key_paths(comparison) >= key_paths(old_comparison)
    assert len(comparison["videos"]) == 1
    for key in old_comparison.keys() - {"format", "checkpoints"}:
        assert_contains(comparison[key], old_comparison[key])

    cli("compare", "new", "evaluation", "--out", "new_old")
    assert_contains(read_json("new_old/comparison.json"), {"episodes": 12, "gained": 0, "lost": 0, "unpaired": 0})


@pytest.mark.parametrize("dataset", ["tabletop/demos", "lerobot"])
def test_sft_learns_from_a_dataset_what_it_did_in_the_release(cli, dataset):
    expected = EXPECTED["sft"][dataset]

    cli("sft", dataset, *SHORT_SFT, "--out", "imitated")

    description = read_json("imitated/dataset.json")
    for key in expected["dataset"].keys() - {"format"}:
        assert_contains(description[key], expected["dataset"][key])
    assert_contains(policy_outputs("imitated/merged"), expected["outputs"])


@pytest.mark.slow
@pytest.mark.parametrize("run", ["format_1", "critic_prime"])
def test_a_fork_of_an_old_run_ends_as_the_run_does(cli, run):
    iterations = read_json(f"{run}/latest/state.json")["iteration"] + 1
    cli("train", f"{run}/config.yaml", run__iterations=iterations, run__dir="fork", run__fork=run)
    cli("train", f"{run}/config.yaml", run__iterations=iterations)
    torch.testing.assert_close(
        read_state(Path("fork/latest/state")), read_state(Path(run, "latest/state")), rtol=0, atol=0
    )


@pytest.mark.slow
def test_old_runs_are_reported_published_repeated_and_rendered(cli):
    rows = api.report(RUNS, "study", display=Silent())
    rates = [read_json(f"{run}/eval/after/results.json")["success_rate"] for run in RUNS]
    assert sorted(row["success_rate"] for row in rows) == sorted(rates)

    for run in ("format_1", "reach"):
        cli("publish", run, "--out", f"published_{run}")
        assert "95% interval" in Path(f"published_{run}/README.md").read_text()
        assert_contains(policy_outputs(f"published_{run}"), EXPECTED["outputs"][f"{run}/latest/adapter"])

    suite = yaml.safe_load(Path("reach/config.yaml").read_text())["env"]["suite"]
    cli("eval", "published_reach", "reach/eval/after/results.json", "--out", "again", env__suite=suite)
    assert_contains(read_json("again/results.json")["records"], read_json("reach/eval/after/results.json")["records"])
    cli("render", "reach/eval/after", "--episode", 0, "--out", "episode.mp4", env__suite=suite)
    assert Path("episode.mp4").stat().st_size > 0
