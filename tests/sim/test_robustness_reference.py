"""LIBERO-Plus and LIBERO-PRO against what their own code computed. The cases are whichever the folder holds."""

import os
from contextlib import closing
from functools import cache
from pathlib import Path

import numpy as np
import pytest

from tests.support import reference
from tests.support.libero import physics_state, stock_state
from vla_rl.config.schema import Env
from vla_rl.sim.protocol import Ending, Episode
from vla_rl.sim.registry import find_suite
from vla_rl.sim.task_selection import select_tasks

pytestmark = pytest.mark.usefixtures("robustness_benchmarks")


def case_files():
    folder = Path(os.environ.get("VLA_RL_REFERENCE", os.devnull), "robustness")
    return sorted(path.name for path in folder.glob("p*_*.npz")) or ["none"]


@cache
def load_suite(name, prompts="corrected"):
    return find_suite(name, Env(prompts=prompts))


def load_case(file):
    """Return a case, its suite and its task's number."""
    case = np.load(reference("robustness") / file)
    suite = load_suite(f"libero_{case['benchmark']}")
    name = str(case["name"]) if suite.name == "libero_plus" else f"{case['suite']}/{case['name']}"
    (task,) = select_tasks(suite, [name])
    return case, suite, task


@pytest.mark.parametrize("file", case_files())
def test_robustness_reference_states_and_pixels(file):
    case, suite, task = load_case(file)
    with closing(suite.open(("scene",), len(case["frame"]))) as simulator:
        world = simulator.start(Episode(task, int(case["seed"]), 99, init_state=int(case["init"])))
        np.testing.assert_allclose(world.scene.model.body_pos, case["body_pos"], atol=1e-12)
        np.testing.assert_allclose(world.scene.model.body_quat, case["body_quat"], atol=1e-12)
        np.testing.assert_allclose(world.scene.robot.init_qpos, case["home"], atol=1e-12)
        for step, action in enumerate(case["actions"]):
            assert (world.step(action) is Ending.SUCCESS) == case["success"][step]
            np.testing.assert_allclose(physics_state(world), case["states"][step], atol=1e-9)
            observed = {f"robot0_{key}": case[key][step] for key in ("eef_pos", "eef_quat", "gripper_qpos")}
            np.testing.assert_allclose(world.state(), stock_state(observed), atol=1e-9)

        error = np.abs(world.image("scene").astype(int) - case["frame"][::-1, ::-1])
        assert error.mean() < 0.1  # Mesa builds may differ. What does not depend on Mesa is compared exactly:
        cameras = world._sensor.cameras
        if suite.name == "libero_plus":
            from vla_rl.sim.perturbation.poses import quaternion_to_matrix

            np.testing.assert_array_equal(cameras.scene_pose.position, case["cam_pos"])
            np.testing.assert_allclose(cameras.scene_pose.axes, quaternion_to_matrix(case["cam_quat"]), atol=1e-14)
        if "clean_frame" in case:
            noisy_frame = cameras.sensor_noise.corrupt(case["clean_frame"], len(case["actions"]))
            np.testing.assert_array_equal(noisy_frame, case["frame"])


@pytest.mark.parametrize("file", case_files())
def test_robustness_reference_prompts_and_places(file):
    case, suite, task = load_case(file)
    assert suite.tasks[task].instruction == case["prompt"]
    assert load_suite(suite.name, "published").tasks[task].instruction == case["prompt_published"]

    variant = suite.tasks[task].variant
    assert (variant.kind, variant.task) == (case["kind"], case["task"])
    assert str(case["suite"]).startswith(variant.suite)
    if "index" in case:
        assert sum(other.variant.suite == variant.suite for other in suite.tasks[:task]) == case["index"]


def test_robustness_reference_noise_at_all_50_levels():
    from vla_rl.sim.libero.variants.plus_noise import NoiseStream

    levels = np.load(reference("robustness") / "noise_levels.npz")
    assert len(levels["noisy"]) == 50
    for number, expected in enumerate(levels["noisy"], start=1):
        noisy = NoiseStream(number, np.random.RandomState(number)).corrupt(levels["clean"], step=0)
        np.testing.assert_array_equal(noisy, expected, err_msg=f"noise {number}")
