"""What was demonstrated is what the robot gets, through every command and for every family."""

import numpy as np
import pyarrow.parquet as pq
import pytest

from tests.robots import envs
from tests.robots.support import CAMERAS, QUICK_EVALUATION, as_foreign, pop_actions, suite
from tests.support import edit_json, read_json
from vla_rl import UserError
from vla_rl.config import schema
from vla_rl.data.dataset import Dataset
from vla_rl.serving.model import ServedPolicy

# The demonstrations stay within SWAY of a pose, and a policy within a few times their spread even before it learns.
# A wrong unit, a gripper that is rounded or a column that is clipped is off by 0.3 or more.
TOLERANCE = 10 * envs.SWAY

FAMILIES = {
    "compact": (None, {"compact__cameras": CAMERAS, "compact__image_size": 16}),
    "openvla": ("tokens", {"policy__family": "openvla"}),
    "oft_tokens": ("tokens", {"policy__family": "openvla-oft", "policy__chunk": 2}),
    "oft_new_head": ("tokens", {"policy__family": "openvla-oft", "policy__head": "l1"}),
    "oft_other_head": ("l1", {"policy__chunk": 2}),
    "pi0": ("pi0", {"policy__preset": "pi0_default", "policy__flow_steps": 2}),
    "pi05": ("pi05", {"policy__preset": "pi05_default", "policy__flow_steps": 2}),
    "smolvla": ("smolvla", {"policy__flow_steps": 2, "sft__statistics": "dataset"}),
    "smolvla_from_vlm": ("bare/smolvlm", {"policy__family": "smolvla", "policy__horizon": 4}),
    "vlm": ("bare/paligemma", {"policy__family": "vlm", "policy__head": "regression"}),
    "vlm_other_head": ("vlm-keypoints", {}),
}
QUICK_CASES = [("TwoArms", "oft_other_head"), ("Pointer", "compact")]
CASES = [
    pytest.param(robot, family, marks=() if (robot, family) in QUICK_CASES else pytest.mark.slow)
    for robot in ("TwoArms", "Pointer")
    for family in FAMILIES
]


def assert_demonstrated(actions, robot):
    pose = getattr(envs, robot).pose
    assert len(actions)
    np.testing.assert_allclose(actions, np.broadcast_to(pose, actions.shape), atol=TOLERANCE)


@pytest.mark.parametrize(("robot", "family"), CASES)
def test_the_robot_gets_what_was_demonstrated(checkpoints, demos, cli, tmp_path, robot, family):
    folder, settings = FAMILIES[family]
    if folder:
        settings = settings | {"policy__path": checkpoints / folder, "policy__cameras": CAMERAS}
    log = tmp_path / "actions.jsonl"
    env = {"env__suite": suite(robot), "env__arguments__log": log}
    cli("sft", demos(robot), "--out", tmp_path / "sft", sft__steps=2, sft__batch_size=4, **env, **settings)
    imitated = tmp_path / "sft/merged" if folder else tmp_path / "sft"

    # A run evaluates, trains, merges, and evaluates again.
    run = tmp_path / "run"
    rl = {"run__iterations": 1, "rollout__episodes": 2, "rollout__batch_size": 2, "algo__critic_warmup": 0}
    cli("train", "env.tasks=all", policy__path=imitated, run__dir=run, reward__env=1, **rl, **QUICK_EVALUATION, **env)
    assert_demonstrated(pop_actions(log), robot)
    (evaluated,) = read_json(run / "eval/after/results.json")["suites"]
    assert evaluated["robot"]["control_hz"] == 50
    assert evaluated["robot"]["camera_sizes"]["left"] == [36, 20]

    cli("merge", run / "latest/adapter", "--out", tmp_path / "merged")
    served = ServedPolicy(str(tmp_path / "merged"), schema.Policy(), None, "cpu")
    served.find_action_bounds(schema.Env())
    observation, _ = envs.TwoArms().reset(seed=0)
    images = [observation["pixels"][camera] for camera in served.policy.view.cameras]
    actions = served.policy.predict(images, "pick up the block", observation["agent_pos"])
    assert_demonstrated(actions, robot)
    np.testing.assert_array_equal(served.to_simulator(actions), actions)


@pytest.mark.slow
def test_a_language_model_drives_a_robot_without_cameras(checkpoints, cli, tmp_path):
    log = tmp_path / "actions.jsonl"
    env = {"env__suite": suite("Blind"), "env__arguments__log": log}
    settings = env | {"demos__noise": 0, "sft__steps": 2}
    model = {"policy__path": checkpoints / "bare/llama", "policy__family": "vlm", "policy__chunk": 2}
    rl = {"run__iterations": 1, "rollout__episodes": 2, "rollout__batch_size": 2, "algo__critic_warmup": 0}
    cli("train", "env.tasks=all", run__dir=tmp_path / "run", reward__env=1, **settings | model | rl | QUICK_EVALUATION)
    pop_actions(log)
    cli("eval", tmp_path / "run/latest/merged", "--out", tmp_path / "eval", eval__episodes=2, eval__videos=1, **env)
    assert_demonstrated(pop_actions(log), "Blind")

    # A comparison films only the episodes whose outcome changed.
    log.with_name("jammed").touch()
    cli("eval", tmp_path / "run/latest/merged", "--out", tmp_path / "failed", eval__episodes=2, **env)
    printed = cli("compare", tmp_path / "eval", tmp_path / "failed", "--out", tmp_path / "compared", **env)
    assert "has no cameras" in printed


@pytest.mark.parametrize("layout", ["hdf5", "lerobot"])
@pytest.mark.parametrize("robot", ["TwoArms", "Pointer"])
def test_a_dataset_holds_the_robots_own_units_cameras_and_rate(demos, robot, layout):
    dataset = Dataset.open(demos(robot, layout), ("right", "top"), schema.Demos())
    env = getattr(envs, robot)()

    np.testing.assert_allclose(dataset.all_actions() - env.pose, 0, atol=1.001 * envs.SWAY)
    np.testing.assert_allclose(dataset.robot.action_high, env.action_space.high)
    assert (dataset.action_units, dataset.gripper, dataset.robot.control_hz) == ("robot", "none", 50)
    assert dataset.episodes[0].states.shape == (4, 14 if robot == "TwoArms" else 0)
    frames = dataset.frames(dataset.episodes[0])
    assert {camera: frames[camera].shape[1:3] for camera in frames} == {"right": (18, 32), "top": (24, 40)}


@pytest.mark.parametrize("robot", ["TwoArms", "Pointer"])
def test_someone_elses_dataset_is_in_the_robots_units(demos, cli, tmp_path, robot):
    dataset = as_foreign(demos(robot, "lerobot"), tmp_path / "dataset")
    log = tmp_path / "actions.jsonl"
    cli("sft", dataset, "--out", tmp_path / "sft", compact__cameras="top,left", sft__steps=2)
    settings = QUICK_EVALUATION | {"env__suite": suite(robot), "env__arguments__log": log, "eval__videos": 1}
    cli("eval", tmp_path / "sft", "--out", tmp_path / "eval", **settings)
    assert_demonstrated(pop_actions(log), robot)  # the video's replay included
    assert len(list((tmp_path / "eval/videos").iterdir())) == 1


def test_a_policys_own_episodes_are_recorded_in_the_robots_units(two_arms_policy, cli, tmp_path):
    settings = {"policy__path": two_arms_policy, "demos__source": "policy", "demos__episodes": 1, "env__workers": 1}
    cli("collect", "--out", tmp_path / "demos", env__suite=suite("TwoArms"), compact__cameras="top", **settings)
    assert_demonstrated(Dataset.open(tmp_path / "demos", ("top",), schema.Demos()).all_actions(), "TwoArms")


def test_seven_small_joints_are_not_taken_for_liberos_arm_by_a_second_fine_tuning(demos, cli, tmp_path):
    dataset = as_foreign(demos("Watched", "lerobot"), tmp_path / "dataset")
    log = tmp_path / "actions.jsonl"
    cli("sft", dataset, "--out", tmp_path / "first", compact__cameras="top", sft__steps=1)
    cli("sft", dataset, "--out", tmp_path / "second", policy__path=tmp_path / "first", sft__steps=1)
    settings = QUICK_EVALUATION | {"env__suite": suite("Watched"), "env__arguments__log": log, "eval__videos": 1}
    cli("eval", tmp_path / "second/merged", "--out", tmp_path / "eval", **settings)
    assert_demonstrated(pop_actions(log), "Watched")


def test_a_state_under_other_names_is_asked_for(demos, tmp_path):
    dataset = as_foreign(demos("TwoArms", "lerobot"), tmp_path / "dataset")
    features = read_json(dataset / "meta/info.json")["features"]
    features["joints"] = features.pop("observation.state")
    edit_json(dataset / "meta/info.json", features=features)
    for file in dataset.glob("data/*/*.parquet"):
        pq.write_table(pq.read_table(file).rename_columns({"observation.state": "joints"}), file)

    with pytest.raises(UserError, match=r"demos\.state_keys=\[joints\]"):
        Dataset.open(dataset, (), schema.Demos())
    assert Dataset.open(dataset, (), schema.Demos(state_keys="joints")).robot.state_size == 14
