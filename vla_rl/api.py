"""Training, evaluating, comparing and merging from Python. The commands of those names call these functions.

`settings` maps a recipe's keys to values, as in `{"run.seed": 1}`, or lists `key=value` words. Bad input raises
`vla_rl.UserError`. Heavy imports wait until the settings have been checked.
"""

from pathlib import Path
from typing import TYPE_CHECKING, Any

from vla_rl.config.recipes import DEFAULT, Overrides, load_config, load_run
from vla_rl.config.schema import Config
from vla_rl.display import Display, Terminal
from vla_rl.errors import UserError

if TYPE_CHECKING:
    from vla_rl.model_files.card import ModelCard

__all__ = ["compare", "evaluate", "merge", "metrics", "train"]


def train(recipe: str | Path | None = DEFAULT, settings: Overrides = (), *, display: Display | None = None) -> Path:
    """Start or resume a run. Returns its folder."""
    config, run = load_run(recipe, settings)

    from vla_rl.runtime.devices import torch_threads
    from vla_rl.train import train as run_stages

    with torch_threads(config.run.threads):
        run_stages(config, run, display or Terminal())
    return run


def metrics(run: str | Path) -> list[dict[str, Any]]:
    """A dict for each iteration so far."""
    from vla_rl.checkpoint.metrics_file import read_metrics

    if not (folder := Path(run).expanduser()).joinpath("metrics.jsonl").is_file():
        raise UserError(f"{folder} has no metrics.jsonl. Name a run's folder.")
    return read_metrics(folder)


def evaluate(
    checkpoint: str | Path,
    out: str | Path,
    settings: Overrides = (),
    *,
    recipe: str | Path | None = None,
    display: Display | None = None,
) -> dict[str, Any]:
    """Start or continue an evaluation in `out`. Returns the content of its `results.json`."""
    config, folder = load_config(recipe, settings), Path(out).expanduser()

    from vla_rl.cluster.launch import fit_to_machine, ranks_only
    from vla_rl.evaluation.evaluate import Evaluation
    from vla_rl.evaluation.multi_suite import evaluate_suites
    from vla_rl.evaluation.settings import EvalSettings
    from vla_rl.policies.loading import Checkpoint
    from vla_rl.reporting.html import write_evaluation_report
    from vla_rl.runtime.devices import torch_threads
    from vla_rl.sim.registry import find_suite

    found = Checkpoint.find(checkpoint)
    env = (config := _on_its_own_suite(config, found.card)).env
    names = [env.suite] if Path(env.suite).exists() else [name.strip() for name in env.suite.split(",")]
    evaluations = [Evaluation(EvalSettings.from_config(config), find_suite(name, env), found) for name in names]
    with torch_threads(config.run.threads), ranks_only(fit_to_machine(config), folder) as cluster:
        results = evaluate_suites(evaluations, folder, display or Terminal(), cluster.run)
    write_evaluation_report(folder)
    return results


def _on_its_own_suite(config: Config, card: "ModelCard") -> Config:
    """By default, a checkpoint is evaluated on what it was trained on."""
    from vla_rl.sim.registry import imports_code

    if not card.suite or "suite" in (given := config.env.model_fields_set):
        return config
    if any(
        imports_code(name.strip()) for name in card.suite.split(",")
    ):  # a checkpoint does not get to choose code to run
        raise UserError(
            f"This checkpoint was trained on an imported environment. To import it, add env.suite={card.suite}."
        )
    return config.changed("env", suite=card.suite, **{} if "tasks" in given else {"tasks": card.tasks})


def compare(
    first: str | Path,
    second: str | Path,
    out: str | Path,
    settings: Overrides = (),
    *,
    recipe: str | Path | None = None,
    display: Display | None = None,
) -> dict[str, Any]:
    """Pair two evaluations' episodes. Returns the content of `comparison.json`, whose gains are the second's."""
    config = load_config(recipe, settings)

    from vla_rl.evaluation.compare import compare as pair
    from vla_rl.evaluation.settings import EvalSettings
    from vla_rl.reporting.html import write_comparison

    first, second, out = (Path(folder).expanduser() for folder in (first, second, out))
    comparison = pair(first, second, out, EvalSettings.from_config(config), display or Terminal())
    write_comparison(out, comparison)
    return comparison


def merge(
    adapter: str | Path,
    out: str | Path,
    base: str | Path | None = None,
    *,
    force: bool = False,
    display: Display | None = None,
) -> float:
    """Write a full checkpoint. Returns the share of the adapter's effect that was lost to rounding."""
    from vla_rl.checkpoint.merge import merge as fold

    return fold(adapter, Path(out).expanduser(), str(base) if base else None, force, display or Terminal())
