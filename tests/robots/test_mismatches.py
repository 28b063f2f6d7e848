"""A checkpoint, a dataset and an environment that disagree are refused, and the message names the field."""

import math
import shutil
from dataclasses import replace

import pytest

from tests.robots.support import CAMERAS, QUICK_EVALUATION, as_foreign, suite
from tests.support import edit_json, read_json
from vla_rl import UserError, load_policy
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.robot_record import robot_from_json, robot_to_json

OTHER_ENVIRONMENTS = [
    ({"env__suite": suite("TwoArms"), "env__arguments__hz": 30}, "control_hz"),
    ({"env__suite": suite("TwoArms"), "env__arguments__degrees": "true"}, "action_bounds"),
    ({"env__suite": suite("TwoArms"), "env__arguments__top_width": 24}, "camera_sizes"),
    ({"env__suite": suite("TwoArms"), "env__image_keys__front": "pixels.top"}, "no camera 'top'"),
    ({"env__suite": suite("TwoArms"), "env__state_keys": "[]"}, "state_size"),
    ({"env__suite": suite("Pointer")}, "action_size"),
]


@pytest.mark.parametrize(("env", "field"), OTHER_ENVIRONMENTS)
def test_another_environment_is_refused_before_anything_is_written(two_arms_policy, demos, cli, tmp_path, env, field):
    out = tmp_path / "out"
    assert field in cli("eval", two_arms_policy, "--out", out, status=2, **env)
    assert field in cli("train", "env.tasks=all", policy__path=two_arms_policy, run__dir=out, status=2, **env)
    assert field in cli("sft", demos("TwoArms"), "--out", out, compact__cameras=CAMERAS, status=2, **env)
    assert not out.exists()


def test_a_mismatch_can_be_allowed(two_arms_policy, cli, tmp_path):
    env = {"env__suite": suite("TwoArms"), "env__arguments__hz": 30}
    cli("eval", two_arms_policy, "--out", tmp_path, policy__allow_mismatch="control_hz", **QUICK_EVALUATION, **env)
    assert read_json(tmp_path / "results.json")["suites"][0]["robot"]["control_hz"] == 30


def test_a_dataset_of_another_rate_is_refused_until_its_rate_is_corrected(two_arms_policy, demos, cli, tmp_path):
    dataset = as_foreign(demos("TwoArms", "lerobot"), tmp_path / "dataset", fps=10)
    command = ("sft", dataset, "--out", tmp_path / "out", f"policy.path={two_arms_policy}", "sft.steps=1")
    assert "control_hz: the control rate is 50 and 10 Hz" in cli(*command, status=2)
    cli(*command, demos__control_hz=50)
    assert load_policy(tmp_path / "out/merged").robot.control_hz == 50


def test_actions_beyond_the_robots_bounds_show_other_units(demos, cli, tmp_path):
    dataset = as_foreign(demos("Pointer", "lerobot"), tmp_path / "dataset")
    cli("sft", dataset, "--out", tmp_path / "sft", compact__cameras="top", sft__steps=1)
    policy = load_policy(tmp_path / "sft")
    narrow_robot = replace(LIBERO_ROBOT, cameras=("top",), control_hz=50, clips_actions=False)
    with pytest.raises(UserError, match=r"action_bounds: in column 0, the demonstrated actions run from 2 to"):
        policy.check_robot("mine", narrow_robot)


def test_openvlas_gripper_is_not_forced_on_a_joint(checkpoints, demos, cli, tmp_path):
    settings = {"policy__family": "openvla", "policy__stats_key": "quiz", "policy__cameras": "top"}
    out = tmp_path / "out"
    printed = cli("sft", demos("Pointer"), "--out", out, policy__path=checkpoints / "tokens", status=2, **settings)
    assert "gripper_columns" in printed


def test_files_of_two_robots_are_not_one_dataset(demos, cli, tmp_path):
    env = {"env__suite": suite("TwoArms"), "env__arguments__hz": 30, "env__workers": 1}
    cli("collect", "--out", tmp_path / "both/slow", demos__episodes=1, demos__noise=0, compact__cameras="top", **env)
    shutil.copytree(demos("TwoArms"), tmp_path / "both/fast")
    assert "control_hz" in cli("sft", tmp_path / "both", "--out", tmp_path / "out", compact__cameras="top", status=2)


def test_a_robot_without_bounds_survives_json():
    robot = replace(LIBERO_ROBOT, action_high=(math.inf,) * 7, control_hz=None, camera_sizes={"wrist": (4, 6)})
    content = robot_to_json(robot)
    assert content["action_high"] == [None] * 7
    assert robot_from_json(content, "a file") == robot


@pytest.mark.parametrize("change", [{"control_hz": "fast"}, {"action_low": 3}, {"idle_action": []}])
def test_a_damaged_robot_is_refused(two_arms_policy, tmp_path, change):
    folder = shutil.copytree(two_arms_policy, tmp_path / "policy")
    edit_json(folder / "vla_rl.json", robot=read_json(folder / "vla_rl.json")["robot"] | change)
    with pytest.raises(UserError, match=r"vla_rl\.json.*damaged"):
        load_policy(folder)


def test_statistics_follow_their_robot_to_any_suite_and_refuse_other_poses(checkpoints, demos, cli, tmp_path):
    policy = {"policy__path": checkpoints / "tokens", "policy__family": "openvla", "policy__cameras": "top"}
    cli("sft", demos("Pointer"), "--out", tmp_path / "first", sft__steps=1, sft__batch_size=2, **policy)
    tuned = tmp_path / "first/merged"
    cli("eval", tuned, "--out", tmp_path / "eval", env__suite=suite("Pointer"), **QUICK_EVALUATION)
    assert read_json(tmp_path / "eval/results.json")["success_rate"] == 1

    printed = cli("sft", demos("Watched"), "--out", tmp_path / "second", policy__path=tuned, status=2)
    assert "action_range" in printed
    assert "sft.statistics=dataset" in printed


def test_a_camera_does_not_stand_in_for_another_of_the_environments(cli, tmp_path):
    env = {"env__suite": suite("Watched"), "env__workers": 1}
    cli(
        "collect",
        "--out",
        tmp_path / "demos",
        "demos.format=lerobot",
        demos__episodes=1,
        demos__keep="all",
        compact__cameras="top",
        **env,
    )
    printed = cli("sft", tmp_path / "demos", "--out", tmp_path / "out", compact__cameras="scene", status=2, **env)
    assert "would stand in for the camera 'scene'" in printed


def test_a_checkpoint_does_not_choose_to_move_a_real_robot(two_arms_policy, cli, tmp_path):
    folder = shutil.copytree(two_arms_policy, tmp_path / "policy")
    edit_json(folder / "vla_rl.json", suite="remote")
    assert "add env.suite=remote" in cli("eval", folder, "--out", tmp_path / "out", status=2)
