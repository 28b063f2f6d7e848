"""Telling whether two evaluations are the same one, from the settings that each records."""

import re
from typing import Any

from vla_rl.config import schema
from vla_rl.config.options import Trait
from vla_rl.errors import name_some
from vla_rl.model_files.checksums import Checksums, changed_names

Settings = dict[str, Any]  # all that decides how the episodes go, as it reads back from JSON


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
            changes += [f"policy.{name}" for name in changed_policy_keys(stored, current)]
        elif key == "suite":
            changes += [] if is_same_suite(stored, current) else [key]
        elif key == "files":
            changes += _describe_changed_files(stored, current)
        elif stored.get(key) != current.get(key) and (key != "tasks" or key in stored):
            changes.append(key)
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


def _describe_changed_files(stored: Settings, current: Settings) -> list[str]:
    if not knows_files(stored):
        return []
    changes = []
    for group, owner in (("checkpoint", "the checkpoint"), ("env", "the environment")):
        names = changed_names(stored["files"][group], current["files"][group])
        if names:
            changes.append(f"files of {owner} ({name_some(names)})")
    return changes
