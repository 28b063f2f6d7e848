"""Small MuJoCo scenes, each with one feature that a renderer must get right."""

import mujoco

CUBE = 'vertex="-1 -1 -1  1 -1 -1  -1 1 -1  1 1 -1  -1 -1 1  1 -1 1  -1 1 1  1 1 1" scale=".1 .1 .1"'
CHECKER = 'builtin="checker" rgb1="1 .9 .2" rgb2=".1 .2 .9" width="64" height="64"'
FLOOR = '<geom type="plane" size="1 1 .1" rgba=".5 .5 .5 1"/>'
BALL = '<geom type="sphere" size=".15" pos="0 0 .25" rgba="1 .2 .2 1"/>'


def build_scene(world, assets="", visual="", camera="", quality='shadowsize="0"'):
    """Return a model and its data. The camera `eye` looks down at the origin from the side."""
    model = mujoco.MjModel.from_xml_string(f"""
        <mujoco>
          <visual><quality {quality}/>{visual}</visual>
          <statistic extent="1" center="0 0 0"/>
          <asset>{assets}</asset>
          <worldbody><camera name="eye" pos=".03 -1.1 .83" xyaxes="1 .04 0 0 .6 .8" {camera}/>{world}</worldbody>
        </mujoco>""")
    data = mujoco.MjData(model)
    mujoco.mj_forward(model, data)
    return model, data


def capture_of(renderer, data):
    capture = renderer.new_capture()
    renderer.capture(data, "eye", capture)
    return capture
