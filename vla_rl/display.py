"""What the user sees while a command runs: progress bars on a terminal, and plain lines when the output is piped."""

import sys
import time
from dataclasses import dataclass
from typing import Protocol

from tqdm import tqdm

_BAR_FORMAT = "{desc} {bar} {n}/{total}, {remaining} left"
_PIPED_INTERVAL_S = 15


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


@dataclass
class _ProgressTimer:
    """What is needed to estimate the remaining time without a bar. Times are `time.monotonic()` seconds."""

    start_time: float
    start_count: int
    last_print_time: float


class Terminal:
    """A display that writes messages to stdout and progress to stderr."""

    def __init__(self) -> None:
        self._bars: dict[str, tqdm] = {}
        self._timers: dict[str, _ProgressTimer] = {}

    def say(self, text: str) -> None:
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()

    def progress(self, label: str, done: int, total: int) -> None:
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
