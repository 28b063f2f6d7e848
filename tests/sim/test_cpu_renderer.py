"""The rasteriser against MuJoCo's OpenGL renderer."""

import subprocess
import sys
from contextlib import closing

import numpy as np
import pytest

from tests.support.scenes import BALL, CHECKER, CUBE, FLOOR, build_scene, capture_of
from vla_rl import UserError, make_env, make_vector_env
from vla_rl.config.schema import Env
from vla_rl.sim.registry import find_suite
from vla_rl.sim.rendering.capture import GEOM, geom_table
from vla_rl.sim.rendering.cpu.renderer import CpuRenderer
from vla_rl.sim.rendering.cpu.vectors import power
from vla_rl.sim.rendering.opengl_renderer import OpenGlRenderer

SIZE = (61, 90)  # not a whole number of tiles
MIRROR = '<material name="mirror" reflectance=".6" rgba=".2 .2 .2 1"/>'
GLASS = '<geom type="box" size=".2 .02 .2" pos=".1 -.3 .3" rgba=".1 1 .3 .3"/>'
SKY = '<texture type="skybox" builtin="gradient" rgb1=".2 .5 1" rgb2="1 .6 0" width="32" height="192"/>'


def textured(kind, material="", texture=CHECKER):
    return f'<texture name="t" type="{kind}" {texture}/><material name="m" texture="t" {material}/>'


SCENES = {
    "primitives": {
        "world": FLOOR
        + BALL
        + '<geom type="box" size=".1 .05 .15" pos="-.4 0 .2" euler="10 20 30" rgba=".2 1 .2 1"/>'
        + '<geom type="cylinder" size=".08 .15" pos=".4 0 .2" euler="50 0 0" rgba=".2 .2 1 1"/>'
        + '<geom type="capsule" size=".07 .15" pos="-.2 -.4 .1" euler="0 80 20" rgba="1 1 .2 1"/>'
        + '<geom type="ellipsoid" size=".15 .05 .1" pos=".25 -.4 .1" rgba="1 .2 1 1"/>'
    },
    "no anti-aliasing": {"world": FLOOR + BALL, "quality": 'shadowsize="0" offsamples="0"'},
    "mesh": {"assets": f'<mesh name="c" {CUBE}/>', "world": '<geom type="mesh" mesh="c" euler="20 30 40"/>'},
    "spot light": {
        "assets": '<material name="shiny" specular="1" shininess=".4" emission=".2" rgba=".6 .3 .2 1"/>',
        "world": '<light pos=".3 -.4 1" dir="-.2 .4 -1" cutoff="30" exponent="5" attenuation=".5 .3 .4"/>'
        + FLOOR
        + '<geom type="sphere" size=".25" pos="0 0 .25" material="shiny"/>',
    },
    "light without a cone": {"world": FLOOR + BALL + '<light pos=".3 -.3 .6" cutoff="180" exponent="10"/>'},
    "no light": {"world": FLOOR + BALL, "visual": '<headlight active="0"/>'},
    "flat texture": {
        "assets": textured("2d", 'texrepeat="3 5"'),
        "world": '<geom type="plane" size="2 3 .2" material="m"/>',
    },
    "uniform texture": {
        "assets": textured("2d", 'texrepeat="7 9" texuniform="true"'),
        "world": '<geom type="box" size=".5 .3 .01" material="m"/>',
    },
    "srgb texture": {
        "assets": textured("2d", texture=CHECKER + ' colorspace="sRGB"'),
        "world": '<geom type="plane" size="1 1 1" material="m"/>',
    },
    "texture coordinates": {
        "assets": textured("2d")
        + '<mesh name="c" vertex="0 0 0 .5 0 0 0 .5 0 0 0 .5" texcoord="0 0 2 0 0 1.5 .7 .9" '
        + 'face="0 2 1 0 1 3 0 3 2 1 2 3"/>',
        "world": '<geom type="mesh" mesh="c" material="m" euler="0 0 -110"/>',
    },
    "sky": {"assets": SKY, "world": BALL, "camera": 'fovy="120"'},
    "endless plane": {
        "assets": textured("2d", 'texrepeat="2 2" texuniform="true"'),
        "world": '<geom type="plane" size="0 0 .1" material="m"/>',
    },
    "plane from behind": {"world": BALL + '<geom type="plane" size=".4 .4 .1" pos="0 0 .4" euler="180 0 0"/>'},
    "near plane": {
        "world": FLOOR + '<geom type="box" size=".05 2 .05" pos=".1 -1 .7"/>',
        "visual": '<map znear=".3"/>',
    },
    "transparency": {"world": FLOOR + BALL + GLASS + '<geom size=".1" pos=".1 -.5 .45" rgba="0 0 1 .4"/>'},
    "mirror plane": {
        "assets": MIRROR,
        "world": '<geom type="plane" size=".7 .7 .1" material="mirror"/>'
        + BALL
        + GLASS
        + '<geom type="box" size=".1 .1 .2" pos="-.35 0 0" rgba="1 1 1 1"/>',  # reaches through the mirror
    },
    "mirror box": {
        "assets": MIRROR,
        "world": '<geom type="box" size=".4 .2 .1" pos="0 0 -.05" material="mirror"/>'
        '<geom type="box" size=".1 .4 .01" pos="-.6 0 0" material="mirror"/>'  # only the first one reflects
        '<geom type="box" size=".8 .05 .2" pos="0 .1 .3" rgba="1 1 0 1"/>',
    },
}


def assert_close_frames(frame, expected):
    errors = np.abs(frame.astype(int) - expected)
    assert expected.std() > 5  # there is something to see
    assert errors.mean() < 0.5
    assert (errors > 8).mean() < 0.005


def assert_looks_as_in_opengl(model, data):
    with closing(OpenGlRenderer(model, SIZE)) as opengl:
        expected = opengl.draw(capture_of(opengl, data))
    renderer = CpuRenderer(model, SIZE)
    assert_close_frames(renderer.draw(capture_of(renderer, data)), expected)


@pytest.mark.parametrize("name", SCENES)
def test_a_scene_looks_as_it_does_in_opengl(name):
    assert_looks_as_in_opengl(*build_scene(**SCENES[name]))


def test_each_face_of_a_cube_texture_lies_as_in_opengl():
    front = '<geom type="box" size=".2 .2 .2" pos="-.35 0 0" euler="0 0 35" material="m"/>'
    back = '<geom type="box" size=".2 .2 .2" pos=".35 0 0" euler="180 0 50" material="m"/>'
    model, data = build_scene(front + back, textured("cube", texture='builtin="flat" width="32"'))
    face, row, column = np.mgrid[:6, :32, :32]
    colors = np.stack([40 * face, 8 * row, 8 * column], axis=-1)
    fade = np.sin(np.pi * row / 31) * np.sin(np.pi * column / 31)  # to black at the edges, across which Mesa blends
    model.tex_data[:] = (colors * fade[..., None]).ravel()
    assert_looks_as_in_opengl(model, data)


def test_a_frame_does_not_depend_on_the_frames_before_it():
    scene = SCENES["mirror plane"]
    textured_ball = '<geom size=".2" pos=".3 .2 .2" material="m"/>'
    model, data = build_scene(textured_ball + scene["world"], scene["assets"] + textured("cube"))
    renderer = CpuRenderer(model, 256)
    captures = []
    for position in np.random.default_rng(0).uniform((-0.3, -1.1, 0.4), (0.3, -0.5, 0.8), (30, 3)):
        data.cam_xpos[0] = position
        captures.append(capture_of(renderer, data))
    forwards = [renderer.draw(capture) for capture in captures]
    backwards = [renderer.draw(capture) for capture in reversed(captures)]
    assert not np.array_equal(forwards[0], forwards[1])
    np.testing.assert_array_equal(forwards, backwards[::-1])


@pytest.mark.parametrize("value", [np.nan, np.inf, 1e30])
def test_a_geom_that_the_physics_threw_away_is_not_drawn(value):
    scene = SCENES["texture coordinates"]
    model, data = build_scene(**scene | {"world": scene["world"] + GLASS + FLOOR})
    renderer = CpuRenderer(model, SIZE)
    data.geom_xpos[:2] = (0, -50, 0)
    expected = renderer.draw(capture_of(renderer, data))
    data.geom_xpos[:2] = value
    np.testing.assert_array_equal(renderer.draw(capture_of(renderer, data)), expected)

    data.cam_xpos[0] = value
    assert not renderer.draw(capture_of(renderer, data)).any()


@pytest.mark.parametrize(
    ("feature", "scene"),
    [
        ("shadows", {"world": BALL + '<light pos="0 0 2"/>', "quality": 'shadowsize="64"'}),
        ("haze", {"assets": SKY, "world": '<geom type="plane" size="0 0 1"/>'}),
        ("orthographic", {"world": BALL, "camera": 'orthographic="true"'}),
        ("point or image lights", {"world": BALL + '<light type="point"/>'}),
        (
            "height fields",
            {
                "assets": '<hfield name="h" nrow="2" ncol="2" size="1 1 1 1"/>',
                "world": '<geom type="hfield" hfield="h"/>',
            },
        ),
        ("type flex", {"world": '<flexcomp name="f" type="grid" count="2 2 1" dim="2" spacing=".1 .1 .1"/>'}),
    ],
)
def test_what_it_cannot_draw_is_refused_by_name(feature, scene):
    model, data = build_scene(**scene)
    renderer = CpuRenderer(model, SIZE)
    with pytest.raises(UserError, match=f"cannot draw .*{feature}.*env.renderer=opengl"):
        renderer.draw(capture_of(renderer, data))


@pytest.mark.parametrize("suite", ["metaworld", "aloha"])
def test_a_suite_with_shadows_is_refused_before_it_is_built(suite):
    with pytest.raises(UserError, match=r"shadows\. Add env\.render_quality=fast"):
        find_suite(suite, Env(renderer="cpu"))


def test_the_table_of_geoms_holds_what_the_bindings_read():
    model, data = build_scene(**SCENES["spot light"])
    capture = capture_of(CpuRenderer(model, 8), data)
    capture.geoms[1].label = "ball"
    capture.geoms[1].transparent = 1
    for geom, record in zip(capture.geoms[: capture.ngeom], geom_table(capture), strict=True):
        for field in GEOM.names:
            value = getattr(geom, field)
            np.testing.assert_array_equal(record[field], value.encode() if field == "label" else value)


def test_the_quick_power_is_as_close_as_it_says():
    bases = np.concatenate([np.linspace(0, 1, 101), np.linspace(0.97, 1, 101)]).astype(np.float32)
    for exponent in np.float32([0, 1, 10, 128]):
        powers = [power(base, exponent) for base in bases]
        np.testing.assert_allclose(powers, bases**exponent, atol=0.002)


def frames_after_moving(suite, **options):
    with make_env(suite, image_size=96, **options) as env:
        env.reset(seed=3)
        for _ in range(5):
            observation, *_ = env.step(0.5 * env.action_space.high)
    return np.stack(list(observation["images"].values()))


@pytest.mark.usefixtures("libero_assets")
@pytest.mark.parametrize(
    ("suite", "options"),
    [
        ("tabletop", {}),
        pytest.param("libero_goal", {}, marks=pytest.mark.slow),
        pytest.param("libero_10", {"task": 9}, marks=pytest.mark.slow),
        pytest.param("robosuite", {}, marks=pytest.mark.slow),
        pytest.param("metaworld", {"render_quality": "fast"}, marks=pytest.mark.slow),
        pytest.param("aloha", {"render_quality": "fast"}, marks=pytest.mark.slow),
    ],
)
def test_a_suites_frames_are_close_to_opengls(suite, options):
    expected = frames_after_moving(suite, **options)
    frames = frames_after_moving(suite, renderer="cpu", **options)
    assert not np.array_equal(frames, expected)
    assert_close_frames(frames, expected)


def test_frames_do_not_depend_on_the_number_of_workers():
    frames = []
    for workers in (1, 2):
        with closing(make_vector_env("tabletop", num_envs=3, workers=workers, image_size=48, renderer="cpu")) as envs:
            envs.reset(seed=0)
            observation, *_ = envs.step(np.full((3, 7), 0.5))
            frames.append(observation["images"]["wrist"].copy())
    assert frames[0].any()
    np.testing.assert_array_equal(*frames)


@pytest.mark.usefixtures("libero_assets")
@pytest.mark.parametrize(
    "arguments",
    [
        "'libero_goal'",
        pytest.param("'metaworld', render_quality='fast'", marks=pytest.mark.slow),
        pytest.param("'aloha', render_quality='fast'", marks=pytest.mark.slow),
    ],
)
def test_no_opengl_library_is_loaded(arguments, monkeypatch):
    monkeypatch.delenv("MUJOCO_GL", raising=False)
    script = (
        f"import vla_rl; env = vla_rl.make_env({arguments}, renderer='cpu', image_size=32); "
        "assert all(image.any() for image in env.reset()[0]['images'].values()); "
        "print(open('/proc/self/maps').read())"
    )
    libraries = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout
    assert "libmujoco" in libraries
    assert [name for name in ("libGL", "libEGL", "libOSMesa", "libOpenGL") if name in libraries] == []
