"""What an evaluation finds in the folder that it is to be written to."""

import warnings
from pathlib import Path

from vla_rl.errors import NewerFormat, UserError
from vla_rl.evaluation.episode_log import LOG_FILE, EpisodeLog
from vla_rl.evaluation.results import RESULTS_FILE, Results, read_results
from vla_rl.folders import has_content, set_aside_content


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


def set_aside_if_damaged(folder: Path) -> None:
    episode_log = EpisodeLog(folder)
    try:
        if episode_log.read_settings() is not None and finished_results(folder) is None:
            episode_log.drop_partial_line()
            episode_log.read()
    except NewerFormat:
        raise
    except UserError:
        kept = set_aside_content(folder, "damaged")
        warnings.warn(f"The evaluation in {folder} is damaged, so it is run again. It is now {kept}.", stacklevel=1)
