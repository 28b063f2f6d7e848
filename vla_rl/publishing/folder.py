"""Writing the folder that is published: whole weights, every file that they need, and the card."""

import shutil
import warnings
from pathlib import Path

from vla_rl.checkpoint.merge import check_mergeable, write_merged
from vla_rl.checkpoint.merge_files import copy_base_files
from vla_rl.config import schema
from vla_rl.config.options import Trait
from vla_rl.display import Display
from vla_rl.errors import UserError, name_some
from vla_rl.files import write_text
from vla_rl.folders import new_folder
from vla_rl.model_files.card import write_card
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.registry import open_weights
from vla_rl.publishing.local_paths import require_absent, scrub_json_files
from vla_rl.publishing.model_card import SETTINGS_FILE, ModelCardWriter
from vla_rl.publishing.source import PublishedSource

# What a base may hold of its own making: records of its data and its trainer, logs, and its own card.
_LEFT_OUT = (
    "dataset.json", "preview.png", "train_config.json", "README*", "notes*", SETTINGS_FILE,
    "*.log", "*.out", "*.csv", "*.jsonl", "*.ipynb", "*.bak", "*~", "*.tfevents.*", "*.html", "*.mp4",
)  # fmt: skip


def write_published(source: PublishedSource, out: Path, hub_name: str | None, display: Display) -> None:
    checkpoint = source.checkpoint
    if out.resolve().is_relative_to(checkpoint.folder):
        raise UserError(f"{out} is inside the checkpoint, which is never changed. Name a folder outside it.")
    borrowed_files = source.meta_model(checkpoint, source.options).borrowed_files
    with new_folder(out) as folder:
        rounding_loss = _write_weights(checkpoint, folder, display)
        for path in [path for path in folder.rglob("*") if path.is_file() and any(map(path.match, _LEFT_OUT))]:
            path.unlink()
        for name, path in borrowed_files.items():
            shutil.copyfile(path, folder / name)
        _record_options(source, folder)
        scrub_json_files(folder)

        published = Checkpoint.find(folder)
        _require_self_contained(published, source)
        card = ModelCardWriter(source, published, hub_name, out.resolve().name, rounding_loss)
        if card.settings:
            write_text(folder / SETTINGS_FILE, card.settings_yaml())
        write_text(folder / "README.md", card.render())
        require_absent(folder, [Path.home(), checkpoint.folder, source.job_folder, source.run or source.job_folder])
    if not card.scores:
        warnings.warn(
            "These weights have not been evaluated, so the card has no score. Run `vla-rl eval` on them, and name its "
            "folder with --eval.",
            stacklevel=1,
        )


def _write_weights(checkpoint: Checkpoint, folder: Path, display: Display) -> float | None:
    """Return the share of the adapter's effect that was lost to rounding, if one is merged here."""
    if checkpoint.adapter:
        check_mergeable(checkpoint.adapter, checkpoint.folder)
        return write_merged(checkpoint.adapter, checkpoint.folder, folder, display)
    weights = open_weights(checkpoint.folder)
    weights.check_values(weights.specs)
    copy_base_files(checkpoint.folder, folder, weights)
    weights.copy(checkpoint.folder, folder, {})
    return None


def _record_options(source: PublishedSource, folder: Path) -> None:
    """What the user had to say to load it goes into the card, so that nobody else has to."""
    local_keys = {
        "path",
        "dtype",
        "quantization",
        "action_units",
        "allow_mismatch",
        *schema.Policy.keys_with(Trait.LOCAL),
    }
    given = source.options.model_dump(mode="json", exclude_unset=True, exclude_none=True, exclude=local_keys)
    card = Checkpoint.find(folder).card
    recorded = source.checkpoint.card.policy | card.policy | given
    action_units = source.options.action_units or card.action_units
    write_card(folder, card.model_copy(update={"policy": recorded, "action_units": action_units}))


def _require_self_contained(published: Checkpoint, source: PublishedSource) -> None:
    """Open it as a stranger would. Only a plug-in family has to be named, since no checkpoint may choose code."""
    options = schema.Policy(family=source.options.family) if source.options.names_user_code() else schema.Policy()
    with warnings.catch_warnings(action="ignore"):  # the source has given the same ones
        borrowed_files = source.meta_model(published, options).borrowed_files
    outside = [name for name, path in borrowed_files.items() if not path.resolve().is_relative_to(published.folder)]
    if outside:
        raise UserError(f"The published model would still need {name_some(outside)} from elsewhere.")
