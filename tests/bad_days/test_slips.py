"""A slip that would give a wrong score is refused or named."""

import shutil
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import h5py
import numpy as np
import pytest

from tests.support.damage import edit_text
from vla_rl import UserError
from vla_rl.config import schema
from vla_rl.config.recipes import load_config
from vla_rl.data.dataset import Dataset
from vla_rl.doctor.preflight import check_policy
from vla_rl.plugins import import_user_module, parse_arguments
from vla_rl.serving.model import ServedPolicy
from vla_rl.sim.registry import configured_suite
from vla_rl.sim.task_selection import select_tasks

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


VARIANTS = """
import os
import warnings

import gymnasium as gym
import numpy as np
from reach import Reach

warnings.filterwarnings("ignore")


class Variant(gym.Wrapper):
    shared_seed = None

    def __init__(self, kind):
        super().__init__(Reach(next(iter(Reach.tasks))))
        self.kind = kind

    def reset(self, *, seed=None, options=None):
        Variant.shared_seed = seed
        return self.env.reset(seed=42 if self.kind == "fixed" else seed)

    def step(self, action):
        observation, reward, terminated, truncated, info = self.env.step(action)
        if self.kind == "shared":
            observation = observation + Variant.shared_seed % 7
        if self.kind == "rival":
            info["is_success"] = not info["success"]
        return observation, reward, terminated, truncated, info

    def render(self):
        frame = self.env.render().copy()
        if self.kind == "unseeded":
            frame[0, :8] = np.frombuffer(os.urandom(24), np.uint8).reshape(8, 3)
        return frame
"""
PROBLEMS = {
    "sound": None,
    "fixed": "the same start for every seed",
    "shared": "env.episodes_per_worker=1",
    "unseeded": "two different starts",
    "rival": "disagree",
}


@pytest.mark.parametrize("kind", PROBLEMS)
def test_an_environment_that_would_give_a_wrong_score_is_named_though_it_turns_warnings_off(cli, recwarn, kind):
    Path("variants.py").write_text(VARIANTS)
    settings = {"env__suite": "gym:variants.py:Variant", "env__arguments__kind": kind, "eval__episodes": 5}
    cli("eval", "run/base", "recipe.yaml", "--out", "out", **settings)
    messages = " ".join(str(warning.message) for warning in recwarn)
    assert [text for text in PROBLEMS.values() if text and text in messages] == list(filter(None, [PROBLEMS[kind]]))
    assert "trained with the default env.arguments" in messages  # the base only imitated, on a file of another name


def test_a_change_of_the_working_directory_is_named():
    Path("moves.py").write_text("import os\nos.chdir('run')\n")
    with pytest.warns(UserWarning, match="changed the working directory"):
        import_user_module("moves.py")


def test_a_loss_without_a_gradient_is_named(cli):
    Path("loss.py").write_text("def detached(elements, algo):\n    return elements.logp.detach()\n")
    settings = {"policy__path": "run/base", "run__iterations": 1, "algo__loss": "loss.py:detached"}
    with pytest.warns(UserWarning, match="has no gradient"):
        cli("train", "recipe.yaml", run__dir="new", **settings)


def test_another_evaluations_results_are_not_reported(cli):
    shutil.copy("run/eval/before/results.json", "run/eval/after")
    printed = cli("eval", "run/latest/merged", "recipe.yaml", "--out", "run/eval/after", status=2)
    assert "results.json is of an evaluation with other" in printed


def test_an_instruction_that_is_corrected_in_our_own_files_is_read():
    path = min(Path("run/demos").glob("*.hdf5"))
    with h5py.File(path, "r+") as file:
        file["data"].attrs["problem_info"] = '{"language_instruction": "for all"}'
        file["data/demo_0"].attrs["language_instruction"] = "for one"
    episodes = Dataset.open(path, ("scene",), schema.Demos()).episodes
    assert [episode.instruction for episode in episodes] == ["for one", "for all", "for all", "for all"]


def test_arguments_keep_their_meaning():
    config = load_config("recipe.yaml", {"reward.arguments.goal": np.array([2.0, 3.0])})
    assert parse_arguments(lambda goal: None, config.reward.arguments) == {"goal": [2.0, 3.0]}
    with pytest.warns(UserWarning, match="mode takes text"):
        parse_arguments(lambda mode="on": None, {"mode": False})


def test_a_number_that_is_also_a_tasks_name_is_named():
    suite = configured_suite(schema.Env())
    tasks = tuple(replace(task, name=str(number)) for number, task in enumerate(suite.tasks, start=1))
    with pytest.warns(UserWarning, match="it is '2' and not '1'"):
        select_tasks(SimpleNamespace(tasks=tasks, check_tasks=lambda _: None), [1])


def test_an_instruction_that_is_only_an_attribute_is_named():
    source = (Path(__file__).parents[2] / "examples/arm.py").read_text()
    source = source.replace('{"instruction": "touch the red dot"}', "{}")
    Path("arm.py").write_text(source.replace("max_steps = 8", 'instruction = "touch the red dot"'))
    with pytest.warns(UserWarning, match="so the instruction is 'Arm'"):
        configured_suite(schema.Env(suite="gym:arm.py:Arm"))
