"""LIBERO-PRO's new objects. Each is a stock class that reads the asset of the new name."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple
from unittest.mock import patch

import numpy as np

_SCANNED = "stable_scanned_objects/{0}/{0}.xml"
_HOPE = "stable_hope_objects/{0}/{0}.xml"
_TURBOSQUID = "turbosquid_objects/{0}/{0}.xml"
_ARTICULATED = "articulated_objects/{0}.xml"


class NewObject(NamedTuple):
    stock_type: str
    path_pattern: str
    turns_about_z_only: bool = False  # when it is placed, unlike its stock class

    def xml(self, name: str) -> str:
        return self.path_pattern.format(name)


OBJECTS = {
    "bigger_akita_black_bowl": NewObject("akita_black_bowl", _SCANNED),
    "black_bowl": NewObject("akita_black_bowl", _SCANNED),
    "red_basket": NewObject("basket", _SCANNED),
    "yellow_plate": NewObject("plate", _SCANNED),
    "bigger_alphabet_soup": NewObject("alphabet_soup", _HOPE),
    "blue_ketchup": NewObject("ketchup", _HOPE, turns_about_z_only=True),
    "green_bbq_sauce": NewObject("bbq_sauce", _HOPE),
    "green_butter": NewObject("butter", _HOPE),
    "green_chocolate_pudding": NewObject("chocolate_pudding", _HOPE),
    "red_cream_cheese": NewObject("cream_cheese", _HOPE),
    "red_salad_dressing": NewObject("salad_dressing", _HOPE),
    "yellow_milk": NewObject("milk", _HOPE, turns_about_z_only=True),
    "yellow_tomato_sauce": NewObject("tomato_sauce", _HOPE),
    "brown_rack": NewObject("wine_rack", _TURBOSQUID),
    "white_bottle": NewObject("wine_bottle", _TURBOSQUID),
    "yellow_moka_pot": NewObject("moka_pot", _TURBOSQUID),
    "yellow_cabinet": NewObject("wooden_cabinet", _ARTICULATED),
    "yellow_stove": NewObject("flat_stove", _ARTICULATED),
}


@contextmanager
def registered_objects(roots: dict[str, Path]) -> Iterator[None]:
    """Let LIBERO build these objects, each from its asset folder, inside the block."""
    from libero import libero
    from libero.libero.envs.objects import OBJECTS_DICT

    def constructor(type_name: str) -> Any:
        new_object = OBJECTS[type_name]

        def construct(**arguments: Any) -> Any:
            with patch.object(libero, "_assets_path_cache", str(roots[type_name])):
                body = OBJECTS_DICT[new_object.stock_type](obj_name=type_name, **arguments)
            if new_object.turns_about_z_only:
                body.rotation = (np.pi / 2, np.pi / 2)
                body.rotation_axis = "z"
            return body

        return construct

    with patch.dict(OBJECTS_DICT, {type_name: constructor(type_name) for type_name in roots}):
        yield
