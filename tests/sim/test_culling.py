"""Leaving out what cannot be seen changes no pixel of an OpenGL frame."""

from contextlib import closing

import mujoco
import numpy as np
import pytest

from tests.support.scenes import CUBE, FLOOR, build_scene, capture_of
from vla_rl.sim.rendering.capture import MESH, geom_table
from vla_rl.sim.rendering.culling import Culler
from vla_rl.sim.rendering.opengl_renderer import OpenGlRenderer

ASSETS = f'<mesh name="c" {CUBE}/><material name="mirror" reflectance=".6" rgba=".2 .2 .2 1"/>'
MIRROR = '<geom type="box" size=".3 .3 .02" material="mirror"/>'
SIZE = (32, 48)


def cube(position):
    return f'<geom type="mesh" mesh="c" pos="{position}"/>'


def test_only_what_is_out_of_view_in_the_mirror_too_is_left_out():
    in_view, only_in_mirror, behind = cube("0 0 .2"), cube("0 1.4 1"), cube("0 -3 1")
    model, data = build_scene(MIRROR + in_view + only_in_mirror + behind, ASSETS)
    with closing(OpenGlRenderer(model, SIZE)) as renderer:
        capture = capture_of(renderer, data)
    geoms = geom_table(capture)
    meshes = geoms["type"] == MESH
    with Culler(model, *SIZE).culled(capture):
        assert (geoms["type"][meshes] == MESH).tolist() == [True, True, False]
    assert (geoms["type"][meshes] == MESH).all()

    geoms["pos"][0] = (5, 0, 0)
    with Culler(model, *SIZE).culled(capture):
        assert (geoms["type"][meshes] == MESH).tolist() == [True, False, False]
        assert not capture.flags[mujoco.mjtRndFlag.mjRND_REFLECTION]
    assert capture.flags[mujoco.mjtRndFlag.mjRND_REFLECTION]


@pytest.mark.parametrize(
    "scene",
    [
        {"world": MIRROR + FLOOR},
        {"world": '<geom type="plane" size="0 0 1" material="mirror"/>'},
        {"world": FLOOR + '<light pos="0 0 3" directional="true"/>', "quality": 'shadowsize="128"'},
        {"world": FLOOR, "camera": 'orthographic="true" fovy="2"'},
    ],
    ids=["mirror", "endless mirror", "shadows", "orthographic"],
)
def test_no_pixel_changes_from_any_side(scene):
    rng = np.random.default_rng(0)
    cubes = "".join(cube(" ".join(map(str, position))) for position in rng.uniform((-1, -1, 0), 1, (25, 3)))
    model, data = build_scene(**scene | {"world": scene["world"] + cubes, "assets": ASSETS})
    with closing(OpenGlRenderer(model, SIZE)) as renderer:
        for _ in range(12):
            model.cam_pos[0] = rng.uniform((-0.6, -0.6, 0.1), 1)
            model.cam_quat[0] = rng.normal((1, 0, 0, 0), 0.4)
            mujoco.mju_normalize4(model.cam_quat[0])
            mujoco.mj_forward(model, data)
            capture = capture_of(renderer, data)
            np.testing.assert_array_equal(renderer.draw(capture), renderer.draw_everything(capture))


def test_a_mirror_out_of_view_is_still_drawn_first():
    """Of two geoms in one place, the later one shows."""
    tower = 'type="box" size="1 .2 3"'
    model, data = build_scene(f'<geom {tower} rgba="1 0 0 1"/><geom {tower} material="mirror"/>', ASSETS)
    data.cam_xpos[0] = (0, -1.5, 3.1)
    data.cam_xmat[0] = (1, 0, 0, 0, 0.6, -0.8, 0, 0.8, 0.6)
    with closing(OpenGlRenderer(model, SIZE)) as renderer:
        capture = capture_of(renderer, data)
        frame = renderer.draw(capture)
        np.testing.assert_array_equal(frame, renderer.draw_everything(capture))
    red, green, _ = frame.mean(axis=(0, 1))
    assert red > 2 * green
