"""Stock LIBERO, the oracle for tests and benchmarks."""

import numpy as np

from vla_rl.sim.libero.stock import import_libero

IMAGE_KEYS = {"scene": "agentview_image", "wrist": "robot0_eye_in_hand_image"}


def stock_env(suite, task, **options):
    """Hard resets, and robosuite's own renderer at every step. Only the textures are changed, to linear."""
    env = import_libero(suite.assets).ControlEnv(str(suite.bddl_files[task]), **options)
    if env.env.has_offscreen_renderer:
        build = env.env._initialize_sim

        def build_with_linear_textures():
            build()
            env.sim.model._model.tex_colorspace[:] = 1

        env.env._initialize_sim = build_with_linear_textures
    return env


def stock_state(observation):
    from robosuite.utils.transform_utils import quat2axisangle

    rotation = quat2axisangle(observation["robot0_eef_quat"].copy())
    return np.concatenate([observation["robot0_eef_pos"], rotation, observation["robot0_gripper_qpos"]])


def physics_state(world):
    return world.enter().env.sim.get_state().flatten()
