"""What release 0.1.0 wrote for a gymnasium environment is in the unit range, and keeps that meaning."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from tests.release.support import REACH, read_json
from tests.support import tiny
from vla_rl import load_policy
from vla_rl.config import schema
from vla_rl.data.dataset import Dataset
from vla_rl.serving.model import ServedPolicy

pytestmark = pytest.mark.usefixtures("stored")

MAX_SPEED = 0.1  # the bound of reach's actions
ON_REACH = {"env__suite": REACH, "env__workers": 1, "compact__cameras": "scene"}


def largest_action(evaluation):
    _, *episodes = Path(evaluation, "episodes.jsonl").read_text().splitlines()
    return max(np.abs(json.loads(episode)["actions"]).max() for episode in episodes)


def test_an_old_dataset_teaches_the_unit_range_and_a_new_one_the_robots_units(cli):
    cli("collect", "--out", "new_demos", demos__episodes=5, **ON_REACH)
    for demos, units, bound in (("reach/demos", "unit_range", 1), ("new_demos", "robot", MAX_SPEED)):
        dataset = Dataset.open(demos, ("scene",), schema.Demos())
        assert dataset.action_units == units
        assert np.abs(dataset.all_actions()).max() == pytest.approx(bound)

        cli("sft", demos, "--out", units, compact__cameras="scene", sft__steps=10)
        cli("eval", units, "--out", f"{units}_eval", eval__episodes=1, eval__videos=0, **ON_REACH)
        assert load_policy(units).action_units == units
        assert largest_action(f"{units}_eval") == pytest.approx(bound)

    # An old policy learns the new demonstrations in its own units.
    cli("sft", "new_demos", "--out", "tuned", policy__path="reach/base", sft__steps=1)
    summary = read_json("tuned/dataset.json")
    assert summary["action"]["max"] == pytest.approx([1, 1])
    assert load_policy("tuned/merged").action_units == "unit_range"

    shutil.copytree("reach/demos", "both/old")
    shutil.copytree("new_demos", "both/new")
    assert "action_units" in cli("sft", "both", "--out", "mixed", compact__cameras="scene", status=2)


def test_the_server_scales_an_old_policy_once_it_knows_the_bounds():
    actions = np.array([[1.0, -0.5]])
    served = ServedPolicy("reach/latest/merged", schema.Policy(), None, "cpu")
    with pytest.warns(UserWarning, match="add env.suite=gym:"):
        served.find_action_bounds(schema.Env())
    np.testing.assert_array_equal(served.to_simulator(actions), actions)

    served.find_action_bounds(schema.Env(suite=REACH))
    np.testing.assert_allclose(served.to_simulator(actions), MAX_SPEED * actions, atol=1e-8)


def test_a_run_on_a_published_model_resumes_in_the_units_that_it_began_in(cli):
    base = tiny.openvla(Path("published"), action_size=2, suites=["dot"])
    policy = {"policy__path": base, "policy__family": "openvla", "policy__stats_key": "dot"}
    short = {"rollout__episodes": 2, "rollout__batch_size": 2, "env__max_steps": 2, "eval__episodes": 1}
    settings = {"run__dir": "run", "env__tasks": "red", "eval__videos": 0, **ON_REACH, **policy, **short}
    cli("train", run__iterations=1, **settings)
    assert load_policy("run/latest/merged").action_units == "robot"

    card_path = Path("run/latest/adapter/vla_rl.json")
    card = read_json(card_path)
    format_1_card = {key: card[key] for key in ("policy", "suite", "tasks", "base", "merged")} | {"format": 1}
    card_path.write_text(json.dumps(format_1_card))
    cli("train", run__iterations=2, **settings)
    assert load_policy("run/latest/merged").action_units == "unit_range"
