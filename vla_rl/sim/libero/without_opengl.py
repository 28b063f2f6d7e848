"""Importing robosuite on a machine without OpenGL. It would load that for its own contexts, and through OpenCV."""

import os
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from types import ModuleType
from typing import Any
from unittest.mock import patch

from vla_rl.sim.rendering.opengl import create_gl_context

_CONTEXT_CLASSES = {"egl_context": "EGLGLContext", "osmesa_context": "OSMesaGLContext", "glfw_context": "GLFWGLContext"}


@contextmanager
def deferred_opengl() -> Iterator[None]:
    """Give the imports inside the block stand-ins, which load OpenGL only if robosuite is ever asked to draw."""
    import_module("mujoco")  # before robosuite sets MUJOCO_GL for it
    stand_ins = {"cv2": _DeferredModule("cv2")}
    for module_name, class_name in _CONTEXT_CLASSES.items():
        module = _DeferredModule(f"robosuite.renderers.context.{module_name}")
        setattr(module, class_name, _create_context)
        stand_ins[module.__name__] = module

    missing = {name: module for name, module in stand_ins.items() if name not in sys.modules}
    sys.modules.update(missing)
    try:
        with patch.dict(os.environ):
            yield
    finally:
        for name in missing:
            del sys.modules[name]


class _DeferredModule(ModuleType):
    def __getattr__(self, name: str) -> Any:
        if name.startswith("__"):  # the import system asks for these
            raise AttributeError(name)
        return getattr(import_module(self.__name__), name)


def _create_context(max_width: int, max_height: int, device_id: int = -1) -> Any:
    return create_gl_context(max(max_width, max_height))
