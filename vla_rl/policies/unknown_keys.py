"""Telling the user of keys in a checkpoint's files that a newer release or a fork of their writer added."""

import warnings
from collections.abc import Collection


def warn_of_unknown_keys(keys: Collection[str], where: str) -> None:
    if keys:
        warnings.warn(
            f"{where} has keys that vla-rl does not know, and ignores: {', '.join(sorted(keys))}. "
            "If they change what the policy computes, its actions here are wrong.",
            stacklevel=1,
        )
