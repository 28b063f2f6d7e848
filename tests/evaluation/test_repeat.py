"""Taking an evaluation's settings from its `results.json`."""

import json
import shutil

import pytest

from tests.support import edit_json, read_json
from vla_rl.config.recipes import load_config
from vla_rl.evaluation.repeat import format_value

UNUSUAL = {
    "env__tasks": "lift_blue_block,0",
    "env__max_steps": 9,
    "env__perturb__light": 0.3,
    "env__renderer": "cpu",
    "env__workers": 1,
    "eval__episodes": 2,
    "eval__seeds": 2,
    "eval__temperature": 0.7,
    "eval__top_k": 5,
    "eval__videos": 0,
    "rollout__batch_size": 3,
}


def played(folder):
    header, *lines = (folder / "episodes.jsonl").read_text().splitlines()
    return json.loads(header)["settings"], sorted(lines)


@pytest.mark.slow
def test_the_same_episodes_are_played_again(checkpoints, cli, tmp_path):
    model, first = checkpoints / "compact", tmp_path / "first"
    cli("eval", model, "--out", first, **UNUSUAL)
    cli("eval", model, first / "results.json", "--out", tmp_path / "again", eval__videos=0)
    assert played(tmp_path / "again") == played(first)

    cli("eval", model, first, "--out", tmp_path / "changed", eval__videos=0, eval__seeds=1)
    assert played(tmp_path / "changed")[0] == played(first)[0] | {"seeds": 1}

    edit_json(first / "results.json", given=read_json(first / "results.json")["given"] | {"policy.family": "compact"})
    with pytest.warns(UserWarning, match="not taken from it: policy.family"):
        cli(
            "eval",
            checkpoints / "l1",
            first,
            "--out",
            tmp_path / "other",
            "eval.videos=0",
            "eval.top_k=null",
            policy__stats_key="quiz",
        )

    older = read_json(first / "results.json")
    del older["given"]
    (tmp_path / "older.json").write_text(json.dumps(older | {"format": 4}))
    cli("eval", model, tmp_path / "older.json", "--out", tmp_path / "older", eval__videos=0)
    assert played(tmp_path / "older")[0] == played(first)[0]


@pytest.mark.parametrize(
    ("suite", "env", "given", "advice"),
    [
        ("gym:trap.py:Env", {}, {}, "add env.suite=gym:trap.py:Env"),
        ("remote", {}, {}, "moves a real robot"),
        ("tabletop", {"wrapper": ["trap.py:wrap"]}, {}, "add env.wrapper="),
        ("tabletop", {}, {"policy.family": "trap.py:load"}, "add policy.family=trap.py:load"),
    ],
)
def test_a_results_file_chooses_no_code_and_no_robot(quickstart, cli, tmp_path, suite, env, given, advice):
    path = shutil.copy(quickstart / "eval/before/results.json", tmp_path)
    results = json.loads((tmp_path / "results.json").read_text().replace('"tabletop"', json.dumps(suite)))
    results["suites"][0]["settings"]["env"] = env
    edit_json(path, **results | {"given": given})
    assert advice in cli("eval", quickstart / "base", path, "--out", tmp_path / "out", status=2)


@pytest.mark.parametrize("value", [1e-5, "a: b", [1, "x y"], {"a": [0.5, None]}])
def test_a_value_reads_back_as_it_is_typed(value):
    typed = load_config(None, [f"env.arguments.value={format_value(value)}"])
    assert typed == load_config(None, {"env.arguments.value": value})
