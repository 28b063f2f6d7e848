"""From a recipe's name and `key=value` overrides to a checked config."""

import os
import warnings
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from vla_rl.config.commands import check_installed, warn_of_unread_keys
from vla_rl.config.parsing import Section, parse_yaml, read_yaml, validate
from vla_rl.config.schema import Config
from vla_rl.errors import UserError, suggest
from vla_rl.files import shipped

DEFAULT = "quickstart"
RUN_HEADER = "# The settings of this vla-rl run. It is rewritten whenever the run resumes.\n"
_METRICS_START = b'{"format"'
Overrides = Iterable[str] | Mapping[str, Any]  # `key=value` words, or the keys with their values


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("configs").glob("*.yaml"))}


def find_recipe(recipe: str) -> Path:
    recipes = shipped_recipes()
    if recipe in recipes:
        return recipes[recipe]
    # Unlike pathlib's, these functions never raise, whatever the name is.
    path = os.path.expanduser(recipe)  # noqa: PTH111
    if os.path.isfile(path):  # noqa: PTH113
        return Path(path)
    raise UserError(f"'{recipe}' is neither a file nor a shipped recipe. {suggest(recipe, recipes)}")


def load_config(
    recipe: str | Path | None = None, overrides: Overrides = (), command: str | None = None, defaults: Overrides = ()
) -> Config:
    """Read a recipe. Overrides win over the recipe, and the recipe over the defaults.

    With a `command`, a warning names the overrides that it does not read. `defaults` are the command's own overrides,
    which the user's win over.
    """
    assignments = _parse_overrides(overrides)
    config = _load(recipe, _parse_overrides(defaults) + assignments)
    if command:
        warn_of_unread_keys(command, [key.strip() for key, _ in assignments], config)
        check_installed(command, config)
    return config


def override_keys(overrides: Overrides) -> list[str]:
    return [key.strip() for key, _ in _parse_overrides(overrides)]


def load_run(recipe: str | Path | None, overrides: Overrides) -> tuple[Config, Path]:
    """Read a recipe for training, and return it with the run's folder.

    A run's own `config.yaml` means that run, wherever it now is.
    """
    recipe = recipe or DEFAULT
    path = find_recipe(str(recipe))
    assignments = _parse_overrides(overrides)
    if path.name == "config.yaml" and is_run(path.parent):
        assignments.insert(0, ("run.dir", str(path.parent)))
    config = _load(recipe, assignments)
    warn_of_unread_keys("train", [key.strip() for key, _ in assignments], config)
    check_installed("train", config)
    folder = config.run.dir or str(Path("checkpoints", path.stem))
    return config.changed("run", dir=folder), Path(folder)


def is_run(folder: Path) -> bool:
    """Whether a folder holds a run. A copy of a run's `config.yaml` among other files does not make one."""
    recorded = folder / "config.yaml"
    if not recorded.is_file():
        return False
    if any(folder.glob("saves/*/state.json")) or (folder / "latest" / "state.json").is_file():
        return True
    if not recorded.read_bytes().startswith(RUN_HEADER.encode()):
        return False
    is_alone = all(path == recorded or path.name.startswith(".") for path in folder.iterdir())
    return is_alone or _has_own_metrics(folder)


def _has_own_metrics(folder: Path) -> bool:
    """A run writes its `metrics.jsonl` right after its config, at first empty."""
    path = folder / "metrics.jsonl"
    if not path.is_file():
        return False
    with path.open("rb") as file:
        return file.read(len(_METRICS_START)) in (b"", _METRICS_START)


def flatten(config: Config) -> dict[str, Any]:
    """Return every value by its key. A section within a section, such as `env.perturb`, gives its own keys."""
    values: dict[str, Any] = {}
    for section, keys in config.model_dump(mode="json", exclude={"format"}).items():
        for key, value in keys.items():
            if isinstance(getattr(getattr(config, section), key), Section):
                values |= {f"{section}.{key}.{name}": inner for name, inner in value.items()}
            else:
                values[f"{section}.{key}"] = value
    return values


def as_yaml(config: Config) -> str:
    """Write a config that reads back the same. Policy keys that were left to the checkpoint therefore stay out."""
    content = config.model_dump(mode="json")
    content["policy"] = config.policy.model_dump(mode="json", exclude_unset=True)
    return yaml.safe_dump(content, sort_keys=False, allow_unicode=True)


def _load(recipe: str | Path | None, assignments: list[tuple[str, Any]]) -> Config:
    content: dict[str, Any] = {}
    sources = []
    if recipe is not None:
        sections = read_yaml(find_recipe(str(recipe)))
        # A section whose keys are all commented out reads as null.
        content = {name: keys for name, keys in sections.items() if keys is not None}
        sources.append(str(recipe))
    for key, value in assignments:
        _assign(content, key, value)
    if assignments:
        sources.append("the command line")
    config = validate(Config, content, " with ".join(sources))
    for key, value in assignments:
        if value == "":  # as a shell's unset variable gives
            warnings.warn(f"{key} is given an empty value. If you meant to unset it, write {key}=null.", stacklevel=1)
    return config


def _parse_overrides(overrides: Overrides) -> list[tuple[str, Any]]:
    if isinstance(overrides, Mapping):
        return [(str(key), _python_value(key, value)) for key, value in overrides.items()]
    assignments = []
    for word in overrides or ():
        key, equals, text = word.partition("=")
        if not equals:
            raise _malformed(word)
        assignments.append((key, _typed_value(key, text)))
    return assignments


def _typed_value(key: str, text: str) -> Any:
    """Read only lists, maps and null as YAML, so that a path with a `#` or a `:` in it stays a path."""
    if text.startswith(("[", "{")) or text == "null":
        return parse_yaml(text, key)
    return text


def _python_value(key: str, value: Any) -> Any:
    if value is None or isinstance(value, list | tuple | dict) or _is_array(value):
        return _numbers_as_text(value)
    return _typed_value(key, str(value))


def _is_array(value: Any) -> bool:
    return getattr(value, "ndim", 0) > 0


def _numbers_as_text(value: Any) -> Any:
    """Give a value the form that it has in a recipe, so that a run resumes however its settings are given."""
    if _is_array(value):
        value = value.tolist()
    if isinstance(value, dict):
        return {str(key): _numbers_as_text(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_numbers_as_text(item) for item in value]
    return value if value is None or isinstance(value, bool) else str(value)


def _assign(content: dict[str, Any], key: str, value: Any) -> None:
    """Set `section.key`, or `section.key.entry` for a key that holds a map."""
    section_name, *path = key.strip().split(".", maxsplit=2)
    if not path:
        raise _malformed(f"{key}={value}")
    section = content.setdefault(section_name, {})
    if not isinstance(section, dict):
        raise UserError(f"'{key}={value}': {section_name} is not a section with keys.")
    if len(path) == 1:
        section[path[0]] = value
        return
    name, entry = path
    if not isinstance(section.get(name), dict):
        section[name] = {}
    section[name][entry] = value


def _malformed(override: str) -> UserError:
    return UserError(f"'{override}' should look like section.key=value, for example run.seed=1.")
