"""The model card `vla_rl.json`, which records how a checkpoint or adapter was made, beside its family's own files."""

import os
import warnings
from pathlib import Path
from typing import Any

from pydantic import Field, InstanceOf, field_serializer

from vla_rl.config.parsing import Section, validate
from vla_rl.errors import name_some
from vla_rl.files import check_format, read_json, write_json
from vla_rl.model_files import save_info
from vla_rl.model_files.checksums import Checksums, RelativeChecksums, find_mismatches
from vla_rl.sim.robot import RobotSpec
from vla_rl.sim.robot_record import robot_from_json, robot_to_json
from vla_rl.sim.units import ActionUnits

FILE = "vla_rl.json"
FORMAT = 5


class BaseReference(Section):
    """The checkpoint that an adapter belongs to."""

    path: str  # absolute, or a hub name
    relative: str | None = None  # from the adapter's folder, so that a run can be moved as a whole
    fingerprint: str
    checksums: RelativeChecksums = {}  # noqa: RUF012  (of its files; formats 1 and 2 have none)

    @classmethod
    def at(cls, name: str, adapter: Path, fingerprint: str, checksums: Checksums) -> "BaseReference":
        """Refer to the base checkpoint `name` from the folder `adapter`."""
        is_local = Path(name).is_absolute()
        relative = os.path.relpath(name, adapter.resolve()) if is_local else None
        return cls(path=name, relative=relative, fingerprint=fingerprint, checksums=checksums)

    def locate(self, adapter: Path) -> str:
        """Return where the base is: at its relative path from the folder `adapter` if that exists, else at `path`."""
        if self.relative:
            folder = os.path.normpath(_place_among_saves(adapter.resolve()) / self.relative)
            if Path(folder).is_dir() and (self._is_unchanged_in(folder) or not self._is_unchanged_in(self.path)):
                return folder
        return self.path

    def _is_unchanged_in(self, folder: str) -> bool:
        """An adapter that was copied out of its run may find an unrelated folder at the relative path."""
        return Path(folder).is_dir() and not self._mismatches_in(Path(folder))

    def _mismatches_in(self, folder: Path) -> list[str]:
        """Return the base's files that are missing or changed in `folder`. Those that it borrowed lie elsewhere."""
        own_files = {name: checksum for name, checksum in self.checksums.items() if not name.startswith("borrowed/")}
        return find_mismatches(folder, own_files)

    def warn_of_changes(self, folder: Path, trained: Path) -> None:
        """Name the base's files in `folder` that are no longer those that `trained` was trained on."""
        mismatches = self._mismatches_in(folder)
        changed = [name for name in mismatches if (folder / name).exists()]
        missing = [name for name in mismatches if name not in changed]
        if missing:
            warnings.warn(f"{folder} lacks {name_some(missing)}, which {trained} was trained with.", stacklevel=1)
        if changed:
            warnings.warn(
                f"{name_some(changed)} in {folder} has been edited or damaged since {trained} was trained on it.",
                stacklevel=1,
            )


class TrainingEnv(Section):
    """The `env.*` keys that it was trained with, of those that change how an episode goes."""

    max_steps: int | None = None
    options: dict[str, Any] = {}  # noqa: RUF012  (the simulator's own, where they were off their defaults)


class SteeringConfig(Section):
    """The shape of the network in `steering.safetensors`, which chooses a flow policy's starting noise."""

    noise_bound: float = Field(gt=0, le=100)
    hidden_size: int = Field(ge=1, le=4096)
    pixels: bool  # whether it sees the first camera, besides the policy's features and the state


class ModelCard(Section):
    format: int = FORMAT
    policy: dict[str, Any] = {}  # noqa: RUF012  (the `policy.*` keys that it was trained with)
    suite: str | None = None
    stats_keys: dict[str, str] = {}  # noqa: RUF012  (by the suites that `suite` is made of, or whose tasks it varies)
    tasks: tuple[str, ...] | None = None
    perturbations: tuple[dict[str, Any], ...] = ()  # of each stage of its training that had any, its bases' first
    env: TrainingEnv | None = None  # formats 1 and 2 have none
    base: BaseReference | None = None  # adapters only
    merged: tuple[str, ...] = ()  # fingerprints of the adapters that are already in these weights
    robot: InstanceOf[RobotSpec] | None = None  # the one that it was trained for
    action_units: ActionUnits | None = None  # None: its family's
    square_frames: bool = False  # whether it learned from frames that were squeezed into squares, whatever their shape
    prompt_suffix: str = Field("", max_length=1000)  # added to every instruction; formats 1 to 4 have none
    steering: SteeringConfig | None = None  # likewise

    @property
    def has_own_robot(self) -> bool:
        """Whether it is for a user's robot, which goes by any suite's name."""
        return self.robot is not None and not self.robot.clips_actions and self.action_units == "robot"

    @field_serializer("robot")
    def _dump_robot(self, robot: RobotSpec | None) -> dict[str, Any] | None:
        return robot_to_json(robot) if robot else None


def read_card(folder: Path) -> ModelCard:
    """Read a folder's card. A checkpoint that has none gets an empty one."""
    path = folder / FILE
    if not path.exists():
        return ModelCard()
    content = read_json(path)
    check_format(content.get("format"), FORMAT, path)
    if content["format"] == 1:
        content = _upgrade_format_1(content)
    if content.get("robot") is not None:
        content["robot"] = robot_from_json(content["robot"], path)
    return validate(ModelCard, content, str(path))


def write_card(folder: Path, card: ModelCard) -> None:
    write_json(folder / FILE, card.model_dump(mode="json") | {"format": FORMAT})


def _place_among_saves(adapter: Path) -> Path:
    """Return where an adapter was written, if an archive has made a folder of the link `latest` or `best`."""
    link = adapter.parent
    if link.name in ("latest", "best") and (link / save_info.FILE).exists():
        return link.parent / "saves" / link.name / adapter.name
    return adapter


def _upgrade_format_1(content: dict[str, Any]) -> dict[str, Any]:
    """Its policies acted in the unit range, and saw a gymnasium environment's frames as squares."""
    suite = content.get("suite")
    if suite is None:  # the merge of another trainer's adapter
        return content | {"format": FORMAT}
    policy = content.get("policy")
    if isinstance(policy, dict) and policy.get("family") in ("pi0", "pi05") and not policy.get("preset"):
        # Only LeRobot's layout has no preset. It was trained on what release 0.1.0 read of those files.
        content = content | {"policy": policy | {"lerobot_version": "legacy"}}
    square_frames = str(suite).startswith("gym:")
    return content | {"format": FORMAT, "action_units": "unit_range", "square_frames": square_frames}
