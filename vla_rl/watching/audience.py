"""All that is told of each iteration: the terminal, the trackers and `report.html`."""

import time
from pathlib import Path
from typing import Any

from vla_rl.checkpoint.run_folder import read_metrics
from vla_rl.config.schema import Config
from vla_rl.display import Display
from vla_rl.evaluation.report import write_report
from vla_rl.files import read_json
from vla_rl.ranks import Ranks
from vla_rl.watching.commentary import describe_iteration
from vla_rl.watching.trackers import TensorBoard, Tracker, Wandb

_REPORT_INTERVAL_S = 20


class Audience:
    def __init__(self, run: Path, config: Config, done: int, ranks: Ranks, display: Display) -> None:
        self._run, self._last, self._display, self._first = run, config.run.iterations, display, ranks.first
        self._trackers: list[Tracker] = []
        self._report_due = 0.0
        if ranks.first and config.log.tensorboard:
            self._trackers.append(TensorBoard(run, done))
        if ranks.first and config.log.wandb:
            self._trackers.append(Wandb(run, config))
        display.progress("Training", done, self._last)

    def tell(self, line: dict[str, Any]) -> None:
        self._display.say(describe_iteration(line, self._last))
        self._display.progress("Training", line["iteration"], self._last)
        for tracker in self._trackers:
            tracker.add(line)
        if self._first and time.monotonic() >= self._report_due:
            report_run(self._run, "before")
            self._report_due = time.monotonic() + _REPORT_INTERVAL_S

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()


def report_run(run: Path, *stages: str) -> None:
    """With the evaluations of these stages, where they exist."""
    files = {f"eval/{stage}": run / "eval" / stage / "results.json" for stage in stages}
    evaluations = {folder: read_json(file) for folder, file in files.items() if file.exists()}
    write_report(run, run.resolve().name, evaluations, read_metrics(run))
