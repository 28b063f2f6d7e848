"""The stages of a frame: what is opaque, then its reflection in the mirror, then what is transparent.

Each layer is drawn in three steps. `coverage` finds the nearest triangle at each sample, `surfaces` lights the corners
of those triangles alone, and `shading` colours the samples. A frame depends on its capture and on nothing else.
"""

from typing import Any, NamedTuple

import numpy as np

from vla_rl.sim.rendering.camera import Camera, box_corners, read_camera
from vla_rl.sim.rendering.capture import Mirror, find_mirror, geom_table
from vla_rl.sim.rendering.cpu import framebuffer, limits
from vla_rl.sim.rendering.cpu.clusters import LANES, ClusteredShapes
from vla_rl.sim.rendering.cpu.coverage import rasterize
from vla_rl.sim.rendering.cpu.framebuffer import Framebuffer, make_framebuffer, make_layout
from vla_rl.sim.rendering.cpu.geometry import PROJECTED, View
from vla_rl.sim.rendering.cpu.instances import SKY, InstanceBuilder
from vla_rl.sim.rendering.cpu.lighting import read_lights
from vla_rl.sim.rendering.cpu.mirror import add_reflection, mirror_view, open_mirror
from vla_rl.sim.rendering.cpu.shading import make_shading_memory, shade
from vla_rl.sim.rendering.cpu.surfaces import make_surfaces, prepare_surfaces
from vla_rl.sim.rendering.cpu.textures import load_textures
from vla_rl.sim.rendering.renderer import Renderer


class _Scene(NamedTuple):
    instances: np.ndarray
    lights: np.ndarray
    camera: Camera


class CpuRenderer(Renderer):
    def __init__(self, model: Any, size: int | tuple[int, int], fast: bool = False) -> None:
        super().__init__(model, size, fast)
        limits.check_model(model)
        self._shapes = ClusteredShapes(model)
        self._textures = load_textures(model)
        self._instance_builder = InstanceBuilder(model, self._shapes)

        self._layout = make_layout(anti_aliasing=model.vis.quality.offsamples > 0)
        self._direct = make_framebuffer(self._height, self._width, self._layout)
        self._reflection = make_framebuffer(self._height, self._width, self._layout)
        self._transparent_tiles = make_framebuffer(self._height, self._width, self._layout).tiles
        self._projected = np.zeros(1, PROJECTED)
        self._surfaces = make_surfaces(0)
        self._shading_memory = make_shading_memory()

    @np.errstate(invalid="ignore", over="ignore")  # a geom that the physics threw away fails every test of coverage
    def draw(self, capture: Any) -> np.ndarray:
        geoms = geom_table(capture)
        limits.check_capture(self._model, capture, geoms)
        camera = read_camera(capture, self._height, self._width)
        scene = _Scene(self._instance_builder.build(capture, geoms, camera), read_lights(capture), camera)
        id_count = 1 + LANES * int(scene.instances["cluster_count"].sum())
        if id_count > len(self._surfaces.slots):
            self._surfaces = make_surfaces(id_count)

        view = View(camera.projection, camera.eye, camera.window, np.array([0, 0, 1 / camera.near]), False)
        framebuffer.clear(self._direct.tiles, self._layout, view.window, np.float32(1 / camera.far))
        self._draw_opaque(scene, view, self._direct)
        mirror = find_mirror(capture, geoms, camera.eye)
        if mirror is not None:
            self._draw_reflection(scene, mirror)
        self._draw_transparent(scene, view, self._direct)

        pixels = np.empty((self._height, self._width, 3), np.uint8)
        framebuffer.resolve(self._direct.colors, self._layout, pixels)
        return pixels

    def _draw_opaque(self, scene: _Scene, view: View, target: Framebuffer) -> None:
        opaque = scene.instances[~scene.instances["is_transparent"]]
        self._draw_layer(opaque, scene.lights, view, target, blends=False)

    def _draw_reflection(self, scene: _Scene, mirror: Mirror) -> None:
        view = mirror_view(scene.camera, mirror)
        if view.window.is_empty:
            return
        far_nearness = np.float32(1 / scene.camera.far)
        instance = scene.instances[mirror.geom]
        open_count = open_mirror(instance, view, self._layout, far_nearness, self._direct.tiles, self._reflection.tiles)
        if not open_count:
            return

        geom_of_instance = scene.instances["geom"]
        instances = scene.instances[(geom_of_instance != mirror.geom) & (geom_of_instance != SKY)]
        instances["rgba"][:, :3] *= mirror.reflectance
        camera = scene.camera._replace(projection=view.projection, window=view.window)
        reflected_scene = _Scene(instances, scene.lights, camera)
        self._draw_opaque(reflected_scene, view, self._reflection)
        self._draw_transparent(reflected_scene, view, self._reflection)
        add_reflection(self._reflection.colors.view(np.uint8), view, self._layout, self._direct.colors.view(np.uint8))

    def _draw_transparent(self, scene: _Scene, view: View, target: Framebuffer) -> None:
        """Blend each instance twice, as MuJoCo does: from near to far, and back. Only its nearest surface counts."""
        is_visible = scene.instances["rgba"][:, 3] > 0  # robosuite hides a site by negating its alpha
        instances = scene.instances[scene.instances["is_transparent"] & is_visible]
        if not len(instances):
            return
        instances = instances[instances["distance"].argsort(kind="stable")]
        boxes = box_corners(instances["bounds"], instances["to_world"][:, :, :3], instances["to_world"][:, :, 3])
        layers = []
        for index, box in enumerate(boxes):
            window = scene.camera.cropped_to(box).window
            if not window.is_empty:
                layers.append((instances[index : index + 1], view._replace(window=window)))

        layer_target = target._replace(tiles=self._transparent_tiles)
        for instance, layer_view in layers + layers[::-1]:
            framebuffer.forget_ids(target.tiles, layer_target.tiles, self._layout, layer_view.window)
            self._draw_layer(instance, scene.lights, layer_view, layer_target, blends=True)

    def _draw_layer(
        self, instances: np.ndarray, lights: np.ndarray, view: View, target: Framebuffer, blends: bool
    ) -> None:
        shapes = self._shapes
        rasterize(instances, shapes.clusters, shapes.boxes, view, self._layout, target.tiles, self._projected)
        prepare_surfaces(instances, shapes.triangles, lights, view, self._layout, target.tiles, self._surfaces)
        shade(target, view.window, self._layout, self._surfaces, self._textures, blends, self._shading_memory)
