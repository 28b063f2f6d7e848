"""Sends each iteration's metrics to `metrics.jsonl`, the console, the trackers and `report.html`."""

import time
from pathlib import Path
from typing import Any

from vla_rl.checkpoint.metrics_file import (
    INITIAL_VALIDATION_SUCCESS,
    VALIDATION_SUCCESS,
    amend_metrics,
    append_metrics,
    rewind_metrics,
)
from vla_rl.display import Display
from vla_rl.reporting.console import describe_iteration, describe_validation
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
        self._initial_metrics: dict[str, float] = {}
        self._report_due = 0.0
        if is_main:
            rewind_metrics(run, iterations_done)
        display.progress("Training", iterations_done, last_iteration)

    def log_initial_validation(self, metrics: dict[str, float]) -> None:
        """`metrics.jsonl` has no line for the start, so the first iteration's line takes the success rate."""
        if VALIDATION_SUCCESS not in metrics:
            return
        self._initial_metrics = {INITIAL_VALIDATION_SUCCESS: metrics[VALIDATION_SUCCESS]}
        self._display.say(describe_validation(metrics[VALIDATION_SUCCESS], int(metrics["validation/episodes"]), 0))
        for tracker in self._trackers:
            tracker.add({"iteration": 0} | metrics)

    def log(self, metrics: dict[str, float]) -> None:
        self._metrics = metrics | self._initial_metrics | {"save_seconds": 0.0}
        self._initial_metrics = {}
        if self._is_main:
            append_metrics(self._run, self._metrics)

    def amend(self, metrics: dict[str, float]) -> None:
        self._metrics |= metrics
        if self._is_main:
            amend_metrics(self._run, metrics)

    def flush(self) -> None:
        self._display.say(describe_iteration(self._metrics, self._last_iteration))
        if VALIDATION_SUCCESS in self._metrics:
            episodes = self._metrics["validation/episodes"]
            self._display.say(
                describe_validation(self._metrics[VALIDATION_SUCCESS], episodes, self._metrics["iteration"])
            )
        self._display.progress("Training", self._metrics["iteration"], self._last_iteration)
        for tracker in self._trackers:
            tracker.add(self._metrics)
        if self._is_main and time.monotonic() >= self._report_due:
            write_run_report(self._run, "before")
            self._report_due = time.monotonic() + _REPORT_INTERVAL_S

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()
