"""What the user sees while a command runs: progress bars on a terminal, and plain lines when the output is piped."""

import errno
import os
import sys
import time
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Protocol, TextIO

from tqdm import tqdm

_BAR_FORMAT = "{desc} {bar} {n}/{total}, {remaining} left"
_PIPED_INTERVAL_S = 15
_READER_IS_GONE = (errno.EPIPE, errno.ECONNRESET, errno.EIO)  # a closed pipe, socket or terminal


class Display(Protocol):
    def say(self, text: str) -> None:
        """Show a message."""

    def progress(self, label: str, done: int, total: int) -> None:
        """Open or advance the progress bar called `label`. It closes when `done` reaches `total`."""


class Silent:
    """A display that shows nothing."""

    def say(self, text: str) -> None:
        pass

    def progress(self, label: str, done: int, total: int) -> None:
        pass


@contextmanager
def reader_may_leave(stream: TextIO) -> Iterator[None]:
    """Flush what the block writes to `stream`. If nobody reads it any more, discard that and all later output."""
    try:
        yield
        stream.flush()
    except OSError as error:
        if error.errno not in _READER_IS_GONE:
            raise
        discard_output(stream)


def discard_output(stream: TextIO) -> None:
    """Send a stream to the null device, so that no later write fails, nor the flush as Python exits."""
    null_device = os.open(os.devnull, os.O_WRONLY)
    os.dup2(null_device, stream.fileno())
    os.close(null_device)


@dataclass
class _ProgressTimer:
    """What is needed to estimate the remaining time without a bar. Times are `time.monotonic()` seconds."""

    start_time: float
    start_count: int
    last_print_time: float


class Terminal:
    """A display that writes messages to stdout and progress to stderr. Work goes on when their readers leave."""

    def __init__(self) -> None:
        self._bars: dict[str, tqdm] = {}
        self._timers: dict[str, _ProgressTimer] = {}

    def say(self, text: str) -> None:
        with reader_may_leave(sys.stdout):
            tqdm.write(text, file=sys.stdout)

    def progress(self, label: str, done: int, total: int) -> None:
        with reader_may_leave(sys.stderr):
            if sys.stderr.isatty():
                self._draw_bar(label, done, total)
            else:
                self._print_line(label, done, total)

    def _draw_bar(self, label: str, done: int, total: int) -> None:
        if label not in self._bars:
            self._bars[label] = tqdm(desc=label, initial=done, total=total, leave=False, bar_format=_BAR_FORMAT)
        bar = self._bars[label]
        bar.update(done - bar.n)
        if done >= total:
            del self._bars[label]
            bar.close()

    def _print_line(self, label: str, done: int, total: int) -> None:
        if done >= total:
            self._timers.pop(label, None)
            return

        now = time.monotonic()
        timer = self._timers.setdefault(label, _ProgressTimer(start_time=now, start_count=done, last_print_time=now))
        if done > timer.start_count and now - timer.last_print_time >= _PIPED_INTERVAL_S:
            seconds_per_item = (now - timer.start_time) / (done - timer.start_count)
            remaining = tqdm.format_interval(seconds_per_item * (total - done))
            tqdm.write(f"{label}: {done}/{total}, {remaining} left", file=sys.stderr)
            timer.last_print_time = now
