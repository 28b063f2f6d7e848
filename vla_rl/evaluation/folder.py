"""What an evaluation finds in the folder that it is to be written to."""

import warnings
from collections.abc import Callable
from pathlib import Path

from vla_rl.display import Display
from vla_rl.errors import NewerFormat, UserError
from vla_rl.evaluation.episode_log import LOG_FILE, EpisodeLog
from vla_rl.evaluation.identity import Settings, knows_files
from vla_rl.evaluation.results import RESULTS_FILE, Results, read_results
from vla_rl.folders import has_content, set_aside_content
from vla_rl.sim.units import ActionUnits


def claim_folder(
    folder: Path, describe_changes: Callable[[Settings, ActionUnits], list[str]], replace: bool, display: Display
) -> None:
    """Make sure that a folder holds either nothing, or an evaluation in which `describe_changes` finds none.

    Another evaluation is refused or, with `replace`, set aside.
    """
    require_empty_or_evaluation(folder)
    if replace:
        _set_aside_if_damaged(folder)
    episode_log = EpisodeLog(folder)
    stored_settings = episode_log.read_settings()
    if stored_settings is None:
        return

    changes = ", ".join(describe_changes(stored_settings, episode_log.read_action_units()))
    if changes and not replace:
        raise UserError(f"{folder} holds an evaluation with other {changes}. Name a new folder.")
    if changes:
        kept = set_aside_content(folder, "earlier", LOG_FILE)
        display.say(f"Evaluating afresh. The evaluation with other {changes} is now {kept}.")
    elif not knows_files(stored_settings):
        display.say(f"{folder} recorded no checksums. If you have edited its checkpoint or suite, evaluate anew.")


def require_empty_or_evaluation(folder: Path) -> None:
    if has_content(folder) and not (folder / LOG_FILE).is_file():
        raise UserError(f"{folder} already exists and is not empty, but holds no evaluation. Move it, or name another.")


def finished_results(folder: Path) -> Results | None:
    if not (folder / RESULTS_FILE).exists():
        return None
    try:
        return read_results(folder)
    except NewerFormat:
        raise
    except UserError as error:
        raise UserError(f"{error} Remove it, and the same command makes it again from {LOG_FILE}.") from None


def _set_aside_if_damaged(folder: Path) -> None:
    episode_log = EpisodeLog(folder)
    try:
        if episode_log.read_settings() is not None and finished_results(folder) is None:
            episode_log.drop_partial_line()
            episode_log.read()
    except NewerFormat:
        raise
    except UserError:
        kept = set_aside_content(folder, "damaged", LOG_FILE)
        warnings.warn(f"The evaluation in {folder} is damaged, so it is run again. It is now {kept}.", stacklevel=1)
