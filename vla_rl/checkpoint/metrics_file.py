"""A run's `metrics.jsonl`, which has a line for each iteration."""

import json
from pathlib import Path
from typing import Any

from vla_rl.files import check_format, flush, write_text

METRICS_FORMAT = 1


def _lines(run: Path) -> list[str]:
    path = run / "metrics.jsonl"
    return path.read_text().splitlines() if path.exists() else []


def _write_lines(run: Path, lines: list[str]) -> None:
    write_text(run / "metrics.jsonl", "".join(f"{line}\n" for line in lines))


def rewind_metrics(run: Path, iteration: int) -> None:
    """Lines after the last save belong to iterations that will be run again."""
    _write_lines(run, _lines(run)[:iteration])


def append_metrics(run: Path, metrics: dict[str, Any]) -> None:
    with (run / "metrics.jsonl").open("a") as file:
        file.write(json.dumps({"format": METRICS_FORMAT} | metrics) + "\n")
    flush(run / "metrics.jsonl")


def amend_metrics(run: Path, metrics: dict[str, Any]) -> None:
    """Add to the last line. It has to be on the disk before a save, and so before that save's cost is known."""
    *earlier, last = _lines(run)
    _write_lines(run, [*earlier, json.dumps(json.loads(last) | metrics)])


def read_metrics(run: Path) -> list[dict[str, Any]]:
    lines = [json.loads(line) for line in _lines(run)]
    for line in lines:
        check_format(line.get("format"), METRICS_FORMAT, run / "metrics.jsonl")
    return lines
