"""Which OpenGL renderer MuJoCo gets here, and how long it takes over a frame of the tabletop suite."""

import time
from importlib import import_module
from importlib.util import find_spec

from benchmarks.gpu_check.record import Record, Skipped
from vla_rl.errors import UserError
from vla_rl.sim.protocol import Episode
from vla_rl.sim.registry import find_suite
from vla_rl.sim.rendering.opengl import choose_backend

_IMAGE_SIZE = 256
_FRAMES = 10


def probe(record: Record) -> None:
    if find_spec("mujoco") is None:
        raise Skipped("MuJoCo is not installed.")
    record.update(stage="choosing a backend")
    try:
        backend = choose_backend()
    except UserError as error:
        raise Skipped(str(error)) from None

    record.update(stage="rendering", backend=backend, image_size=_IMAGE_SIZE)
    suite = find_suite("tabletop")
    camera = suite.robot.cameras[0]
    simulator = suite.open((camera,), _IMAGE_SIZE)
    world = simulator.start(Episode(task=0, seed=0, max_steps=1))
    world.image(camera)  # the first frame compiles the shaders
    gl = import_module("OpenGL.GL")  # not before the backend is loaded: importing it binds it to a platform
    record.update(name=gl.glGetString(gl.GL_RENDERER).decode())

    started = time.perf_counter()
    for _ in range(_FRAMES):
        world.image(camera)
    record.update(ms_per_frame=1000 * (time.perf_counter() - started) / _FRAMES)
    simulator.close()
