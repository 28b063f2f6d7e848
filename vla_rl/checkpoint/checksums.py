"""Checking a save against the checksums that it was written with."""

from pathlib import Path

from vla_rl.errors import NewerFormat, UserError, name_some
from vla_rl.folders import has_content
from vla_rl.model_files.checksums import Checksums, checksum_folder
from vla_rl.model_files.save_info import compare_with_checksums, find_damaged_files, read_save_info, write_save_info

MERGED_PREFIX = "merged/"


def find_damage(save: Path) -> str | None:
    """Say what is wrong with a save, or return None if it is whole.

    Its merged model is left out, since that can be remade. So is an edited config or card, which loading names.
    """
    try:
        info = read_save_info(save)
    except NewerFormat:
        raise
    except UserError as error:
        return str(error)
    damaged = compare_with_checksums(save, without_merged(info.checksums)).damaged
    if damaged:
        return f"{save} is damaged: {name_some(damaged)} is missing or does not match its checksum."
    return None


def merged_model_is_whole(save: Path) -> bool:
    """An edited config or card does not count against it, since an evaluation records those by their content."""
    merged = save / "merged"
    return has_content(merged) and not find_damaged_files(merged).damaged


def record_merged_model(save: Path, folder: Path) -> None:
    """List the files in `folder` as the save's merged model. An earlier one may have been rounded differently."""
    info = read_save_info(save)
    if info.checksums:
        merged = {MERGED_PREFIX + name: checksum for name, checksum in checksum_folder(folder).items()}
        write_save_info(save, info.model_copy(update={"checksums": without_merged(info.checksums) | merged}))


def without_merged(checksums: Checksums) -> Checksums:
    return {name: checksum for name, checksum in checksums.items() if not name.startswith(MERGED_PREFIX)}
