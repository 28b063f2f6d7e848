"""Types and validators that several sections share."""

import os
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field


def _usable_path(given: str) -> str:
    if "\0" in given:
        raise ValueError("a path cannot hold a null character. In double quotes, write each backslash twice.")
    return os.path.expanduser(given)  # noqa: PTH111


Location = Annotated[str, Field(min_length=1), AfterValidator(_usable_path)]


def switched_off(given: Any) -> Any:
    """Read `false` and its kin as None, for a key that takes a name."""
    word = str(given).lower()
    if word in ("true", "yes", "on"):
        raise ValueError(f"it takes a name, not '{given}'.")
    return None if word in ("false", "no", "off", "none") else given


def one_or_several(given: Any) -> Any:
    """Accept `a` and `a,b` for a key that takes a list."""
    if isinstance(given, str):
        return [word.strip() for word in given.split(",")]
    return [given] if isinstance(given, int) else given


Names = Annotated[tuple[str, ...], BeforeValidator(one_or_several)]


RendererName = Literal["opengl", "cpu"]
