"""HDF5 files as LIBERO, OpenVLA, robomimic and MimicGen write them, and as users edit them."""

import json
import math
from dataclasses import replace

import h5py
import numpy as np
import pytest

from tests.data.foreign import (
    OSC_POSE,
    STEPS,
    aligned,
    codes,
    decoded,
    env_args,
    libero_demo,
    read,
    robomimic_demo,
    successes,
    write_hdf5,
)
from tests.support import read_json
from vla_rl import UserError
from vla_rl.config.schema import Demos
from vla_rl.sim.robot import LIBERO_ROBOT

pytestmark = pytest.mark.filterwarnings("error::UserWarning")

PROBLEM_INFO = json.dumps({"language_instruction": "open the drawer"})
LIBERO_ATTRIBUTES = {"problem_info": PROBLEM_INFO, "bddl_file_name": "a.bddl", "macros_image_convention": "opengl"}
SHIFTED = [(codes(0)[:-1], codes(0)[:-1], codes(0)[1:])]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "KITCHEN_SCENE3_turn_on_the_stove_demo.hdf5"


@pytest.fixture
def image_file(tmp_path):
    return tmp_path / "image.hdf5"


def test_liberos_frame_goes_with_the_next_action(path):
    dataset = read(write_hdf5(path, [libero_demo(0)], **LIBERO_ATTRIBUTES))
    assert decoded(dataset) == SHIFTED
    assert (dataset.episodes[0].instruction, successes(dataset)) == ("open the drawer", [True])
    assert decoded(dataset.with_cameras(("scene",), Demos())) == SHIFTED
    assert decoded(read(path, observed="before_action")) == aligned(0)


def test_openvlas_and_our_own_frames_stay_with_their_actions(path):
    dataset = read(write_hdf5(path, [libero_demo(0)]))
    assert (decoded(dataset), dataset.episodes[0].instruction) == (aligned(0), "turn on the stove")
    assert decoded(read(path, observed="after_action")) == SHIFTED
    assert decoded(read(write_hdf5(path, [libero_demo(0)], vla_rl_format=1, **LIBERO_ATTRIBUTES))) == aligned(0)


@pytest.mark.parametrize(("attributes", "lag", "expected"), [(LIBERO_ATTRIBUTES, 0, aligned(0)), ({}, 1, SHIFTED)])
def test_the_simulators_states_tell_the_timing_better_than_copied_attributes(path, attributes, lag, expected):
    joints = np.random.default_rng(0).normal(size=(STEPS + 1, 7))
    states = np.hstack([np.arange(STEPS)[:, None], joints[:-1], np.zeros((STEPS, 20))])
    demo = libero_demo(0) | {"states": states, "obs/joint_states": joints[lag : lag + STEPS] + 0.01}
    assert decoded(read(write_hdf5(path, [demo], **attributes))) == expected


def test_where_the_file_cannot_tell_the_timing_the_key_is_named(path):
    with pytest.warns(UserWarning, match=r"demos\.observed"):
        assert decoded(read(write_hdf5(path, [libero_demo(0)], problem_info=PROBLEM_INFO))) == aligned(0)


def test_robomimics_file_is_read_in_our_suites_conventions(image_file):
    demo = robomimic_demo(0)
    half = math.sqrt(0.5)  # a quarter turn about z, no turn, and three quarters of a turn about y
    demo["obs/robot0_eef_quat"][:3] = [[0, 0, half, half], [0, 0, 0, 1], [0, half, 0, -half]]
    drawn = np.random.default_rng(0).integers(256, size=(STEPS, 8, 8, 3), dtype=np.uint8)
    demo["obs/robot0_eye_in_hand_image"] = drawn[:, ::-1]
    dataset = read(write_hdf5(image_file, [demo], env_args=env_args()), ("scene", "wrist"))

    (episode,) = dataset.episodes
    assert decoded(dataset) == aligned(0)
    axis_angles = [[0, 0, math.pi / 2], [0, 0, 0], [0, 1.5 * math.pi, 0], [math.pi, 0, 0]]
    np.testing.assert_allclose(episode.states[:4, 3:6], axis_angles, atol=1e-12)
    assert episode.states[0, 6:].tolist() == [0.04, -0.04]
    assert np.array_equal(dataset.frames(episode)["wrist"], drawn[:, ::-1, ::-1])
    assert (episode.instruction, dataset.robot) == ("pick up the red cube", LIBERO_ROBOT)


@pytest.mark.slow
@pytest.mark.filterwarnings("default::UserWarning")
def test_files_recorded_from_stock_robosuite_read_as_our_suite_observes(tmp_path):
    """Record as robomimic and as LIBERO do. Reading must give the observation that came before each action."""
    from vla_rl.sim.libero.simulator import quaternion_to_axis_angle
    from vla_rl.sim.libero.stock import import_robosuite

    robosuite = import_robosuite()
    controller = robosuite.load_controller_config(default_controller="OSC_POSE")
    env = robosuite.make(
        "Lift", robots="Panda", controller_configs=controller, has_offscreen_renderer=False, use_camera_obs=False
    )
    env.modify_observable("robot0_joint_pos", "active", True)
    actions = np.tile([0.5, -0.3, 0.2, 0.3, 0.2, -0.4, 1.0], (STEPS, 1))
    observations = [env.reset()]
    simulator_states = []
    for action in actions:
        simulator_states.append(env.sim.get_state().flatten())
        observations.append(env.step(action)[0])
    stacked = {key: np.stack([observation[key] for observation in observations]) for key in observations[0]}
    axis_angles = [quaternion_to_axis_angle(np.roll(quaternion, 1)) for quaternion in stacked["robot0_eef_quat"]]
    expected = np.hstack([stacked["robot0_eef_pos"], axis_angles, stacked["robot0_gripper_qpos"]])

    demo = {"actions": actions} | {f"obs/{key}": values[:-1] for key, values in stacked.items()}
    dataset = read(write_hdf5(tmp_path / "a.hdf5", [demo], env_args=env_args(controller_configs=controller)), ())
    np.testing.assert_allclose(dataset.episodes[0].states, expected[:-1], atol=1e-5)
    assert dataset.robot.gripper_columns == (6,)

    for rows, steps in ((slice(1, None), STEPS - 1), (slice(None, -1), STEPS)):
        demo = {"actions": actions, "states": simulator_states, "obs/joint_states": stacked["robot0_joint_pos"][rows]}
        demo |= {"obs/ee_states": expected[rows, :6], "obs/gripper_states": expected[rows, 6:]}
        (episode,) = read(write_hdf5(tmp_path / "lift_demo.hdf5", [demo]), ()).episodes
        assert np.array_equal(episode.states, expected[STEPS - steps : -1])


def test_only_robosuites_frames_are_mirrored(image_file):
    write_hdf5(image_file, [robomimic_demo(0)], env_args=json.dumps({"env_name": "Lift", "type": 2}))
    assert read(image_file).episodes[0].orientation == "upright"


def test_robomimics_instruction(image_file):
    def instruction(demo, env_name, **settings):
        return read(write_hdf5(image_file, [demo], env_args=env_args(env_name)), **settings).episodes[0].instruction

    demo = robomimic_demo(0)
    assert instruction(demo, "Stack_D1") == "put the red cube on the green cube"
    assert instruction(demo | {"@ep_meta": json.dumps({"lang": "open the tap"})}, "Kitchen") == "open the tap"
    assert instruction(demo, "ToolHang", instruction="hang it up") == "hang it up"
    with pytest.warns(UserWarning, match=r"demos\.instruction"):
        assert instruction(demo, "ThreePieceAssembly_D0") == "three piece assembly"


@pytest.mark.parametrize("key", ["@language_instruction", "language_instruction", "@instruction"])
def test_each_episode_may_state_its_instruction(path, key):
    demos = [libero_demo(0) | {key: "open the drawer"}, libero_demo(1) | {key: [b"lift", b"it"]}, libero_demo(2)]
    instructions = [episode.instruction for episode in read(write_hdf5(path, demos)).episodes]
    assert instructions == ["open the drawer", "lift it", "turn on the stove"]


def test_an_episodes_array_of_sentences_is_not_joined(path):
    def instruction(sentences):
        demo = libero_demo(0) | {"language_instruction": np.array(sentences, "S")}
        return read(write_hdf5(path, [demo])).episodes[0].instruction

    steps = len(libero_demo(0)["actions"])
    assert instruction(["lift it"] * (steps + 1)) == "lift it"
    assert instruction(["lift it"] * steps + [""]) == "lift it"
    assert instruction(["lift it"] * 2) == "lift it"
    assert instruction([""]) == "turn on the stove"
    with pytest.warns(UserWarning, match=r"several sentences.*demos\.instruction"):
        assert instruction(["lift it", "pick it up"]) == "lift it"


@pytest.mark.parametrize("stored", [["open", "a", "drawer"], ["open ", "a drawer"], list("open a drawer")])
def test_an_instruction_in_pieces_keeps_its_spaces(path, stored):
    write_hdf5(path, [libero_demo(0)], problem_info=json.dumps({"language_instruction": stored}), bddl_file_name="a")
    assert read(path).episodes[0].instruction == "open a drawer"


def test_an_image_that_is_not_read_does_not_turn_the_others(image_file):
    demo = robomimic_demo(0)
    demo["obs/front_rgb"] = demo["obs/agentview_image"]
    write_hdf5(image_file, [demo], env_args=env_args())
    assert read(image_file).episodes[0].orientation == "mirror"
    assert read(image_file, ()).with_cameras(("front",), Demos()).episodes[0].orientation == "rotate"
    with pytest.warns(UserWarning, match=r"front_rgb as LIBERO does.*demos\.orientation=mirror"):
        read(image_file, ("scene", "front"))


def test_env_args_as_users_scripts_write_them(path):
    assert decoded(read(write_hdf5(path, [libero_demo(0)], env_args='{"env_kwargs": null}'))) == aligned(0)
    as_python = str({"lang": "go left", "env_kwargs": {"control_freq": 10, "controller_configs": OSC_POSE}})
    dataset = read(write_hdf5(path, [libero_demo(0)], env_args=as_python))
    assert (dataset.robot.control_hz, dataset.episodes[0].instruction) == (10, "go left")
    for odd in ("{'env': <Lift object>}", env_args(control_freq="fast")):
        with pytest.warns(UserWarning, match="env_args .* is not read"):
            assert decoded(read(write_hdf5(path, [libero_demo(0)], env_args=odd))) == aligned(0)


def test_robomimics_masks(image_file):
    demos = {number: robomimic_demo(number) for number in (0, 2, 10)}
    write_hdf5(image_file, demos, {"train": [10, 2], "valid": [0], "stale": [7], "old": [0, 7]}, env_args=env_args())
    assert decoded(read(image_file)) == aligned(2, 10)
    assert decoded(read(image_file, split="valid")) == aligned(0)
    assert decoded(read(image_file, split="all")) == aligned(0, 2, 10)
    with pytest.raises(UserError, match="Did you mean 'valid'"):
        read(image_file, split="val")
    with pytest.raises(UserError, match="lists demo_7"):
        read(image_file, split="stale")
    with pytest.warns(UserWarning, match="lists demo_7"):
        assert decoded(read(image_file, split="old")) == aligned(0)


@pytest.mark.parametrize(
    "controller",
    [
        OSC_POSE | {"control_delta": False},
        OSC_POSE | {"output_max": [0.1] * 6},
        {"type": "IK_POSE"},
        {"type": "BASIC", "body_parts": {"right": OSC_POSE | {"input_type": "absolute"}}},
    ],
)
def test_another_controllers_actions_are_not_taken_for_liberos(image_file, controller):
    write_hdf5(image_file, [robomimic_demo(0)], env_args=env_args(controller_configs=controller))
    with pytest.warns(UserWarning, match="controller_configs"):
        assert read(image_file).robot.bounds_measured
    with pytest.raises(UserError, match="controller_configs"):
        read(image_file, env_robot=LIBERO_ROBOT)


def test_the_rate_and_robosuite_1_5s_controller_are_read(image_file):
    controller = {"type": "BASIC", "body_parts": {"right": OSC_POSE | {"gripper": {"type": "GRIP"}}}}
    write_hdf5(image_file, [robomimic_demo(0)], env_args=env_args(controller_configs=controller, control_freq=10))
    assert read(image_file).robot == replace(LIBERO_ROBOT, cameras=("scene",), control_hz=10)
    write_hdf5(image_file.with_name("other.hdf5"), [robomimic_demo(0)], env_args=env_args())
    with pytest.raises(UserError, match="control rates differ"):
        read(image_file.parent)


def test_keys_choose_the_images_state_and_actions(image_file):
    demo = robomimic_demo(0) | {"obs/side_image": robomimic_demo(1)["obs/agentview_image"]}
    write_hdf5(image_file, [demo | {"actions_abs": robomimic_demo(2)["actions"]}], env_args=env_args())
    dataset = read(image_file, image_keys=["side_image"], state_keys="robot0_eef_pos,object", action_keys="actions_abs")
    assert (decoded(dataset), dataset.robot.state_size) == ([(codes(1), codes(0), codes(2))], 13)
    with pytest.raises(UserError, match=r"no camera 'wrist'.*agentview_image, side_image"):
        read(image_file, ("wrist",))


@pytest.mark.parametrize(
    ("key", "success", "failure"),
    [
        ("rewards", [0, 0, 0, 1, 1, 0], [0] * 6),
        ("rewards", [-1, -1, -1, -1, -1, 0], [-1] * 6),
        ("rewards", [0] * 6, [0, 0, 0, 0, 0, -1]),
        ("rewards", [-0.1] * 5 + [10], [-0.1] * 6),
        ("rewards", [0, 0, 0, 0, 0, 1], [0, 0, 0, 0, 0, -1]),
        ("@success", True, False),
        ("@success", "True", "False"),
        ("@is_success", 1, 0),
        ("success", [False] * 5 + [True], [False] * 6),
    ],
)
def test_failures_are_told_apart(path, key, success, failure):
    write_hdf5(path, [libero_demo(0) | {key: failure}, libero_demo(1) | {key: success}])
    assert successes(read(path)) == [False, True]
    assert successes(read(path, success_key="none")) == [True, True]


def test_shaped_rewards_need_a_key(path):
    demos = [libero_demo(0) | {"rewards": np.linspace(0.1, top, STEPS, dtype=np.float32)} for top in (0.5, 0.9)]
    write_hdf5(path, [demos[0] | {"dones": [0] * 5 + [1]}, demos[1] | {"dones": [0] * 6}])
    with pytest.warns(UserWarning, match=r"do not tell successes from failures.*demos\.success_reward"):
        read(path)
    assert successes(read(path, success_reward=0.9)) == [False, True]
    assert successes(read(path, success_key="dones")) == [True, False]
    with pytest.raises(UserError, match="has no 'won'"):
        read(path, success_key="won")


def test_an_episode_without_the_others_label_is_named(path):
    demos = [libero_demo(0) | {"@success": False}, libero_demo(1)]
    assert successes(read(write_hdf5(path, demos))) == [False, True]  # the second by its rewards
    del demos[0]["rewards"], demos[1]["rewards"]
    with pytest.warns(UserWarning, match="no 'success'.*count as successes: .*demo_1"):
        assert successes(read(write_hdf5(path, demos))) == [False, True]


def test_a_label_that_is_not_understood_is_named(path):
    with pytest.warns(UserWarning, match="has task_success, which is not read"):
        read(write_hdf5(path, [libero_demo(0) | {"@task_success": "maybe"}]))
    with pytest.raises(UserError, match="holds 'maybe', and should be true or false"):
        read(path, success_key="task_success")


def test_mimicgens_failed_attempts_are_failures(tmp_path):
    demo = robomimic_demo(0)
    del demo["rewards"]
    for name in ("demo.hdf5", "demo_failed.hdf5"):
        write_hdf5(tmp_path / name, [demo], env_args=env_args())
    assert successes(read(tmp_path)) == [True, False]


def test_actions_50_times_too_large_are_named(path):
    demo = libero_demo(2)
    demo["actions"][:, :6] *= 50
    write_hdf5(path, [demo])
    for env_robot in (None, LIBERO_ROBOT):
        with pytest.raises(UserError, match=r"run from 7 to 9\.5 in column 0, outside the range of -1 to 1"):
            read(path, env_robot=env_robot)
    assert read(path, action_units="robot").robot.action_high[0] == pytest.approx(9.5)
    with pytest.warns(UserWarning, match="clipped"):
        read(path, action_units="unit_range")
    with pytest.warns(UserWarning, match=r"7 to 9\.5.*clipped"):  # an expert of ours may give such commands
        read(write_hdf5(path, [demo], vla_rl_format=1))


def test_two_gripper_conventions_in_one_folder_are_named(tmp_path):
    demo = libero_demo(0)
    write_hdf5(tmp_path / "a_demo.hdf5", [demo])
    write_hdf5(tmp_path / "b_demo.hdf5", [demo | {"actions": demo["actions"].clip(0)}])
    with pytest.raises(UserError, match="mixes two conventions"):
        read(tmp_path)


@pytest.mark.parametrize(
    "convert",
    [
        lambda frames: frames.transpose(0, 3, 1, 2),
        lambda frames: frames.transpose(0, 3, 1, 2).astype(np.float32) / 255,
        lambda frames: frames.astype(np.int64),
        lambda frames: np.concatenate([frames, np.full_like(frames[..., :1], 255)], axis=-1),
    ],
)
def test_frames_whose_meaning_is_plain_are_converted(path, convert):
    frames = np.random.default_rng(0).integers(256, size=(STEPS, 8, 10, 3), dtype=np.uint8)
    dataset = read(write_hdf5(path, [libero_demo(0) | {"obs/agentview_rgb": convert(frames)}]), orientation="upright")
    assert np.array_equal(dataset.frames(dataset.episodes[0])["scene"], frames)


@pytest.mark.parametrize(
    ("key", "value", "message"),
    [
        ("actions", np.full((STEPS, 7), b"0.5"), "demo_1/actions holds text"),
        ("actions", np.full((STEPS, 7), "up", object), "demo_1/actions holds text"),
        ("actions", np.full((STEPS, 7), np.nan), "actions holds nan in row 0"),
        ("actions", np.zeros((STEPS, 4, 7)), r"rows of the shape \[4, 7\]"),
        ("actions", np.zeros((STEPS, 6)), "8 state and 6 action values"),
        ("actions", 1.0, "should be an array"),
        ("obs/ee_states", np.full((STEPS, 6), 1e39), r"ee_states holds 1e\+39"),
        ("obs/ee_states", np.zeros((STEPS - 1, 6)), "6 actions, but 5 rows of obs/ee_states"),
        ("obs/agentview_rgb", np.zeros((STEPS + 1, 8, 8, 3), np.uint8), "7 rows of obs/agentview_rgb"),
        ("obs/agentview_rgb", np.zeros((STEPS, 8, 8, 1), np.float32), "Depth and encoded images"),
        ("obs/agentview_rgb", np.full(STEPS, b"JPEG"), "Depth and encoded images"),
        ("obs/agentview_rgb", np.full((STEPS, 8, 8, 3), -0.5), "from -0.5 to -0.5"),
        ("obs/agentview_rgb", h5py.SoftLink("/data/demo_1/obs/agentview_rgb"), "cannot be read|link"),
        ("obs/ee_states", h5py.ExternalLink("gone.hdf5", "states"), r"a link to gone\.hdf5"),
        ("@num_samples", 4, "num_samples is 4"),
    ],
)
def test_odd_values_are_refused_by_name(path, key, value, message):
    with pytest.raises(UserError, match=message):
        decoded(read(write_hdf5(path, [libero_demo(0), libero_demo(1) | {key: value}])))


def test_a_state_under_other_names_is_asked_for_and_other_layouts_are_described(path):
    demo = libero_demo(0)
    demo["obs/qpos"] = demo.pop("obs/ee_states")
    with pytest.raises(UserError, match=r"demos\.state_keys=\[gripper_states,qpos\]"):
        read(write_hdf5(path, [demo]))
    with h5py.File(path, "w") as file:
        file["action"] = file["observations/qpos"] = np.zeros((STEPS, 14))
    with pytest.raises(UserError, match="holds action, observations, and no group 'data'"):
        read(path)


def test_an_empty_episode_is_left_out(path):
    write_hdf5(path, [{"actions": np.zeros(0)}, libero_demo(1)])
    with pytest.warns(UserWarning, match="no steps.*demo_0"):
        assert decoded(read(path)) == aligned(1)


def test_episodes_behind_external_links_keep_their_own_frames(path, tmp_path):
    write_hdf5(tmp_path / "part.hdf5", [libero_demo(1)])
    with h5py.File(write_hdf5(path, [libero_demo(0)]), "r+") as file:
        file["data/demo_1"] = h5py.ExternalLink("part.hdf5", "data/demo_0")
    assert decoded(read(path)) == aligned(0, 1)


def test_arrays_that_are_not_really_there_are_refused(path):
    with h5py.File(write_hdf5(path, [libero_demo(0)]), "r+") as file:
        layout = h5py.VirtualLayout((STEPS, 7), float)
        layout[:] = h5py.VirtualSource("gone.hdf5", "actions", (STEPS, 7))
        file.create_virtual_dataset("data/demo_0/virtual", layout)
        file.create_dataset("data/demo_0/huge", (10**12, 7), float, chunks=(10, 7))
    with pytest.raises(UserError, match="virtual or external"):
        read(path, action_keys="virtual")
    with pytest.raises(UserError, match="1,000,000 is the most"):
        read(path, action_keys="huge")


@pytest.mark.parametrize("folder", [".", "suite"])
def test_what_macos_adds_to_a_folder_is_ignored(tmp_path, folder):
    write_hdf5(tmp_path / folder / "a_demo.hdf5", [libero_demo(0)])
    (tmp_path / "__MACOSX").mkdir()
    for name in (f"{folder}/._a_demo.hdf5", "__MACOSX/a_demo.hdf5", "._b_demo.hdf5"):
        (tmp_path / name).write_bytes(b"\x00\x05\x16\x07")
    assert decoded(read(tmp_path)) == aligned(0)


def test_a_loop_of_links_is_named(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "demos").mkdir()
    (tmp_path / "demos/a.hdf5").symlink_to("a.hdf5")
    with pytest.raises(UserError, match="Too many levels of symbolic links"):
        read("demos/a.hdf5")  # which has the form of a name on the hub
    with pytest.raises(UserError, match=r"a\.hdf5 is not a file, or is a link"):
        read("demos")


def test_sft_imitates_robomimics_training_successes(image_file, cli, tmp_path):
    demos = [robomimic_demo(0), robomimic_demo(1) | {"rewards": np.zeros(STEPS)}, robomimic_demo(2)]
    write_hdf5(image_file, demos, {"train": [0, 1], "valid": [2]}, env_args=env_args())
    settings = {"compact__cameras": "scene", "compact__image_size": 16, "sft__steps": 1, "sft__batch_size": 2}
    printed = cli("sft", image_file, "--out", tmp_path / "out", env__suite="robosuite", **settings)
    assert "Imitating 1 demonstrations" in printed
    assert "split train, success by rewards" in printed
    assert read_json(tmp_path / "out/dataset.json")["action"]["max"][0] == pytest.approx(0.05)
