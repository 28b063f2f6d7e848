"""Short messages for the failures that are the machine's, not the program's: a full disk, no permission, no memory."""

import errno
import os
from typing import NamedTuple

from vla_rl.errors import UserError, WorkerError

EXIT_FAILURE = 1
EXIT_BAD_INPUT = 2


class Failure(NamedTuple):
    message: str
    status: int


class _Advice(NamedTuple):
    fix: str
    status: int


_MAKE_ROOM = _Advice("Make room, or name a folder on another disk.", EXIT_FAILURE)
_USE_LESS_MEMORY = _Advice(
    "Lower the batch sizes, the episodes or the step limit. `vla-rl doctor` estimates a run's memory.", EXIT_FAILURE
)
_ADVICE = {
    errno.ENOSPC: _MAKE_ROOM,
    errno.EDQUOT: _MAKE_ROOM,
    errno.EFBIG: _Advice("Raise `ulimit -f`, or name a folder on another disk.", EXIT_FAILURE),
    errno.ENOMEM: _USE_LESS_MEMORY,
    errno.EMFILE: _Advice("Raise `ulimit -n`, or lower env.workers.", EXIT_FAILURE),
    errno.EROFS: _Advice("Name a folder that can be written.", EXIT_BAD_INPUT),
    errno.EACCES: _Advice("Change its permissions, or name another path.", EXIT_BAD_INPUT),
    errno.ELOOP: _Advice("A link leads back to itself. Remove it, or name another path.", EXIT_BAD_INPUT),
    errno.ENAMETOOLONG: _Advice("Name a shorter path.", EXIT_BAD_INPUT),
}
_OUT_OF_MEMORY_WORDS = ("can't allocate memory", "CUDA out of memory", "MemoryError", "std::bad_alloc")
_UNKNOWN_HOME = "Could not determine home directory."  # pathlib's `RuntimeError`
_MAX_DETAIL_CHARACTERS = 300


def explain(error: Exception) -> Failure | None:
    """Return what a command reports of an error. None means a bug, whose traceback is wanted."""
    if isinstance(error, UserError):
        return Failure(str(error), EXIT_BAD_INPUT)
    if type(error) is OSError and error.errno is None:  # a message of our own
        return Failure(str(error), EXIT_FAILURE)
    if isinstance(error, WorkerError):
        *_, last_line = str(error).strip().split("\n")  # of that process's traceback
        failure = _explain_text(last_line)
        return Failure(failure.message if failure else str(error), EXIT_FAILURE)
    if str(error) == _UNKNOWN_HOME:
        return Failure("A path starts with ~NAME, and there is no such user. For your home, write ~/.", EXIT_BAD_INPUT)

    for cause in _root_cause_first(error):
        failure = _explain_error(cause)
        if failure:
            return failure
    return Failure(str(error), EXIT_FAILURE) if isinstance(error, OSError) else None


def _root_cause_first(error: BaseException) -> list[BaseException]:
    """Return the error and those that led to it. Cleaning up after a full disk often fails in its own way."""
    chain = [error]
    earlier = error.__cause__ or error.__context__
    while earlier and earlier not in chain:
        chain.insert(0, earlier)
        earlier = earlier.__cause__ or earlier.__context__
    return chain


def _explain_error(error: BaseException) -> Failure | None:
    if isinstance(error, OSError) and error.errno in _ADVICE:
        advice = _ADVICE[error.errno]
        place = f": {error.filename!s:.{_MAX_DETAIL_CHARACTERS}}" if error.filename else ""
        return Failure(f"{os.strerror(error.errno)}{place}. {advice.fix}", advice.status)
    return _explain_text(f"{type(error).__name__}: {error}")


def _explain_text(text: str) -> Failure | None:
    """Compiled libraries and other processes pass on only the words of the system's error."""
    if any(words in text for words in _OUT_OF_MEMORY_WORDS):
        return Failure(f"Out of memory. {_USE_LESS_MEMORY.fix}", _USE_LESS_MEMORY.status)
    for number, advice in _ADVICE.items():
        reason = os.strerror(number)
        if reason in text:
            detail = " ".join(text.split())[:_MAX_DETAIL_CHARACTERS]
            return Failure(f"{reason}. {advice.fix}\n({detail})", advice.status)
    return None
