"""Evaluating, comparing, and looking at episodes."""

import os
import warnings
from collections.abc import Mapping
from pathlib import Path
from typing import TYPE_CHECKING, Any

from vla_rl.config.options import Trait
from vla_rl.config.recipes import Overrides, is_run, load_config, override_keys, shipped_recipes
from vla_rl.config.schema import Config
from vla_rl.display import Display, Terminal
from vla_rl.errors import UserError
from vla_rl.files import expand_home
from vla_rl.folders import lock_folder, make_folder, new_folder

if TYPE_CHECKING:
    from vla_rl.model_files.card import ModelCard


def evaluate(
    checkpoint: str | Path,
    out: str | Path,
    settings: Overrides = (),
    *,
    recipe: str | Path | None = None,
    display: Display | None = None,
) -> dict[str, Any]:
    """Start or continue an evaluation in `out`, and return the content of its `results.json`.

    `recipe` may also be an earlier evaluation's `results.json`, or its folder, whose settings are then taken.
    """
    earlier_path = _find_results_file(recipe)
    if earlier_path:
        earlier, config = _load_earlier_settings(earlier_path, settings, checkpoint)
    else:
        earlier, config = None, load_config(recipe, settings, command="eval")
    folder = Path(os.path.realpath(expand_home(out)))  # once, since a run may move its link `latest`

    from vla_rl.cluster.launch import Cluster
    from vla_rl.cluster.resources import fit_ranks_to_machine
    from vla_rl.doctor.preflight import check_robot_processes
    from vla_rl.evaluation.differences import describe_differences
    from vla_rl.evaluation.multi_suite import evaluate_suites, plan_evaluations
    from vla_rl.evaluation.settings import EvalSettings
    from vla_rl.policies.loading import Checkpoint
    from vla_rl.reporting.hardware import reporting_launch
    from vla_rl.reporting.html import check_report, write_evaluation_report
    from vla_rl.runtime.devices import torch_threads
    from vla_rl.sim.registry import find_suites

    model = Checkpoint.find(checkpoint)
    config = _default_to_trained_suite(config, model.card)
    eval_settings = EvalSettings.from_config(config)
    check_robot_processes(config, config.env.suite)
    suites = find_suites(config.env.suite, eval_settings.env)
    evaluations = plan_evaluations(eval_settings, suites, model)
    if earlier and not config.eval.protocol and evaluations[0].protocol_name != _first_protocol(earlier):
        config = config.changed("eval", protocol=_first_protocol(earlier))  # it was another family's default
        evaluations = plan_evaluations(EvalSettings.from_config(config), suites, model)

    with torch_threads(config.run.threads), lock_folder(folder):
        check_report(folder)
        config = fit_ranks_to_machine(config)
        with Cluster.without_actors(config, folder) as cluster:
            launch = reporting_launch(cluster, suites, model)
            results = evaluate_suites(evaluations, folder, display or Terminal(), launch)
        write_evaluation_report(folder)
    for difference in describe_differences(earlier, results) if earlier else ():
        warnings.warn(f"Comparing with {earlier_path}: {difference}", stacklevel=1)
    return results


def _find_results_file(recipe: str | Path | None) -> Path | None:
    """Return the `results.json` that `recipe` names, or None. A recipe may be JSON too, but has no list of suites."""
    if recipe is None or str(recipe) in shipped_recipes():
        return None
    path = expand_home(recipe)
    if os.path.isfile(path / "results.json"):  # noqa: PTH113  (pathlib's raises for a name that is too long)
        return path / "results.json"
    if path.suffix != ".json" or not os.path.isfile(path):  # noqa: PTH113
        return None
    return path if path.name == "results.json" or b'"suites"' in path.read_bytes() else None


def _load_earlier_settings(path: Path, settings: Overrides, checkpoint: str | Path) -> tuple[dict[str, Any], Config]:
    """The `policy.*` keys say how the earlier weights were to be read, so other weights get only the dtype."""
    from vla_rl.evaluation.repeat import trusted_keys
    from vla_rl.evaluation.results import read_results_file
    from vla_rl.policies.loading import Checkpoint

    settings = settings if isinstance(settings, Mapping) else list(settings)  # they are read twice
    earlier = read_results_file(path)
    keys = trusted_keys(earlier, path, override_keys(settings))
    own_keys = [key for key in keys if key.startswith("policy.") and key != "policy.dtype"]
    if own_keys and earlier["suites"][0]["settings"].get("weights") != Checkpoint.find(checkpoint).fingerprint():
        warnings.warn(
            f"{path} is of other weights, so these are not taken from it: {', '.join(own_keys)}.", stacklevel=1
        )
        keys = {key: value for key, value in keys.items() if key not in own_keys}
    return earlier, load_config(None, settings, command="eval", defaults=keys)


def _first_protocol(results: dict[str, Any]) -> str:
    return str(results["protocol"]).partition(", ")[0]


def _default_to_trained_suite(config: Config, card: "ModelCard") -> Config:
    """Evaluate a checkpoint on the suite and tasks that it was trained on, unless the user chose others."""
    from vla_rl.sim.registry import imports_code, is_real_robot

    user_keys = config.env.model_fields_set
    if not card.suite or "suite" in user_keys:
        return config
    # A checkpoint may come from anyone, so it does not get to choose code to run.
    if imports_code(card.suite):
        raise UserError(
            f"This checkpoint was trained on an imported environment. To import it, add env.suite={card.suite}."
        )
    if is_real_robot(card.suite):
        raise UserError(f"This checkpoint was trained on a real robot. To move that again, add env.suite={card.suite}.")
    if user_keys & {"tasks", *config.env.keys_with(Trait.SELECTS)}:
        return config.changed("env", suite=card.suite)
    return config.changed("env", suite=card.suite, tasks=card.tasks)


def compare(
    first: str | Path,
    second: str | Path,
    out: str | Path,
    settings: Overrides = (),
    *,
    recipe: str | Path | None = None,
    display: Display | None = None,
) -> dict[str, Any]:
    """Pair two evaluations' episodes, and return the content of `comparison.json`, whose gains are the second's."""
    config = load_config(recipe, settings, command="compare")

    from vla_rl.evaluation.compare import compare as compare_evaluations
    from vla_rl.evaluation.results import evaluation_folder
    from vla_rl.evaluation.settings import EvalSettings
    from vla_rl.reporting.html import write_comparison_report

    first = evaluation_folder(expand_home(first))
    second = evaluation_folder(expand_home(second))
    with new_folder(expand_home(out)) as folder:
        comparison = compare_evaluations(first, second, folder, EvalSettings.from_config(config), display or Terminal())
        write_comparison_report(folder, comparison)
    return comparison


def render(
    source: str | Path, episode: int, out: str | Path, settings: Overrides = (), *, display: Display | None = None
) -> Path:
    """Write a video of one episode of an evaluation or a dataset, with every camera and plots. Return its path."""
    from vla_rl.evaluation.results import evaluation_folder

    folder = evaluation_folder(expand_home(source))
    video = expand_home(out)
    settings = settings if isinstance(settings, Mapping) else list(settings)  # they are read twice
    if video.suffix.lower() != ".mp4":
        example = video.with_suffix(".mp4") if video.suffix else video / "episode.mp4"
        raise UserError(f"The video is an MP4 file. Name one, as in {example}.")
    if os.path.lexists(video):
        raise UserError(f"{video} already exists. Name a new file, or remove it.")
    if is_run(folder):
        raise UserError(f"{folder} is a run. Name {folder / 'eval/after'} or, with run.record, {folder / 'dataset'}.")

    from vla_rl.inspection.recorded import read_evaluated, read_stored
    from vla_rl.inspection.video import write_episode_video

    if (folder / "results.json").exists() or (folder / "episodes.jsonl").exists():
        record = read_evaluated(folder, episode, settings, display or Terminal())
    else:
        record = read_stored(folder, episode, settings)
    make_folder(video.parent)
    write_episode_video(record, video)
    return video
