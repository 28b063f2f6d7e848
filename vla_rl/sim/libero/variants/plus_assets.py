"""LIBERO-Plus's rooms and distractors. Its Python classes only set literals, which are read here as text."""

import re
import xml.etree.ElementTree as ET
from collections.abc import Iterator
from contextlib import contextmanager
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

from vla_rl.errors import UserError
from vla_rl.sim.libero.suite import NO_ASSETS
from vla_rl.sim.libero.variants.python_source import ClassText, object_type, read_classes, read_literal

_ROOM_LITERAL = re.compile(r"""["'](scene_xml|floor_style|wall_style)["']\s*:\s*["']([^"'\n]+)["']""")
_OBJECT_PATH = re.compile(r"""["']assets/([^"'\n]+\.xml)["']""")
_TEXTURE_NAMES = {"floor": "texplane", "wall": "tex-wall"}  # in a scene's XML
_DISTRACTOR_ROTATION = {"x": (-np.pi / 2, -np.pi / 2), "y": (-np.pi, -np.pi), "z": (np.pi, np.pi)}


class MissingAsset(UserError):
    """A file of the archive is not there. The message is its path, and what to do."""


class Room(NamedTuple):
    stock_problem: str  # the class of LIBERO's that it restyles
    scene_xml: Path
    textures: dict[str, Path]  # by their names in the XML


class Catalogue:
    """Finds files in the archive, which is unpacked as `assets` in the copy, or else among the stock assets."""

    def __init__(self, root: Path, stock_assets: Path) -> None:
        self._root = root
        self._archive = root / "assets"
        self._stock_assets = stock_assets

    def room(self, problem: str) -> Room:
        if problem not in self._problems:
            raise UserError(f"No class in {self._root / 'envs/problems'} is called {problem}.")
        own = self._problems[problem]
        stock_problem = own.base.lower()
        inherited = self._problems[stock_problem].body if stock_problem in self._problems else ""
        literals = dict(_ROOM_LITERAL.findall(inherited)) | dict(_ROOM_LITERAL.findall(own.body))
        try:
            scene_xml = literals["scene_xml"]
            textures = {
                name: f"textures/{self._styles[part][literals[f'{part}_style']]}"
                for part, name in _TEXTURE_NAMES.items()
            }
        except (KeyError, TypeError) as error:
            raise UserError(f"{self._root / 'envs'} does not say what {error} is in the room {problem}.") from None
        return Room(stock_problem, self._find(scene_xml), {name: self._find(file) for name, file in textures.items()})

    def distractors(self, object_types: tuple[str, ...]) -> dict[str, Path]:
        """Return the XML files of those of the types that LIBERO-Plus adds."""
        return {name: self._find(self._objects[name]) for name in object_types if name in self._objects}

    def _find(self, file: str) -> Path:
        """While planning there are no assets to look at, and every file counts as found."""
        for folder in (self._archive, self._stock_assets):
            if folder == NO_ASSETS or (folder / file).is_file():
                return folder / file
        raise MissingAsset(
            f"{self._archive / file}. It is in assets.zip of the dataset Sylvest/LIBERO-plus: unpack that, and make "
            f"its folder `assets` {self._archive}."
        )

    @cached_property
    def _problems(self) -> dict[str, ClassText]:
        files = sorted((self._root / "envs" / "problems").glob("[!._]*.py"))
        return {name.lower(): found for file in files for name, found in read_classes(file).items()}

    @cached_property
    def _styles(self) -> dict[str, Any]:
        path = self._root / "envs" / "arenas" / "style.py"
        return {part: read_literal(path, f"{part.upper()}_STYLE") for part in _TEXTURE_NAMES}

    @cached_property
    def _objects(self) -> dict[str, str]:
        files = {}
        for class_name, found in read_classes(self._root / "envs" / "objects" / "custom_objects.py").items():
            path = _OBJECT_PATH.search(found.body)
            if path:
                files[object_type(class_name)] = path[1]
        return files


@contextmanager
def restyled(room: Room) -> Iterator[None]:
    """Inside the block, LIBERO builds the room's stock problem with the room's scene and textures."""
    from libero.libero.envs.bddl_base_domain import TASK_MAPPING

    if room.stock_problem not in TASK_MAPPING:
        raise UserError(f"A room of LIBERO-Plus derives from {room.stock_problem}, which LIBERO lacks.")
    stock_class: Any = TASK_MAPPING[room.stock_problem]

    class Restyled(stock_class):
        def _load_model(self) -> None:
            self._arena_xml = str(room.scene_xml)
            super()._load_model()
            for name, file in room.textures.items():
                self.model.asset.find(f"./texture[@name='{name}']").set("file", str(file))

    Restyled.__name__ = stock_class.__name__  # LIBERO checks it against the BDDL file
    with patch.dict(TASK_MAPPING, {room.stock_problem: Restyled}):
        yield


@contextmanager
def registered_distractors(files: dict[str, Path]) -> Iterator[None]:
    """Let LIBERO build objects of these types from their XML files, inside the block."""
    from libero.libero.envs.objects import OBJECTS_DICT
    from robosuite.models.objects import MujocoXMLObject

    class Distractor(MujocoXMLObject):
        def __init__(self, type_name: str, name: str) -> None:
            joints = [{"type": "free", "damping": "0.0005"}]
            super().__init__(str(files[type_name]), name, joints, obj_type="all", duplicate_collision_geoms=False)
            self.category_name = type_name
            self.object_properties: dict[str, Any] = {"vis_site_names": {}}
            self.rotation = _DISTRACTOR_ROTATION
            self.rotation_axis = None

        def _get_object_subtree(self) -> Any:
            """robosuite looks for the body `object` inside another body. These files may have it at the top."""
            if self.worldbody.find("./body/body[@name='object']") is not None:
                return super()._get_object_subtree()
            deeper = ET.Element("worldbody")
            ET.SubElement(deeper, "body").extend(self.worldbody)
            with patch.object(self, "worldbody", deeper):
                return super()._get_object_subtree()

    with patch.dict(OBJECTS_DICT, {type_name: partial(Distractor, type_name) for type_name in files}):
        yield
