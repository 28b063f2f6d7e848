"""What the gripper does to the objects of a LIBERO or robosuite task, for the analysis of failures."""

from typing import Any

import numpy as np

from vla_rl.sim.protocol import Manipulation

_NO_OBJECT = -1


class ManipulationReader:
    """Reads the scene as the latest step left it, and changes nothing."""

    def __init__(self, env: Any, is_libero: bool) -> None:
        self._env = env
        self._data = env.sim.data._data
        model = env.sim.model._model
        self._goal = env.parsed_problem["goal_state"] if is_libero else []
        targets, others = _libero_objects(env) if is_libero else _robosuite_objects(env)
        self._target_count = len(targets)
        self._first_body = model.body(targets[0].root_body).id if targets else None

        self._object_of_geom = np.full(model.ngeom, _NO_OBJECT)
        for index, item in enumerate([*targets, *others]):
            self._object_of_geom[_geom_ids(model, item.contact_geoms)] = index
        gripper = env.robots[0].gripper
        self._gripper_geoms = _geom_ids(model, gripper.contact_geoms)
        self._left_geoms = _geom_ids(model, gripper.important_geoms["left_finger"])
        self._right_geoms = _geom_ids(model, gripper.important_geoms["right_finger"])

    def object_position(self) -> tuple[float, float] | None:
        if self._first_body is None:
            return None
        x, y, _ = self._data.xpos[self._first_body].tolist()
        return x, y

    def read(self) -> Manipulation | None:
        """An object is held while both fingers touch it. robosuite's own test needs their pads, and misses rims."""
        if not self._target_count:
            return None
        touched = self._objects_touching(self._gripper_geoms)
        held = self._objects_touching(self._left_geoms) & self._objects_touching(self._right_geoms)
        return Manipulation(
            touches_target=any(index < self._target_count for index in touched),
            holds_target=any(index < self._target_count for index in held),
            holds_other=any(index >= self._target_count for index in held),
            conditions=tuple(bool(self._env._eval_predicate(condition)) for condition in self._goal),
        )

    def _objects_touching(self, geoms: list[int]) -> set[int]:
        first, second = self._data.contact.geom.T
        counterparts = np.concatenate([second[np.isin(first, geoms)], first[np.isin(second, geoms)]])
        return set(self._object_of_geom[counterparts].tolist()) - {_NO_OBJECT}


def _geom_ids(model: Any, names: list[str]) -> list[int]:
    wanted = set(names)
    return [index for index in range(model.ngeom) if model.geom(index).name in wanted]


def _libero_objects(env: Any) -> tuple[list[Any], list[Any]]:
    """Return the loose objects that the goal moves, or else its fixtures, and then the other loose objects."""
    items = env.objects_dict | env.fixtures_dict
    subjects = [condition[1] for condition in env.parsed_problem["goal_state"]]
    owners = [getattr(env.object_states_dict[name], "parent_name", name) for name in subjects]  # a drawer's cabinet
    targets = [name for name in dict.fromkeys(owners) if name in items]
    targets = [name for name in targets if name in env.objects_dict] or targets
    return [items[name] for name in targets], [item for name, item in env.objects_dict.items() if name not in targets]


def _robosuite_objects(env: Any) -> tuple[list[Any], list[Any]]:
    if hasattr(env, "cube"):  # Lift
        return [env.cube], []
    if hasattr(env, "cubeA"):  # Stack
        return [env.cubeA], [env.cubeB]
    return [env.objects[env.object_id]], []
