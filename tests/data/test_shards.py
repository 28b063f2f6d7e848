"""Folders of several datasets or files, which are read as one."""

from dataclasses import replace

import numpy as np
import pytest

from tests.data.foreign import CAMERA, LeRobotFiles, aligned, decoded, libero_demo, read, successes, write_hdf5
from vla_rl import UserError
from vla_rl.sim.robot import LIBERO_ROBOT
from vla_rl.sim.robot_record import robot_to_json

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

SIGNED = [-1, -1, -1, 1, 1, 1]  # the commands of `LeRobotFiles.grasp`


def with_column(key, value):
    files = LeRobotFiles()
    files.add_column(key, "float32", value)
    return files


def gripper_commands(dataset):
    return [episode.labels[:, 6].round(2).tolist() for episode in dataset.episodes[::3]]


def test_datasets_are_found_at_any_depth_and_once(tmp_path):
    for name in ("a", "user/b", "runs/rank_0/id_0"):
        LeRobotFiles().write(tmp_path / name)
    (tmp_path / "latest").symlink_to("a")
    assert decoded(read(tmp_path)) == aligned(0, 1, 2) * 3


def test_what_is_passed_over_beside_hdf5_files_is_named(tmp_path):
    for episode, name in enumerate(("a_demo.hdf5", "b_demo.h5", "old/c_demo.hdf5")):
        write_hdf5(tmp_path / name, [libero_demo(episode)])
    LeRobotFiles().write(tmp_path / "converted")
    with pytest.warns(UserWarning, match=r"Left out .*: b_demo\.h5, converted, old/c_demo\.hdf5"):
        assert decoded(read(tmp_path)) == aligned(0)


def test_a_shard_may_hold_only_failures(tmp_path):
    with_column("next.reward", lambda episode, step: float(step == 5 and episode != 1)).write(tmp_path / "day1")
    with_column("next.reward", lambda episode, step: 0.0).write(tmp_path / "day2")
    assert successes(read(tmp_path)) == [True, False, True, False, False, False]


@pytest.mark.parametrize(
    ("last_rewards", "expected"),
    [
        ([(-1, 0), (-1, -1), (0, 0)], [True, False, True]),
        ([(0, 1), (0, 0), (0, -1)], [True, False, False]),
        ([(0, 1), (-1, 0), (0, 10)], [True, True, True]),  # three conventions
    ],
)
def test_a_files_rewards_are_understood_by_the_others(tmp_path, last_rewards, expected):
    for number, (usual, last) in enumerate(last_rewards):
        write_hdf5(tmp_path / f"{number}_demo.hdf5", [libero_demo(0) | {"rewards": [usual] * 5 + [last]}])
    assert successes(read(tmp_path)) == expected


def test_an_unlabelled_shard_is_named(tmp_path):
    with_column("is_success", lambda episode, step: episode == 0).write(tmp_path / "a")
    LeRobotFiles().write(tmp_path / "b")
    with pytest.warns(UserWarning, match="3 episodes have no 'is_success'.*episode 0 of .*/b"):
        assert successes(read(tmp_path)) == [True, False, False, True, True, True]


def write_joints(root, names):
    files = LeRobotFiles()
    angles = {"pan": 10.0, "lift": 20.0, "elbow": 30.0, "wrist": 40.0}
    for key, stored_names in (("action", names), ("observation.state", {"motors": names})):
        files.add_column(key, "float32", lambda *_: [angles[name] for name in names])
        files.features[key]["names"] = stored_names
    files.write(root)


def test_columns_are_matched_by_name(tmp_path):
    write_joints(tmp_path / "a", ["pan", "lift", "elbow"])
    write_joints(tmp_path / "b", ["elbow", "pan", "lift"])
    rows = [np.hstack([episode.states[0], episode.labels[0]]).tolist() for episode in read(tmp_path).episodes]
    assert rows == [[10, 20, 30] * 2] * 6
    write_joints(tmp_path / "c", ["pan", "lift", "wrist"])
    with pytest.raises(UserError, match=r"pan, lift, elbow in .*/a, and pan, lift, wrist in .*/c"):
        read(tmp_path)


def test_different_views_are_not_one_camera(tmp_path):
    files = LeRobotFiles()
    files.write(tmp_path / "a")
    files.rename(CAMERA, "observation.images.side")
    files.write(tmp_path / "b")
    with pytest.raises(UserError, match=r"images\.front in .*/a, and observation\.images\.side in .*/b"):
        read(tmp_path)


@pytest.mark.parametrize(
    ("conventions", "expected"),
    [
        ([(1, 0), (1, 0), (1, 0), (0, 1)], [SIGNED] * 4),
        ([(-1, 1), (0.98, 0.02)], [SIGNED, [-0.96] * 3 + [0.96] * 3]),
        ([(100, 0), (0, 1)], [SIGNED] * 2),
    ],
)
def test_each_shards_gripper_is_converted_by_its_own_convention(tmp_path, conventions, expected):
    for number, (opened, closed) in enumerate(conventions):
        LeRobotFiles().grasp(opened, closed).write(tmp_path / str(number))
    with pytest.warns(UserWarning, match="part by part"):
        assert gripper_commands(read(tmp_path)) == expected


def test_a_shard_of_ours_does_not_vouch_for_another_writers_gripper(tmp_path):
    ours = LeRobotFiles().grasp(-1, 1)
    ours.info |= {"vla_rl_format": 2, "vla_rl_robot": robot_to_json(LIBERO_ROBOT)}
    ours.write(tmp_path / "a")
    LeRobotFiles().grasp(1, 0).write(tmp_path / "b")
    with pytest.warns(UserWarning, match="part by part"):
        assert gripper_commands(read(tmp_path)) == [SIGNED] * 2


def test_a_shard_that_never_grasps_takes_the_others_convention_if_they_agree(tmp_path):
    LeRobotFiles().grasp(1, 0).write(tmp_path / "a")
    LeRobotFiles().grasp(1, 1).write(tmp_path / "b")
    assert gripper_commands(read(tmp_path)) == [SIGNED, [-1] * 6]
    LeRobotFiles().grasp(0, 1).write(tmp_path / "c")
    with pytest.raises(UserError, match=r"mixes two conventions, and the states of .*/b"):
        read(tmp_path)


def test_an_episode_whose_fingers_contradict_the_convention_is_named(tmp_path):
    demos = []
    for sign in (1, 1, -1):
        commands = np.repeat([-1.0, 1.0], 30)
        fingers = np.where(np.arange(60) < 33, 0.04, 0.0)
        demos.append({"actions": np.outer(sign * commands, np.eye(7)[6]), "obs/ee_states": np.zeros((60, 6))})
        demos[-1]["obs/gripper_states"] = np.outer(fingers, [1, -1])
    with pytest.warns(UserWarning, match="In 1 episodes the fingers open .*demo_2"):
        read(write_hdf5(tmp_path / "a_demo.hdf5", demos), ())


def test_a_gripper_is_not_converted_unasked_for_an_environment_that_declares_none(tmp_path):
    env_robot = replace(LIBERO_ROBOT, gripper_columns=(), finger_column=None)
    opens = LeRobotFiles().grasp(1, 0).write(tmp_path / "opens")
    with pytest.raises(UserError, match=r"declares no gripper.*demos\.gripper=none.*demos\.gripper=one_opens"):
        read(opens, env_robot=env_robot)
    assert gripper_commands(read(opens, env_robot=env_robot, gripper="none")) == [[1, 1, 1, 0, 0, 0]]
    assert gripper_commands(read(opens, env_robot=env_robot, gripper="one_opens")) == [SIGNED]
    assert gripper_commands(read(opens, env_robot=LIBERO_ROBOT)) == [SIGNED]
    signed = LeRobotFiles().grasp(-1, 1).write(tmp_path / "signed")
    assert gripper_commands(read(signed, env_robot=env_robot)) == [SIGNED]
