"""Observations as gymnasium's users give them."""

import gymnasium as gym
import numpy as np
import pytest
import torch

from tests.robots.support import suite
from vla_rl import UserError, make_env
from vla_rl.sim.gymnasium.instructions import InstructionTracker
from vla_rl.sim.gymnasium.observations import ObservationReader, flatten, plain_info, to_rgb
from vla_rl.sim.gymnasium.options import RobotOptions

IMAGE = np.random.default_rng(0).integers(256, size=(6, 8, 3), dtype=np.uint8)
ONE = np.float32([1, 2])
TWO = np.float32([3])


def reader(observation, info=None, renders=False, **options):
    return ObservationReader.from_example(observation, info or {}, RobotOptions(**options), renders)


def instruction(found, observation, info):
    return InstructionTracker(found.instruction_source).read(flatten(observation), info)


@pytest.mark.parametrize(
    ("observation", "cameras", "state"),
    [
        (ONE, [], [1, 2]),
        ([1.0, 2.0], [], [1, 2]),
        ({"top": torch.from_numpy(IMAGE), "state": torch.ones(2)}, ["top"], [1, 1]),
        (IMAGE, ["scene"], []),
        ((IMAGE, ONE, TWO), ["0"], [1, 2, 3]),
        ({"images": {"scene": IMAGE, "wrist": IMAGE}, "state": ONE, "goal": TWO}, ["scene", "wrist"], [1, 2]),
        ({"pixels": IMAGE, "agent_pos": ONE}, ["pixels", "scene"], [1, 2]),
        ({"pixels": {"top": IMAGE}, "agent_pos": ONE, "environment_state": TWO}, ["top"], [1, 2]),
        ({"observation.images.left": IMAGE, "observation.state": ONE}, ["left"], [1, 2]),
        ({"observation": ONE, "achieved_goal": ONE, "desired_goal": TWO}, [], [1, 2, 3]),
        ({"top": IMAGE, "depth": np.ones((6, 8))}, ["top"], []),
        ({"state": {"joints": ONE, "gripper": 3}}, [], [1, 2, 3]),
        ({"hand": {"rgb": IMAGE, "depth": np.ones((6, 8, 1))}, "qpos": ONE, "mission": "go"}, ["hand"], [1, 2]),
    ],
)
def test_the_usual_layouts_need_no_key(observation, cameras, state):
    found = reader(observation)
    assert list(found.image_keys) == cameras
    assert found.state(observation).tolist() == state
    for camera in cameras:
        np.testing.assert_array_equal(found.image(observation, camera), IMAGE)


def test_an_unclear_state_names_the_key_that_settles_it():
    with pytest.raises(UserError, match=r"env\.state_keys"):
        reader({"joints": ONE, "cube": TWO})


@pytest.mark.parametrize(
    ("extra", "unread"),
    [
        ({"goal": {"scene": 255 - IMAGE}}, "goal.scene"),
        ({"seg": {"scene": np.zeros((6, 8, 1), np.int32)}}, "seg.scene"),
        ({"a": {"cam": IMAGE}, "b": {"cam": IMAGE}}, "a.cam, b.cam"),
        ({"heights": np.full((6, 8, 1), 1.7)}, "heights"),
        ({"points": np.zeros((9000, 1, 3))}, "points"),
        ({"frames": np.zeros((4, 6, 8), np.uint8)}, "frames"),
        ({"ranges": np.float32([1, np.inf])}, "ranges"),
    ],
)
def test_other_entries_do_not_displace_the_images(extra, unread):
    observation = extra | {"images": {"scene": IMAGE}}
    with pytest.warns(UserWarning, match=unread):
        found = reader(observation)
    assert (found.image_keys, found.state_size) == ({"scene": "images.scene"}, 0)


def test_a_goal_image_does_not_displace_render():
    with pytest.warns(UserWarning, match=r"goal\.scene"):
        found = reader({"images": {"wrist": IMAGE}, "goal": {"scene": IMAGE}}, renders=True)
    assert found.image_keys == {"wrist": "images.wrist"}


def test_a_further_camera_does_not_make_a_state_necessary():
    with pytest.warns(UserWarning, match="reads no numbers"):
        assert reader({"images": {"scene": IMAGE, "top": IMAGE}, "joints": ONE, "cube": TWO}).state_size == 0


def test_a_state_of_bytes_is_not_a_picture():
    observation = {"state": np.uint8([[1, 2], [3, 4]])}
    assert reader(observation).state(observation).tolist() == [1, 2, 3, 4]


def test_a_fourth_channel_that_holds_something_is_named():
    observation = np.dstack([IMAGE, IMAGE[..., 0]])
    with pytest.warns(UserWarning, match="fourth channel"):
        np.testing.assert_array_equal(reader(observation).image(observation, "scene"), IMAGE)


def test_numbers_that_are_left_unread_beside_images_are_named():
    with pytest.warns(UserWarning, match=r"state_keys=\[joints,cube\]"):
        assert reader({"images": {"scene": IMAGE}, "joints": ONE, "cube": TWO}).state_size == 0


def test_only_a_text_with_a_known_name_is_the_instruction():
    observation = {"state": ONE, "mode": "idle"}
    with pytest.warns(UserWarning, match=r"texts obs\['mode'\]"):
        assert instruction(reader(observation), observation, {}) is None
    info = {"language_instruction": "go"}
    assert instruction(reader(observation, info), observation, info) == "go"


def test_keys_say_which_entry_is_which():
    observation = {"joints": ONE, "cube": TWO, "a": {"cam": IMAGE}, "b": {"cam": 255 - IMAGE}, "x": "go", "y": "stop"}
    found = reader(observation, state_keys="cube,joints", image_keys={"top": "b.cam"}, instruction_key="y")
    assert found.state(observation).tolist() == [3, 1, 2]
    np.testing.assert_array_equal(found.image(observation, "top"), 255 - IMAGE)
    assert instruction(found, observation, {}) == "stop"
    with pytest.raises(UserError, match="Did you mean 'joints'"):
        reader(observation, state_keys="joint", image_keys={"top": "b.cam"})


@pytest.mark.parametrize(
    "image", [IMAGE.transpose(2, 0, 1), IMAGE / 255, IMAGE.astype(int), np.dstack([IMAGE, IMAGE[..., 0]])]
)
def test_images_become_rgb_bytes(image):
    np.testing.assert_array_equal(to_rgb(image, "camera"), IMAGE)


def test_grey_is_repeated_and_other_ranges_are_refused():
    np.testing.assert_array_equal(to_rgb(IMAGE[..., 0], "camera"), IMAGE[..., [0, 0, 0]])
    with pytest.raises(UserError, match="not from 0 to 1"):
        to_rgb(IMAGE / 127 - 1, "camera")


def test_info_is_copied_without_what_cannot_travel():
    info = {"position": np.zeros(2), "nested": {"count": 1, "callback": lambda: 0}}
    copied = plain_info(info)
    info["position"] += 1
    assert copied["position"].tolist() == [0, 0]
    assert copied["nested"] == {"count": 1, "callback": None}


def test_make_env_takes_arguments_and_a_wrapper_and_keeps_the_unit_range():
    options = {"arguments": {"hz": "30"}, "wrapper": "tests.robots.envs:double_reward"}
    with make_env(suite("TwoArms"), image_size=16, **options) as env:
        env.reset(seed=0)
        observation, reward, _, _, info = env.step(np.ones(14))
        assert env.metadata["render_fps"] == 30
        assert env.observation_space.contains(observation)
    np.testing.assert_allclose(observation["state"][:3], [3.14, 1.26, 1.61], atol=1e-6)
    assert (reward, info["env_reward"]) == (0, -2 * info["error"])


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"arguments": {"speed": 1}}, r"(?s)env\.arguments.*speed"),
        ({"wrapper": "tests.robots.envs:triple_reward"}, "Did you mean 'double_reward'"),
        ({"wrapper": "builtins:id"}, "should return the wrapped environment"),
    ],
)
def test_bad_arguments_and_wrappers_are_refused(options, message):
    with pytest.raises(UserError, match=message):
        make_env(suite("TwoArms"), **options)


class SmallSeeds(gym.Env):
    action_space = gym.spaces.Box(-1, 1, (1,))

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        return np.random.RandomState(seed).rand(1), {}

    def step(self, action):
        return np.zeros(1), None, False, False, {}


def test_an_environment_that_takes_only_32_bit_seeds_has_evaluation_starts():
    with make_env("gym:tests.robots.test_observations:SmallSeeds") as env:
        starts = {env.reset(seed=0, options={"init_state": index})[0]["state"][0] for index in range(3)}
        assert len(starts) == 3
        assert env.reset(seed=0)[0]["state"][0] not in starts
        assert env.step(np.zeros(1))[4]["env_reward"] == 0


class OldApi(SmallSeeds):
    def reset(self, *, seed=None, options=None):
        return np.zeros(2)


class Unplugged(SmallSeeds):
    def reset(self, *, seed=None, options=None):
        raise RuntimeError("no camera found")


@pytest.mark.parametrize(("name", "message"), [("OldApi", "and not gym's"), ("Unplugged", "no camera found")])
def test_an_environment_that_cannot_reset_is_refused(name, message):
    with pytest.raises(UserError, match=message):
        make_env(f"gym:tests.robots.test_observations:{name}")
