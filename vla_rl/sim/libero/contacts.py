"""robosuite's `check_contact`, on arrays. The original looks up every contact's names, at a tenth of a step's cost."""

from typing import Any

import numpy as np


class ContactCheck:
    def __init__(self, model: Any, data: Any) -> None:
        self._data, self._names = data, [model.geom(index).name for index in range(model.ngeom)]
        self._masks: dict[Any, np.ndarray] = {}

    def __call__(self, geoms_1: Any, geoms_2: Any = None) -> bool:
        """Each is a geom's name, a list of names or an object; None is anything."""
        pairs = self._data.contact.geom
        return bool((self._mask(geoms_1)[pairs] & self._mask(geoms_2)[pairs[:, ::-1]]).any())

    def _mask(self, geoms: Any) -> np.ndarray:
        key = tuple(geoms) if isinstance(geoms, list) else geoms
        if key not in self._masks:
            names = [geoms] if isinstance(geoms, str) else getattr(geoms, "contact_geoms", geoms)
            self._masks[key] = np.array([names is None or name in names for name in self._names])
        return self._masks[key]
