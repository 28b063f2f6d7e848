"""Which of a LeRobot dataset's features are the cameras, the state and the action."""

import re
from pathlib import Path
from typing import Any

from vla_rl.data.lerobot.metadata import Feature
from vla_rl.data.outcomes import LABEL_KEYS, REWARD_KEYS
from vla_rl.data.values import list_names
from vla_rl.errors import UserError
from vla_rl.sim.robot import is_wrist_camera

Features = dict[str, Feature]


def find_action(root: Path, features: Features, named: tuple[str, ...] | None) -> tuple[str, ...]:
    keys = named or ("actions" if "actions" in features and "action" not in features else "action",)
    return _require(root, features, keys, "demos.action_keys")


def find_state(root: Path, features: Features, named: tuple[str, ...] | None) -> tuple[str, ...]:
    """A robot may have no state. But numbers under another name are not dropped in silence."""
    if named is not None:
        return _require(root, features, named, "demos.state_keys")
    for name in ("observation.state", "state"):
        if name in features:
            return (name,)
    floats = [key for key, feature in features.items() if str(feature.dtype).startswith("float")]
    observed = [key for key in floats if key not in (*LABEL_KEYS, *REWARD_KEYS)]
    candidates = [key for key in observed if not re.match(r"action|next\.|timestamp$", key)]
    if candidates:
        raise UserError(
            f"{root} has no feature 'observation.state'. List those that make the state, as in "
            f"demos.state_keys=[{','.join(candidates)}], or give [] for none."
        )
    return ()


def column_names(features: Features, keys: tuple[str, ...], size: int) -> tuple[str, ...]:
    """Return the name of each of the `size` values that these features make, or () unless each has one."""
    names = []
    for key in keys:
        prefix = f"{key}." if len(keys) > 1 else ""
        names += [prefix + name for name in _flatten_names(features[key].names)]
    return tuple(names) if len(names) == size else ()


def _flatten_names(names: Any) -> list[str]:
    """They are a list, lists by group as in {"motors": [...]}, or each name's position."""
    if isinstance(names, dict):
        are_positions = all(isinstance(value, int) for value in names.values())
        names = sorted(names, key=names.__getitem__) if are_positions else list(names.values())
    if isinstance(names, list):
        return [name for group in names for name in _flatten_names(group)]
    return [names] if isinstance(names, str) else []


def match_cameras(
    root: Path, features: Features, cameras: tuple[str, ...], named: tuple[str, ...] | None
) -> dict[str, str]:
    """Return the image feature for each camera: the one that the user named, or else a guess from its name."""
    if not cameras:
        return {}
    available = [key for key, feature in features.items() if feature.dtype in ("image", "video")]
    keys = named or _guess_image_keys(cameras, available, features)
    if len(keys) != len(cameras) or not set(keys) <= set(available):
        raise UserError(
            f"{root} has the images {list_names(available)}. "
            f"List in demos.image_keys which of them are the policy's cameras, {', '.join(cameras)}, "
            "or give it their names in policy.cameras or compact.cameras."
        )
    for key in keys:
        if features[key].is_depth:
            raise UserError(f"{key} of {root} is a depth map, and policies read colour. Check demos.image_keys.")
    return dict(zip(cameras, keys, strict=True))


def _require(root: Path, features: Features, keys: tuple[str, ...], setting: str) -> tuple[str, ...]:
    for key in keys:
        if key not in features:
            raise UserError(f"{root} has no feature '{key}'. It has: {list_names(features)}. Set {setting}.")
    return keys


def _guess_image_keys(cameras: tuple[str, ...], available: list[str], features: Features) -> list[str]:
    """Return the image feature for each camera. A camera is left out unless exactly one has a fitting name."""
    colour_keys = [key for key in available if not features[key].is_depth and "depth" not in key]
    wrist_keys = [key for key in colour_keys if is_wrist_camera(key)]
    guesses = []
    for camera in cameras:
        namesakes = [key for key in available if camera in (key, key.rpartition(".")[2])]
        if namesakes:
            candidates = namesakes
        elif camera == "wrist":
            candidates = wrist_keys
        elif camera == "scene":  # RLinf calls its other views extra_view_image
            candidates = [key for key in colour_keys if key not in wrist_keys and not key.startswith("extra_view")]
        else:
            candidates = []
        if len(candidates) == 1:
            guesses.append(candidates[0])
    return guesses
