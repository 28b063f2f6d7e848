"""Reading YAML that people type, within limits on its size, with errors that name the file and the line."""

import re
from collections.abc import Hashable
from pathlib import Path
from typing import Any, NoReturn

import yaml

from vla_rl.errors import UserError
from vla_rl.files import read_limited

MAX_BYTES = 2**20
MAX_DEPTH = 20
MAX_NODES = 20_000  # keys and values

# A UTF-8 no-break space in the indentation or after a key. YAML would take it for part of a word.
_NO_BREAK_SPACE = re.compile(rb"^ *(?:[\w.]+:)?\xc2\xa0", re.MULTILINE)


def _null_and_bool_resolvers() -> dict[Any, Any]:
    """Return the only implicit conversions that are kept, by the first character of the values that they match.

    YAML 1.1 reads `010` as 8, `1:30` as 90 and `2026-01-01` as a date. So numbers and dates are left as text, for the
    typed model to convert.
    """
    kept = {}
    for first_character, resolvers in yaml.SafeLoader.yaml_implicit_resolvers.items():
        kept[first_character] = [(tag, pattern) for tag, pattern in resolvers if tag.endswith((":null", ":bool"))]
    return kept


class _StrictLoader(yaml.SafeLoader):
    """Refuses duplicate keys, which YAML drops silently, and aliases, which can make a small file enormous."""

    yaml_implicit_resolvers = _null_and_bool_resolvers()
    _depth = 0
    _node_count = 0

    def compose_node(self, parent: Any, index: Any) -> Any:
        self._depth += 1
        self._node_count += 1
        if self.check_event(yaml.AliasEvent):
            self._refuse("aliases (*name) are not supported")
        if self._depth > MAX_DEPTH:
            self._refuse(f"it cannot be read as YAML beyond {MAX_DEPTH} levels of nesting")
        if self._node_count > MAX_NODES:
            self._refuse(f"it cannot be read as YAML beyond {MAX_NODES} keys and values")
        node = super().compose_node(parent, index)
        self._depth -= 1
        return node

    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Hashable, Any]:
        earlier_keys = set()
        for key, _ in node.value:
            if not isinstance(key, yaml.ScalarNode):
                continue
            if key.value in earlier_keys:
                raise yaml.MarkedYAMLError(problem=f"'{key.value}' is given twice", problem_mark=key.start_mark)
            earlier_keys.add(key.value)
        return super().construct_mapping(node, deep)

    def _refuse(self, problem: str) -> NoReturn:
        raise yaml.MarkedYAMLError(problem=problem, problem_mark=self.peek_event().start_mark)


def parse_yaml(text: str | bytes, source: str) -> Any:
    """Parse YAML, leaving numbers and dates as text. `source` names the text in error messages."""
    try:
        return yaml.load(text, _StrictLoader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        hint = " Indent with spaces, not tabs." if "'\\t'" in str(error.problem) else ""
        raise UserError(f"{source}{line}: {error.problem}.{hint}") from None
    except yaml.reader.ReaderError:
        raise UserError(f"{source} is not UTF-8 or UTF-16 text. Save it as UTF-8.") from None
    except (ValueError, LookupError, AttributeError, OverflowError) as error:  # a misused tag, such as `!!int x`
        raise UserError(f"{source} cannot be read as YAML: {error}.") from None


def read_yaml(path: Path) -> dict[str, Any]:
    """Read a YAML file that holds a mapping."""
    raw = read_limited(path, MAX_BYTES, "YAML files")
    no_break_space = _NO_BREAK_SPACE.search(raw)
    if no_break_space:
        line = raw.count(b"\n", 0, no_break_space.start()) + 1
        raise UserError(f"{path}, line {line} has a no-break space, as web pages do. Type an ordinary one.")

    content = parse_yaml(raw, str(path))
    if not isinstance(content, dict):
        raise UserError(f"{path} should hold `key: value` lines.")
    return content
