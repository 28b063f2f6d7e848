"""Which of the cameras in LeRobot's config.json a checkpoint was trained with, and what they are called here."""

from collections.abc import Collection, Mapping
from typing import NamedTuple

from vla_rl.policies.lerobot.config import Feature
from vla_rl.sim.robot import is_wrist_camera

KEY_PREFIX = "observation.images."
_BASE_MODEL_SLOTS = ("base_0_rgb", "left_wrist_0_rgb", "right_wrist_0_rgb", "camera1", "camera2", "camera3")


class Camera(NamedTuple):
    name: str  # `scene` or `wrist` where that is possible
    dataset_name: str
    dataset_key: str  # as in `observation.images.top`
    feature: Feature


def is_empty_camera(key: str) -> bool:
    return "empty_camera" in key


def find_cameras(
    features: Mapping[str, Feature], rename_map: Mapping[str, str], dataset_keys: Collection[str]
) -> list[Camera]:
    """Return the cameras in the order in which the network reads them. `dataset_keys` are those with statistics.

    A fine-tune may keep its base's list of cameras. LeRobot masks out those that its dataset did not fill.
    """
    renamed_from = {slot: key for key, slot in rename_map.items()}
    images = [key for key, feature in features.items() if feature.type == "VISUAL"]
    listed_slots = [key for key in images if key in renamed_from or not is_empty_camera(key)]
    slots = _filled_slots(listed_slots, renamed_from, dataset_keys)
    keys = [renamed_from.get(slot, slot) for slot in slots]

    dataset_names = [key.rpartition(".")[2] for key in keys]
    if _has_duplicates(dataset_names):  # as in `observation.images.left.rgb`
        dataset_names = [key.removeprefix(KEY_PREFIX) for key in keys]
    names = ["wrist" if is_wrist_camera(name) else "scene" for name in dataset_names]
    if _has_duplicates(names):
        # These are not LIBERO's pair of cameras. They keep their names, and a simulator will ask for policy.cameras.
        names = dataset_names
    slot_features = [features[slot] for slot in slots]
    return [Camera(*fields) for fields in zip(names, dataset_names, keys, slot_features, strict=True)]


def _filled_slots(slots: list[str], renamed_from: Mapping[str, str], dataset_keys: Collection[str]) -> list[str]:
    """The statistics tell the dataset's cameras. Without any, a base's slots that nothing maps to were empty."""
    with_statistics = [slot for slot in slots if slot in dataset_keys or renamed_from.get(slot) in dataset_keys]
    if with_statistics:
        return [slot for slot in slots if slot in with_statistics or slot in renamed_from]
    if any(slot in renamed_from for slot in slots):
        return [slot for slot in slots if slot in renamed_from or not slot.endswith(_BASE_MODEL_SLOTS)]
    return slots


def _has_duplicates(names: list[str]) -> bool:
    return len(set(names)) < len(names)
