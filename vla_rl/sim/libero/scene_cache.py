"""The compiled scenes that a worker keeps."""

import gc
import weakref
from collections.abc import Callable, Hashable

from vla_rl.sim.libero.scene import CompiledScene


class SceneCache:
    """A scene takes over 1 GiB, so it is kept only while an episode runs on it, or while it is among the last used."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._scenes: weakref.WeakValueDictionary[Hashable, CompiledScene] = weakref.WeakValueDictionary()
        self._recent_scenes: list[CompiledScene] = []  # the latest last

    def __len__(self) -> int:
        return len(self._scenes)

    def get(self, key: Hashable, build: Callable[[], CompiledScene]) -> CompiledScene:
        scene = self._scenes.get(key)
        if scene is None:
            self._make_room()
            scene = build()
            self._scenes[key] = scene
        self._recent_scenes = [*(other for other in self._recent_scenes if other is not scene), scene]
        return scene

    def _make_room(self) -> None:
        """Let go of the scenes that were used longest ago, until one more fits. An episode may hold on to its own."""
        gc.collect()  # robosuite's objects form cycles, which would keep a dropped scene's memory
        while self._recent_scenes and len(self._scenes) >= self._capacity:
            del self._recent_scenes[0]
            gc.collect()

    def close(self) -> None:
        for scene in self._scenes.values():
            if scene.renderer:
                scene.renderer.close()
        self._scenes.clear()
        self._recent_scenes.clear()
