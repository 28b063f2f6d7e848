"""From a recipe's name and `key=value` words to a checked config."""

import json
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import Any

import yaml

from vla_rl.config.parsing import parse_yaml, read_yaml, validate
from vla_rl.config.schema import Config
from vla_rl.errors import UserError, suggest
from vla_rl.files import shipped

DEFAULT = "quickstart"
RUN_HEADER = "# The settings of this vla-rl run. It is rewritten whenever the run resumes.\n"
Overrides = Iterable[str] | Mapping[str, Any]  # `key=value` words, or the keys with their values


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("configs").glob("*.yaml"))}


def find_recipe(recipe: str) -> Path:
    recipes, path = shipped_recipes(), Path(recipe).expanduser()
    if recipe in recipes:
        return recipes[recipe]
    if path.is_file():
        return path
    raise UserError(f"'{recipe}' is neither a file nor a shipped recipe. {suggest(recipe, recipes)}")


def load_config(recipe: str | Path | None = None, overrides: Overrides = ()) -> Config:
    """Overrides win over the recipe, and the recipe over the defaults."""
    content: dict[str, Any] = {}
    if recipe is not None:
        # A section whose keys are all commented out reads as null.
        content = {key: value for key, value in read_yaml(find_recipe(str(recipe))).items() if value is not None}
    for word in (words := _words(overrides)):
        _apply(content, word)
    sources = [*([str(recipe)] if recipe else []), *(["the command line"] if words else [])]
    return validate(Config, content, " with ".join(sources))


def is_run(folder: Path) -> bool:
    return (recorded := folder / "config.yaml").is_file() and recorded.read_bytes().startswith(RUN_HEADER.encode())


def load_run(recipe: str | Path | None, overrides: Overrides) -> tuple[Config, Path]:
    """For training, which has a default recipe and a folder. A run's own config means that run, wherever it now is."""
    path = find_recipe(str(recipe := recipe or DEFAULT))
    own = [f"run.dir={path.parent}"] if path.name == "config.yaml" and is_run(path.parent) else []
    config = load_config(recipe, [*own, *_words(overrides)])
    folder = config.run.dir or str(Path("checkpoints", path.stem))
    return config.changed("run", dir=folder), Path(folder)


def _words(overrides: Overrides) -> list[str]:
    return [_word(*item) for item in overrides.items()] if isinstance(overrides, Mapping) else list(overrides)


def _word(key: str, value: Any) -> str:
    structured = value is None or isinstance(value, list | tuple | dict)
    return f"{key}={json.dumps(value, ensure_ascii=False, default=str) if structured else value}"


def _apply(content: dict[str, Any], override: str) -> None:
    key, equals, text = override.partition("=")
    section, dot, name = key.strip().partition(".")
    if not (equals and dot):
        raise UserError(f"'{override}' should look like section.key=value, for example run.seed=1.")
    if not isinstance(content.setdefault(section, {}), dict):
        raise UserError(f"'{override}': {section} is not a section with keys.")
    # Only lists, maps and null are read as YAML, so that a path with a `#` or a `:` in it stays a path.
    value = parse_yaml(text, key) if text.startswith(("[", "{")) or text == "null" else text
    name, dot, inner = name.partition(".")
    earlier = content[section].get(name)
    content[section][name] = (earlier if isinstance(earlier, dict) else {}) | {inner: value} if dot else value


def flatten(config: Config) -> dict[str, Any]:
    sections = config.model_dump(mode="json", exclude={"format"})
    return {f"{section}.{key}": value for section, keys in sections.items() for key, value in keys.items()}


def as_yaml(config: Config) -> str:
    """Policy keys that were left to the checkpoint stay out, so that it reads back as the same config."""
    unset = {"policy": type(config.policy).model_fields.keys() - config.policy.model_fields_set}
    return yaml.safe_dump(config.model_dump(mode="json", exclude=unset), sort_keys=False, allow_unicode=True)
