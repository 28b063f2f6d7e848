"""The errors that commands report without a traceback of their own."""

from collections.abc import Iterable
from difflib import get_close_matches


class UserError(ValueError):
    """Bad input or a missing prerequisite. The message names the cause and the fix; commands exit with status 2."""


class MissingStatistics(UserError):
    """A checkpoint has none for the suite. Fine-tuning on demonstrations can supply them."""


class WorkerError(RuntimeError):
    """A simulator worker or a rank failed. The message holds that process's traceback; commands exit with status 1."""


class OutOfMemory(WorkerError):
    """A rank ran out of memory in a pass that the other ranks were part of. A smaller micro-batch may fit."""


def suggest(word: str, choices: Iterable[str]) -> str:
    """A sentence that offers the nearest choice, or all of them when none is near."""
    known = list(choices)
    near = get_close_matches(word, known, n=1)
    return f"Did you mean '{near[0]}'?" if near else f"Choose from: {', '.join(known)}."


def name_some(names: Iterable[str]) -> str:
    listed = sorted(names)
    return ", ".join(listed[:3]) + (f" and {len(listed) - 3} more" if len(listed) > 3 else "")
