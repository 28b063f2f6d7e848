"""What the user sees while a command runs: bars on a terminal, plain lines when piped."""

import sys
import time
from typing import Protocol

from tqdm import tqdm

_PIPED_INTERVAL_S = 15


class Display(Protocol):
    def say(self, text: str) -> None: ...

    def progress(self, label: str, done: int, total: int) -> None:
        """Open, move or (when `done` reaches `total`) close the bar called `label`."""


class Silent:
    def say(self, text: str) -> None:
        pass

    def progress(self, label: str, done: int, total: int) -> None:
        pass


class Terminal:
    """Results go to stdout and progress to stderr."""

    def __init__(self) -> None:
        self._bars: dict[str, tqdm] = {}
        self._clocks: dict[str, tuple[float, int, float]] = {}  # started at, count then, last printed at

    def say(self, text: str) -> None:
        tqdm.write(text, file=sys.stdout)
        sys.stdout.flush()

    def progress(self, label: str, done: int, total: int) -> None:
        if sys.stderr.isatty():
            self._draw(label, done, total)
        else:
            self._print(label, done, total)

    def _draw(self, label: str, done: int, total: int) -> None:
        if label not in self._bars:
            layout = "{desc} {bar} {n}/{total}, {remaining} left"
            self._bars[label] = tqdm(desc=label, initial=done, total=total, leave=False, bar_format=layout)
        self._bars[label].update(done - self._bars[label].n)
        if done >= total:
            self._bars.pop(label).close()

    def _print(self, label: str, done: int, total: int) -> None:
        now = time.monotonic()
        started, first, printed = self._clocks.setdefault(label, (now, done, now))
        if done >= total:
            del self._clocks[label]
        elif done > first and now - printed >= _PIPED_INTERVAL_S:
            left = tqdm.format_interval((now - started) / (done - first) * (total - done))
            tqdm.write(f"{label}: {done}/{total}, {left} left", file=sys.stderr)
            self._clocks[label] = (started, first, now)
