"""Sends each iteration's metrics to `metrics.jsonl`, the console, the trackers and `report.html`."""

import time
from pathlib import Path
from typing import Any

from vla_rl.checkpoint.metrics_file import amend_metrics, append_metrics, rewind_metrics
from vla_rl.display import Display
from vla_rl.reporting.console import describe_iteration
from vla_rl.reporting.html import write_run_report
from vla_rl.reporting.trackers import Tracker

_REPORT_INTERVAL_S = 20


class RunLogger:
    """An iteration's line must be on the disk before its save, so logging takes up to three calls.

    `log` writes the line, `amend` adds what a save then cost, and `flush` shows the whole. Only the main rank writes.
    """

    def __init__(
        self,
        run: Path,
        iterations_done: int,
        last_iteration: int,
        trackers: list[Tracker],
        is_main: bool,
        display: Display,
    ) -> None:
        self._run = run
        self._last_iteration = last_iteration
        self._trackers = trackers
        self._is_main = is_main
        self._display = display
        self._metrics: dict[str, Any] = {}
        self._report_due = 0.0
        if is_main:
            rewind_metrics(run, iterations_done)
        display.progress("Training", iterations_done, last_iteration)

    def log(self, metrics: dict[str, float]) -> None:
        self._metrics = metrics | {"save_seconds": 0.0}
        if self._is_main:
            append_metrics(self._run, self._metrics)

    def amend(self, metrics: dict[str, float]) -> None:
        self._metrics |= metrics
        if self._is_main:
            amend_metrics(self._run, metrics)

    def flush(self) -> None:
        self._display.say(describe_iteration(self._metrics, self._last_iteration))
        self._display.progress("Training", self._metrics["iteration"], self._last_iteration)
        for tracker in self._trackers:
            tracker.add(self._metrics)
        if self._is_main and time.monotonic() >= self._report_due:
            write_run_report(self._run, "before")
            self._report_due = time.monotonic() + _REPORT_INTERVAL_S

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()
