"""A slip that would give a wrong score is refused or named."""

import shutil
from pathlib import Path

import pytest

from tests.support.damage import edit_text
from vla_rl import UserError
from vla_rl.config import schema
from vla_rl.config.recipes import load_config
from vla_rl.doctor.preflight import check_policy
from vla_rl.serving.model import ServedPolicy
from vla_rl.sim.registry import configured_suite

pytestmark = pytest.mark.usefixtures("project")


def test_a_reward_model_is_checked_against_its_data_and_the_run(cli):
    base = {"policy__path": "run/latest/merged"}
    cli(
        "collect",
        "recipe.yaml",
        "--out",
        "rollouts",
        demos__source="policy",
        demos__keep="all",
        demos__episodes=12,
        **base,
    )
    for part in list(Path("rollouts").glob("*.hdf5")):
        shutil.copy(part, part.with_name(f"copy_{part.name}"))
    command = ("train-reward", "rollouts", "recipe.yaml", "sft.steps=1")
    with pytest.warns(UserWarning, match="may be too high"), pytest.warns(UserWarning, match="part of another run"):
        cli(*command, "--out", "first judge", **base)

    for name, rate in (("slow", 10), ("fast", 500)):
        cli("sft", "run/demos", "recipe.yaml", "--out", name, sft__steps=1, demos__control_hz=rate)
    assert "control_hz" in cli(*command, "--out", "judge", policy__path="slow", demos__control_hz=500, status=2)
    cli(*command, "--out", "judge", policy__path="slow", demos__control_hz=10)
    config = load_config("recipe.yaml", ["policy.path=fast", "env.control_hz=500", "reward.model=judge"])
    with pytest.raises(UserError, match=r"reward\.model: .* disagree in control_hz"):
        check_policy(config, configured_suite(config.env), [0], Path("new"))


def test_a_goal_that_holds_at_the_start_is_named(cli):
    edit_text("reach.py", "success = ", "success = True or ")
    with pytest.warns(UserWarning, match="8 of 8 episodes succeeded at their first step"):
        cli("eval", "run/base", "recipe.yaml", "--out", "out")


def test_serving_for_another_suite_than_the_checkpoints_is_named():
    served = ServedPolicy("run/base", schema.Policy(), None, "cpu")
    with pytest.warns(UserWarning, match="whatever tabletop's is"):
        served.find_action_bounds(schema.Env(suite="tabletop"))
