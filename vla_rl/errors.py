"""The errors that commands report without a traceback of their own, and helpers for their messages."""

from collections.abc import Iterable
from difflib import get_close_matches

_MAX_NAMES_SHOWN = 3


class UserError(ValueError):
    """Bad input or a missing prerequisite. The message names the cause and the fix; commands exit with status 2."""


class MissingStatistics(UserError):
    """A checkpoint has no action statistics for the suite. Fine-tuning on demonstrations can supply them."""


class BaseChanged(UserError):
    """A base checkpoint changed during training. The adapter has been written, but could not be merged."""


class NewerFormat(UserError):
    """A later release wrote a file. It must not be taken for a damaged one."""


class WorkerError(RuntimeError):
    """A simulator worker or a rank failed. The message holds that process's traceback; commands exit with status 1."""


class OutOfMemory(WorkerError):
    """A rank ran out of memory in a pass that the other ranks were part of. A smaller micro-batch may fit."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """Return a sentence that offers the choice closest to `word`, or all choices if none is close."""
    choices = list(choices)
    matches = get_close_matches(word, choices, n=1)
    if matches:
        return f"Did you mean '{matches[0]}'?"
    return f"Choose from: {', '.join(choices)}."


def name_some(names: Iterable[str]) -> str:
    """List the first few names in alphabetical order and count the rest, as in "a, b, c and 2 more"."""
    names = sorted(names)
    shown = ", ".join(names[:_MAX_NAMES_SHOWN])
    if len(names) > _MAX_NAMES_SHOWN:
        return f"{shown} and {len(names) - _MAX_NAMES_SHOWN} more"
    return shown
