"""A command's process: the signals that stop it, and output streams that may be closed, full or unread."""

import io
import os
import signal
import sys
import threading
import warnings
from contextlib import suppress
from pathlib import Path
from types import FrameType

from vla_rl.cli.failures import explain
from vla_rl.display import discard_output


def set_up_process() -> None:
    """Make SIGTERM and a closed terminal stop a command as Ctrl-C does, and set up its messages."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    if signal.getsignal(signal.SIGHUP) != signal.SIG_IGN:  # as it is under nohup
        signal.signal(signal.SIGHUP, _hang_up)

    for name in ("stdout", "stderr"):
        if getattr(sys, name) is None:  # it was closed at the start, as by `>&-`
            setattr(sys, name, Path(os.devnull).open("w"))  # noqa: SIM115
    if isinstance(sys.stdout, io.TextIOWrapper):
        sys.stdout.reconfigure(errors="backslashreplace")  # an instruction may not fit the locale
    warnings.formatwarning = lambda message, *_, **__: f"warning: {message}\n"
    if threading.excepthook is threading.__excepthook__:
        threading.excepthook = _report_thread_failure


def _report_thread_failure(arguments: threading.ExceptHookArgs) -> None:
    """A library's thread, such as TensorBoard's writer, may be the first to find the disk full."""
    failure = explain(arguments.exc_value) if isinstance(arguments.exc_value, Exception) else None
    if failure:
        report(f"warning: {failure.message}")
    else:
        threading.__excepthook__(arguments)


def _hang_up(number: int, frame: FrameType | None) -> None:
    """Stop only once. Both the shell and the kernel send SIGHUP, and the second would interrupt the cleaning up."""
    signal.signal(signal.SIGHUP, lambda *_: None)
    raise KeyboardInterrupt


def report(text: str) -> None:
    """Write a command's last message, if stderr still takes any."""
    with suppress(OSError):
        sys.stderr.write(f"{text}\n")


def finish_output() -> None:
    """Drop what cannot be written. Python would try again as it exits, print that error, and change the status."""
    for stream in (sys.stdout, sys.stderr):
        try:
            stream.flush()
        except OSError:
            discard_output(stream)
