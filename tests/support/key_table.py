"""Writes the tables of keys in docs/configuration.md from the schema: `make docs`."""

import json
from pathlib import Path
from typing import Literal, get_args, get_origin

from vla_rl.config.options import OpenSection
from vla_rl.config.schema import Config

PAGE = Path(__file__).parents[2] / "docs" / "configuration.md"
MARK = "<!-- `make docs` writes everything below from the code. -->\n"


def expected_page():
    lines = []
    for section, holder in Config.model_fields.items():
        if section == "format":
            continue
        model = holder.annotation
        fields = model.model_fields | (model.built_in_fields() if issubclass(model, OpenSection) else {})
        lines += ["", f"### {section}", "", "| Key | Default | Meaning |", "|---|---|---|"]
        for key, field in fields.items():
            kinds = (field.annotation, *get_args(field.annotation))
            choices = [f"`{choice}`" for kind in kinds if get_origin(kind) is Literal for choice in get_args(kind)]
            meaning = field.description + (f" One of {', '.join(choices)}." if choices else "")
            default = "" if field.default is None else "`" + json.dumps(field.default).replace('"', "") + "`"
            lines.append(f"| `{section}.{key}` | {default} | {meaning} |")
    return PAGE.read_text().partition(MARK)[0] + MARK + "\n".join(lines) + "\n"


if __name__ == "__main__":
    PAGE.write_text(expected_page())
