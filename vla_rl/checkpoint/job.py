"""The record by which `sft` or `offline`, run again, knows that it continues the same job."""

from pathlib import Path
from typing import Any, NamedTuple

from vla_rl.config.recipes import flatten
from vla_rl.config.schema import Config
from vla_rl.errors import UserError
from vla_rl.files import check_format, read_json, write_json
from vla_rl.folders import require_new

FORMAT = 1
SFT_JOB_FILE = "sft.json"
OFFLINE_JOB_FILE = "offline.json"
_DECISIVE_PREFIXES = (
    "run.seed", "policy.", "env.suite", "demos.", "lora.", "tune.", "sft.batch_size", "sft.window_gib",
    "learner.beta2", "learner.weight_decay", "learner.max_grad_norm",
)  # fmt: skip
_CHANGEABLE_KEYS = ("policy.path", "policy.allow_mismatch", "policy.attention", "offline.save_every")


class JobRecord(NamedTuple):
    base: str | None  # the checksum of the checkpoint that it starts from
    episodes: str  # and that of its data
    settings: dict[str, Any]

    def claim(self, path: Path) -> None:
        """Begin the job in the empty folder that is to hold the file `path`, or make sure that its job is the same."""
        if not path.exists():
            require_new(path.parent)
            write_json(path, {"format": FORMAT, **self._asdict()})
            return
        stored = read_json(path)
        check_format(stored.get("format"), FORMAT, path)
        changes = self._find_changes(stored)
        if changes:
            raise UserError(
                f"{path.parent} already holds another job: {'; '.join(changes)}. Restore that, or name a new folder."
            )

    def _find_changes(self, stored: dict[str, Any]) -> list[str]:
        """A key that the stored job lacks is one of a later release."""
        changes = []
        if stored.get("base") != self.base:
            changes.append("the files of policy.path differ")
        if stored.get("episodes") != self.episodes:
            changes.append("the episodes or their labels differ")
        for key, value in self.settings.items():
            stored_value = stored.get("settings", {}).get(key, value)
            if stored_value != value:
                changes.append(f"{key} was {stored_value} and is now {value}")
        return changes


def decisive_settings(config: Config, own_prefixes: tuple[str, ...]) -> dict[str, Any]:
    """Return the settings that decide what a supervised job learns, given the prefixes of its command's own."""
    prefixes = (*_DECISIVE_PREFIXES, *own_prefixes)
    settings = flatten(config)
    return {key: settings[key] for key in settings if key.startswith(prefixes) and key not in _CHANGEABLE_KEYS}


def read_job_settings(folder: Path) -> dict[str, Any]:
    """Return the settings of the job that wrote a folder, or none if it was no such job."""
    for path in (folder / SFT_JOB_FILE, folder / OFFLINE_JOB_FILE):
        if path.is_file():
            stored = read_json(path)
            check_format(stored.get("format"), FORMAT, path)
            return dict(stored.get("settings", {}))
    return {}
