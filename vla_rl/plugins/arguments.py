"""Reading a plug-in's arguments, which recipes and the command line leave as text."""

import inspect
import re
import warnings
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any

_BOOLEANS = {"true": True, "false": False}
_SWITCHES = _BOOLEANS | {"yes": True, "no": False, "on": True, "off": False}  # for a parameter that takes a boolean
_NEGATIVE_WORDS = ("no", "off", "none")


def parse_arguments(function: Callable[..., Any], arguments: Mapping[str, Any]) -> dict[str, Any]:
    """Read numbers and booleans, except where the function takes text."""
    if not arguments:
        return {}
    parameters = inspect.signature(function).parameters
    return {name: _parse_argument(name, value, parameters.get(name)) for name, value in arguments.items()}


def _parse_argument(name: str, value: Any, parameter: inspect.Parameter | None) -> Any:
    if _takes(str, parameter):
        if isinstance(value, bool):
            warnings.warn(f"The argument {name} takes text, and YAML has read it as {value}. Quote it.", stacklevel=1)
        return value
    word = value.lower() if isinstance(value, str) else None
    if word in _SWITCHES and _takes(bool, parameter):
        return _SWITCHES[word]
    if word in _NEGATIVE_WORDS:
        warnings.warn(
            f"The argument {name} is passed as the text '{value}', which Python takes for true. If you meant "
            "otherwise, write false or null.",
            stacklevel=1,
        )
    return _parse_value(value)


def _takes(kind: type, parameter: inspect.Parameter | None) -> bool:
    """Tell by its default or its annotation, which may be a text, and may allow None."""
    if parameter is None:
        return False
    annotation = parameter.annotation
    written = annotation if isinstance(annotation, str) else inspect.formatannotation(annotation)
    named_types = set(re.findall(r"\w+", written)) - {"typing", "Optional", "None"}
    return type(parameter.default) is kind or named_types == {kind.__name__}


def _parse_value(value: Any) -> Any:
    """Parse the texts in a value of any depth. `1.0` stays a float."""
    if isinstance(value, dict):
        return {key: _parse_value(item) for key, item in value.items()}
    if isinstance(value, list):
        return [_parse_value(item) for item in value]
    if not isinstance(value, str):
        return value
    for number_type in (int, float):
        with suppress(ValueError):
            return number_type(value)
    return _BOOLEANS.get(value.lower(), value)
