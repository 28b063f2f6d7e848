"""Training by RL."""

from pathlib import Path
from typing import Any

from vla_rl.config.recipes import DEFAULT, Overrides, load_run
from vla_rl.display import Display, Terminal
from vla_rl.errors import UserError
from vla_rl.files import expand_home


def train(recipe: str | Path | None = DEFAULT, settings: Overrides = (), *, display: Display | None = None) -> Path:
    """Start or resume a run, and return its folder."""
    config, run = load_run(recipe, settings)

    from vla_rl.runtime.devices import torch_threads
    from vla_rl.train import train as run_stages

    with torch_threads(config.run.threads):
        run_stages(config, run, display or Terminal())
    return run


def doctor(recipe: str | Path | None = DEFAULT, settings: Overrides = (), *, display: Display | None = None) -> None:
    """Try a recipe, and raise `UserError` if a check fails."""
    config, folder = load_run(recipe, settings)
    display = display or Terminal()

    from vla_rl.doctor.runner import run_checks
    from vla_rl.runtime.devices import torch_threads

    with torch_threads(config.run.threads):
        failed = run_checks(config, folder, display)
    if failed:
        raise UserError(f"These checks failed: {', '.join(failed)}. Their lines name the fixes.")
    if config.run.gpu_memory_gib:
        display.say("These are estimates. To try the recipe, run the doctor on that card without run.gpu_memory_gib.")
    else:
        display.say("Ready to train.")


def metrics(run: str | Path) -> list[dict[str, Any]]:
    """Return the metrics of each iteration so far, of a run or of the folder that `sft` wrote."""
    from vla_rl.checkpoint.metrics_file import read_metrics

    folder = expand_home(run)
    if not (folder / "metrics.jsonl").is_file():
        raise UserError(f"{folder} has no metrics.jsonl. Name a run's folder.")
    return read_metrics(folder)
