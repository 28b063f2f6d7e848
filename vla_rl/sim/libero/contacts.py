"""robosuite's `check_contact`, on arrays. The original looks up every contact's names, at a tenth of a step's cost."""

from typing import Any

import numpy as np


class ContactCheck:
    """Replaces an environment's `check_contact` method."""

    def __init__(self, model: Any, data: Any) -> None:
        self._data = data
        self._geom_names = [model.geom(index).name for index in range(model.ngeom)]
        self._masks: dict[Any, np.ndarray] = {}

    def __call__(self, geoms_1: Any, geoms_2: Any = None) -> bool:
        """Whether two sets of geoms touch. Each is a geom's name, a list of names, an object, or None for any geom."""
        pairs = self._data.contact.geom  # [contacts, 2]
        swapped_pairs = pairs[:, ::-1]
        matches = self._mask(geoms_1)[pairs] & self._mask(geoms_2)[swapped_pairs]
        return bool(matches.any())

    def _mask(self, geoms: Any) -> np.ndarray:
        """Return, for each geom of the model, whether it is one of `geoms`."""
        key = tuple(geoms) if isinstance(geoms, list) else geoms
        if key not in self._masks:
            names = [geoms] if isinstance(geoms, str) else getattr(geoms, "contact_geoms", geoms)
            self._masks[key] = np.array([names is None or name in names for name in self._geom_names])
        return self._masks[key]
