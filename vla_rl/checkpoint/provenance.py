"""`provenance.json`: the save that a run was forked from, and the code, packages and hardware that trained it."""

from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from vla_rl.config.parsing import Section, validate
from vla_rl.errors import UserError
from vla_rl.files import check_format, read_json, write_json
from vla_rl.runtime.installation import CodeVersion, describe_code, describe_machine, installed_packages

PROVENANCE_FILE = "provenance.json"
FORMAT = 1


class ForkOrigin(Section):
    save: str  # where it was at the time
    run: str | None  # the random ID of its run
    iteration: int
    changed_settings: dict[str, tuple[Any, Any]]  # each one's value there, and here
    used_test_starts: bool = False  # whether it, or a run that it was forked from, had `rollout.starts=evaluation`


class Setup(Section):
    """What a run trained with, from an iteration on."""

    after_iteration: int
    started: str  # ISO 8601
    code: CodeVersion
    hardware: dict[str, str]
    packages: dict[str, str]

    def is_like(self, other: "Setup") -> bool:
        return (self.code, self.hardware, self.packages) == (other.code, other.hardware, other.packages)


class Provenance(Section):
    format: int = FORMAT
    fork: ForkOrigin | None = None
    setups: tuple[Setup, ...] = ()

    @property
    def inherits_test_starts(self) -> bool:
        return self.fork is not None and self.fork.used_test_starts


def read_provenance(run: Path) -> Provenance:
    """A run from release 0.1.0 has no record, and begins one when it resumes."""
    path = run / PROVENANCE_FILE
    if not path.exists():
        return Provenance()
    try:
        content = read_json(path)
    except UserError as error:
        raise UserError(f"{error} Remove it to go on without the record of what trained the run.") from None
    check_format(content.get("format"), FORMAT, path)
    return validate(Provenance, content, str(path))


def record_setup(run: Path, iterations_done: int, devices: dict[str, str]) -> None:
    """Add this process's setup to the record, unless the run last trained with the same."""
    setup = Setup(
        after_iteration=iterations_done,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        code=describe_code(),
        hardware=devices | describe_machine(),
        packages=installed_packages(),
    )
    setups = read_provenance(run).setups
    if not setups or not setup.is_like(setups[-1]):
        _update(run, setups=(*setups, setup))


def record_fork(run: Path, origin: ForkOrigin) -> None:
    _update(run, fork=origin)


def _update(run: Path, **fields: Any) -> None:
    provenance = read_provenance(run).model_copy(update=fields)
    write_json(run / PROVENANCE_FILE, provenance.model_dump(mode="json"))
