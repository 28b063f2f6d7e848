"""Stock LIBERO, the oracle for tests and benchmarks."""

import numpy as np

from vla_rl.sim.libero.stock import import_libero

IMAGE_KEYS = {"scene": "agentview_image", "wrist": "robot0_eye_in_hand_image"}


def stock_env(suite, task, **options):
    """Return an env with hard resets that renders every step itself. Only its textures are changed, to linear."""
    env = import_libero(suite.assets).ControlEnv(str(suite.bddl_files[task]), **options)
    if env.env.has_offscreen_renderer:
        build = env.env._initialize_sim

        def build_with_linear_textures():
            build()
            env.sim.model._model.tex_colorspace[:] = 1

        env.env._initialize_sim = build_with_linear_textures
    return env


def stock_state(observation):
    """Return a stock observation's state vector: the hand's position and axis-angle rotation, and the fingers."""
    from robosuite.utils.transform_utils import quat2axisangle

    rotation = quat2axisangle(observation["robot0_eef_quat"].copy())
    return np.concatenate([observation["robot0_eef_pos"], rotation, observation["robot0_gripper_qpos"]])


def physics_state(world):
    """Return MuJoCo's whole state in one of our LIBERO worlds, flattened as stock LIBERO stores it."""
    return world.enter().env.sim.get_state().flatten()
