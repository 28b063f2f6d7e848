"""Telling whether two evaluations are the same one, from the settings that each records."""

import re
from typing import Any

from vla_rl.config import schema
from vla_rl.config.options import Trait
from vla_rl.errors import name_some
from vla_rl.model_files.checksums import Checksums, changed_names

Settings = dict[str, Any]  # all that decides how the episodes go, as it reads back from JSON

_LONG_SETTINGS = ("weights", "tasks", "step_limits")  # whose values would not help in a message


def knows_files(settings: Settings) -> bool:
    """Formats 1 and 2 recorded no checksums, and left null the `policy.*` keys that the checkpoint decided."""
    return "files" in settings


def env_files(settings: Settings) -> Checksums:
    return dict(settings["files"]["env"]) if knows_files(settings) else {}


def recorded_renderer(settings: Settings) -> str:
    """Only the simulator's keys that were changed are recorded."""
    return str(settings.get("env", {}).get("renderer", "opengl"))


def is_same_suite(first: Settings, second: Settings) -> bool:
    """A suite of the user's own files stays the same when those are moved, since their checksums tell any change."""
    if first["suite"] == second["suite"]:
        return True
    have_checksums = bool(env_files(first) and env_files(second))
    return have_checksums and _without_folders(first["suite"]) == _without_folders(second["suite"])


def _without_folders(name: str) -> str:
    """Return a name such as `gym:/folder/file.py:Env` as `gym:file.py:Env`."""
    return re.sub("/(.*/)?", "", name)


def describe_changes(stored: Settings, current: Settings) -> list[str]:
    """Name what differs between a stored evaluation and the one that is asked for."""
    changes = []
    for key in current | stored:
        if key == "policy":
            for name in changed_policy_keys(stored, current):
                changes.append(_with_values(f"policy.{name}", stored[key].get(name), current[key].get(name)))
        elif key == "env":
            changes += _describe_changed_env(stored.get(key, {}), current.get(key, {}))
        elif key == "files":
            changes += _describe_changed_files(stored, current)
        elif _has_changed(key, stored, current):
            changes.append(key if key in _LONG_SETTINGS else _with_values(key, stored.get(key), current.get(key)))
    return changes


def changed_policy_keys(first: Settings, second: Settings) -> list[str]:
    """Settings list every family's keys. One that was added since they were written had its default."""
    defaults = schema.Policy().model_dump(mode="json", exclude={"path"})
    first_keys = defaults | first["policy"]
    second_keys = defaults | second["policy"]
    ignored = {"allow_mismatch"}
    if knows_files(first) and knows_files(second):
        ignored |= schema.Policy.keys_with(Trait.LOCAL)  # they name files, which are known by their content
    return [
        key for key in first_keys | second_keys if key not in ignored and first_keys.get(key) != second_keys.get(key)
    ]


def _has_changed(key: str, stored: Settings, current: Settings) -> bool:
    if key == "suite":
        return not is_same_suite(stored, current)
    if key == "tasks" and key not in stored:  # older formats did not record them
        return False
    return stored.get(key) != current.get(key)


def _with_values(name: str, stored: object, current: object) -> str:
    before, now = ("unset" if value is None else value for value in (stored, current))
    return f"{name} ({before} before, {now} now)"


def _describe_changed_env(stored: dict[str, Any], current: dict[str, Any]) -> list[str]:
    changed = [name for name in stored | current if stored.get(name, ...) != current.get(name, ...)]
    return [_with_values(f"env.{name}", stored.get(name), current.get(name)) for name in changed]


def _describe_changed_files(stored: Settings, current: Settings) -> list[str]:
    if not knows_files(stored):
        return []
    changes = []
    for group, owner in (("checkpoint", "the checkpoint"), ("env", "the environment")):
        names = changed_names(stored["files"][group], current["files"][group])
        if names:
            changes.append(f"files of {owner} ({name_some(names)})")
    return changes
