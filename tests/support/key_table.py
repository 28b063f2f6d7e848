"""Writes the tables of keys in docs/configuration.md from the schema. `make docs` runs this."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from vla_rl.config.options import OpenSection
from vla_rl.config.parsing import Section
from vla_rl.config.schema import Config

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
MARK = "<!-- `make docs` writes everything below from the code. -->\n"


def expected_page():
    """Return the page's hand-written start, followed by a table for each section of the config."""
    introduction, _, _ = PAGE.read_text().partition(MARK)
    lines = []
    for section, field in Config.model_fields.items():
        if section != "format":
            lines += _section_table(section, field.annotation)
    return introduction + MARK + "\n".join(lines) + "\n"


def _section_table(section, model):
    fields = dict(model.model_fields)
    if issubclass(model, OpenSection):
        fields |= model.built_in_fields()
    lines = ["", f"### {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
    for key, field in fields.items():
        is_nested = isinstance(field.default, Section)
        rows = (
            {f"{key}.{name}": inner for name, inner in field.annotation.model_fields.items()}
            if is_nested
            else {key: field}
        )
        lines += [f"| `{section}.{name}` | {_default(row)} | {_meaning(row)} |" for name, row in rows.items()]
    return lines


def _default(field):
    if field.default is None:
        return ""
    text = json.dumps(field.default).replace('"', "")
    return f"`{text}`"


def _meaning(field):
    """Return the description, followed by the choices if the type is a `Literal` or a union with one."""
    choices = []
    for annotation in (field.annotation, *get_args(field.annotation)):
        if get_origin(annotation) is Literal:
            choices += [f"`{choice}`" for choice in get_args(annotation)]
    takes_other_values = bool in get_args(field.annotation)
    if not choices or takes_other_values:
        return field.description
    return f"{field.description} One of {', '.join(choices)}."


if __name__ == "__main__":
    PAGE.write_text(expected_page())
