"""Sends the progress of imitation to `metrics.jsonl`, the console, the trackers and `report.html`."""

from pathlib import Path

from vla_rl.checkpoint.metrics_file import append_metrics, read_metrics, rewind_metrics
from vla_rl.config.schema import Config
from vla_rl.display import Display
from vla_rl.files import write_text
from vla_rl.folders import HeldFolder
from vla_rl.learner.supervised.loop import VALIDATION_LOSS
from vla_rl.reporting.html import metric_series, render
from vla_rl.reporting.trackers import Tracker, open_trackers

_CHARTS = {
    "loss": "Training loss",
    VALIDATION_LOSS: "Validation loss",
    "grad_norm": "Gradient norm",
    "lr": "Learning rate",
}


class SftLogger:
    """Only the main rank has one. It implements `FitLogger`."""

    def __init__(self, out: Path, config: Config, held_folder: HeldFolder, display: Display) -> None:
        self._out = out
        self._config = config
        self._held_folder = held_folder
        self._display = display
        self._trackers: list[Tracker] = []

    def begin(self, steps_done: int) -> None:
        rewind_metrics(self._out, steps_done)
        self._trackers = open_trackers(self._out, self._config, steps_done)

    def log(self, metrics: dict[str, float]) -> None:
        self._held_folder.check()
        append_metrics(self._out, metrics)
        for tracker in self._trackers:
            tracker.add(metrics)
        sft = self._config.sft
        if sft.validates_after(int(metrics["iteration"])):
            text = f"Step {metrics['iteration']}/{sft.steps}: loss {metrics['loss']:.3f}"
            if VALIDATION_LOSS in metrics:
                text += f", validation loss {metrics[VALIDATION_LOSS]:.3f}"
            self._display.say(text)
            self._write_report()

    def close(self) -> None:
        for tracker in self._trackers:
            tracker.close()

    def _write_report(self) -> None:
        metrics = read_metrics(self._out)
        charts = {title: metric_series(metrics, key) for key, title in _CHARTS.items()}
        page = render("sft.html", title=self._out.name, metrics=metrics, charts=charts, steps=self._config.sft.steps)
        write_text(self._out / "report.html", page)
