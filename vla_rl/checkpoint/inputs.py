"""`inputs.json`: a run's settings and the checksums of its files, and each change of one while it went on."""

import warnings
from pathlib import Path
from typing import Any

from vla_rl.checkpoint.config_changes import find_conflicts
from vla_rl.config.parsing import Section, validate
from vla_rl.errors import UserError, name_some
from vla_rl.files import check_format, read_json, write_json
from vla_rl.model_files.checksums import Checksums, changed_names

INPUTS_FILE = "inputs.json"
FORMAT = 1
_CONFIG_FILE = "config.yaml"
# The saves hold only what was learned on top of these keys' networks, or from them, so they cannot go on with others.
MODEL_KEYS = ("policy.path", "critic.path", "reward.model")

Inputs = dict[str, Checksums]  # by the key that names the files


class InputChange(Section):
    after_iteration: int
    key: str
    file: str
    before: str | None  # its checksum, or None if there was no such file; for `config.yaml`, the key's value
    after: str | None
    while_running: bool = False


class RunInputs(Section):
    format: int = FORMAT
    folder: str | None = None  # where the run last trained, by which a copy finds its original
    inputs: Inputs = {}  # noqa: RUF012
    settings: dict[str, Any] = {}  # noqa: RUF012  (`config.yaml` cannot show that it has been edited itself)
    changes: tuple[InputChange, ...] = ()


def read_inputs(run: Path) -> RunInputs:
    """A run from release 0.1.0 has no record, and begins one when it resumes."""
    path = run / INPUTS_FILE
    if not path.exists():
        return RunInputs()
    try:
        content = read_json(path)
    except UserError as error:
        raise UserError(f"{error} Remove it to go on without comparing the run's inputs.") from None
    check_format(content.get("format"), FORMAT, path)
    return validate(RunInputs, content, str(path))


def check_inputs(run: Path, inputs: Inputs, iterations_done: int) -> None:
    """Refuse to resume a run if a file of one of its networks has changed."""
    record = read_inputs(run)
    if iterations_done:
        _require_same_models(run, record.inputs, inputs)


def _require_same_models(run: Path, recorded: Inputs, inputs: Inputs) -> None:
    for key in MODEL_KEYS:
        before = recorded.get(key, {})
        after = inputs.get(key, {})
        edited = [name for name in before.keys() & after.keys() if before[name] != after[name]]
        if edited:
            raise UserError(
                f"{run} began with another {name_some(edited)} in {key}: it has been edited or damaged since. "
                "Restore it, or use a new run.dir."
            )


def record_inputs(run: Path, inputs: Inputs, iterations_done: int, while_running: bool = False) -> None:
    """Check these keys' files against the record, name those that have changed, and bring the record up to date."""
    record = read_inputs(run)
    if iterations_done:
        _require_same_models(run, record.inputs, inputs)
    changes = []
    for key, after in inputs.items():
        before = record.inputs.get(key, after)
        for name in changed_names(before, after):
            change = InputChange(
                after_iteration=iterations_done,
                key=key,
                file=name,
                before=before.get(name),
                after=after.get(name),
                while_running=while_running,
            )
            changes.append(change)
    _update(run, record, changes, inputs=record.inputs | inputs)


def record_settings(run: Path, settings: dict[str, Any], iterations_done: int, has_results: bool) -> None:
    """Bring the record up to date. Once a stage has results, name the settings edited in the run's `config.yaml`."""
    record = read_inputs(run)
    comparable = {key: value for key, value in settings.items() if key in record.settings}
    recorded = {key: record.settings[key] for key in comparable}
    changes = []
    for key in find_conflicts(recorded, comparable, files_may_move=True) if has_results else []:
        before, after = str(recorded[key]), str(settings[key])
        changes.append(
            InputChange(after_iteration=iterations_done, key=key, file=_CONFIG_FILE, before=before, after=after)
        )
    _update(run, record, changes, settings=settings, folder=str(run.resolve()))


def _update(run: Path, record: RunInputs, changes: list[InputChange], **fields: Any) -> None:
    for change in changes:
        warnings.warn(f"{describe_input_change(change)} {run / INPUTS_FILE} records that.", stacklevel=1)
    updated = record.model_copy(update=fields | {"changes": (*record.changes, *changes)})
    if updated != record:
        write_json(run / INPUTS_FILE, updated.model_dump(mode="json"))


def describe_input_change(change: InputChange) -> str:
    when = f"after iteration {change.after_iteration}"
    if change.file == _CONFIG_FILE:
        return f"{change.key} was changed from {change.before} to {change.after} in {_CONFIG_FILE} {when}."
    if change.before is None:
        what = "was added"
    elif change.after is None:
        what = "was removed"
    else:
        what = "was changed"
    sentence = f"{change.file}, of {change.key}, {what} {when}."
    if change.while_running:
        return f"{sentence} The run was going on, so the old file may have held until it was next resumed."
    return sentence
