"""A run's `metrics.jsonl`, which has a line for each iteration. In `sft`'s, an iteration is an optimizer step."""

import json
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from vla_rl.files import check_format, flush, write_text
from vla_rl.folders import set_aside

METRICS_FILE = "metrics.jsonl"
METRICS_FORMAT = 1
VALIDATION_SUCCESS = "validation/success_rate"
INITIAL_VALIDATION_SUCCESS = "validation/initial_success_rate"  # before any update, in the first iteration's line
_RL_KEYS = {"format", "iteration", "episodes", "success_rate"}
_SFT_KEYS = {"format", "iteration", "loss", "examples"}

Metrics = dict[str, Any]


def rewind_metrics(run: Path, iteration: int, keep_original: bool = False) -> None:
    """Drop the lines after the last save, whose iterations will be run again. A damaged file is kept beside the new."""
    lines = [_parse(line, run) for line in _read_lines(run)]
    whole = [line for line in lines if line is not None]
    saved = [line for line in whole if line["iteration"] <= iteration]
    if len(whole) < len(lines):
        kept = set_aside(run / METRICS_FILE, "damaged")
        warnings.warn(
            f"{run / METRICS_FILE} had damaged lines, which are left out. It is kept as {kept}.", stacklevel=1
        )
    elif keep_original and len(saved) < len(whole):
        kept = set_aside(run / METRICS_FILE, "earlier")
        warnings.warn(f"{run} goes back to iteration {iteration}. Its metrics so far are kept as {kept}.", stacklevel=1)
    write_metrics(run, saved)


def write_metrics(run: Path, lines: list[Metrics]) -> None:
    _write_lines(run, [json.dumps(line) for line in lines])


def append_metrics(run: Path, metrics: Metrics) -> None:
    with (run / METRICS_FILE).open("a") as file:
        file.write(json.dumps({"format": METRICS_FORMAT} | metrics) + "\n")
    flush(run / METRICS_FILE)


def amend_metrics(run: Path, metrics: Metrics) -> None:
    """Add to the last line. It has to be on the disk before a save, and so before that save's cost is known."""
    *earlier, last = _read_lines(run)
    _write_lines(run, [*earlier, json.dumps(json.loads(last) | metrics)])


def read_metrics(run: Path) -> list[Metrics]:
    lines = [_parse(line, run) for line in _read_lines(run)]
    if None in lines:
        warnings.warn(f"Line {lines.index(None) + 1} of {run / METRICS_FILE} is damaged, and left out.", stacklevel=1)
    return [line for line in lines if line is not None]


def validation_curve(lines: Sequence[Metrics]) -> list[tuple[int, float]]:
    """Return the iterations that were done at each validation, with its success rate."""
    initial = [(0, line[INITIAL_VALIDATION_SUCCESS]) for line in lines[:1] if INITIAL_VALIDATION_SUCCESS in line]
    return initial + [(line["iteration"], line[VALIDATION_SUCCESS]) for line in lines if VALIDATION_SUCCESS in line]


def _read_lines(run: Path) -> list[str]:
    path = run / METRICS_FILE
    text = path.read_text(encoding="utf-8-sig", errors="replace") if path.exists() else ""
    return [line for line in text.splitlines() if line.strip()]


def _write_lines(run: Path, lines: list[str]) -> None:
    write_text(run / METRICS_FILE, "".join(f"{line}\n" for line in lines))


def _parse(line: str, run: Path) -> Metrics | None:
    """Return None for a line that is cut short, or is not an iteration's."""
    try:
        metrics = json.loads(line)
    except (ValueError, RecursionError):
        return None
    if not isinstance(metrics, dict) or not isinstance(metrics.get("format"), int):
        return None
    check_format(metrics["format"], METRICS_FORMAT, run / METRICS_FILE)
    is_numeric = all(isinstance(value, int | float) for value in metrics.values())
    is_whole = metrics.keys() >= _RL_KEYS or metrics.keys() >= _SFT_KEYS
    return metrics if is_numeric and is_whole else None
