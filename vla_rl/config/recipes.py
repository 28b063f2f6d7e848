"""From a recipe's name and `key=value` words to a checked config."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

from vla_rl.config.parsing import parse_yaml, read_yaml, validate
from vla_rl.config.schema import Config
from vla_rl.errors import UserError, suggest
from vla_rl.files import shipped


def shipped_recipes() -> dict[str, Path]:
    return {path.stem: path for path in sorted(shipped("configs").glob("*.yaml"))}


def find_recipe(recipe: str) -> Path:
    recipes, path = shipped_recipes(), Path(recipe).expanduser()
    if recipe in recipes:
        return recipes[recipe]
    if path.is_file():
        return path
    raise UserError(f"'{recipe}' is neither a file nor a shipped recipe. {suggest(recipe, recipes)}")


def load_config(recipe: str | None = None, overrides: Iterable[str] = ()) -> Config:
    """Overrides win over the recipe, and the recipe over the defaults."""
    content: dict[str, Any] = {}
    if recipe is not None:
        path = find_recipe(recipe)
        # A section whose keys are all commented out reads as null.
        content = {key: value for key, value in read_yaml(path).items() if value is not None}
    overrides = list(overrides)
    for override in overrides:
        _apply(content, override)
    sources = [*([recipe] if recipe else []), *(["the command line"] if overrides else [])]
    return validate(Config, content, " with ".join(sources))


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
