"""Writing the folder that is published: whole weights, every file that they need, and the card."""

import shutil
import warnings
from pathlib import Path

from vla_rl.checkpoint.merge import check_mergeable, write_merged
from vla_rl.checkpoint.merge_files import copy_base_files
from vla_rl.config import schema
from vla_rl.display import Display
from vla_rl.errors import UserError, name_some
from vla_rl.files import write_text
from vla_rl.folders import new_folder, remove_files
from vla_rl.model_files.card import write_card
from vla_rl.policies.base import Policy
from vla_rl.policies.loading import Checkpoint
from vla_rl.policies.registry import open_weights
from vla_rl.publishing.local_paths import Scrubber, require_absent
from vla_rl.publishing.model_card import SETTINGS_FILE, ModelCardWriter
from vla_rl.publishing.source import PublishedSource, meta_model

# Any other file in a base is somebody's own, and may hold anything.
_MODEL_FILES = (
    "*.safetensors", "*.pt", "*.pth", "*.bin", "*.json", "*.model", "*.tiktoken", "*.jinja", "merges.txt", "vocab.txt",
    "modeling_*.py", "configuration_*.py", "processing_*.py",
    "LICEN[CS]E*", "licen[cs]e*", "COPYING*", "NOTICE*", "USE_POLICY*",
)  # fmt: skip
# Records of how the base was made, which are left out without a word.
_RECORDS = ("dataset.json", "preview.png", "train_config.json", "README*", SETTINGS_FILE)


def write_published(source: PublishedSource, out: Path, hub_name: str | None, display: Display) -> None:
    checkpoint = source.checkpoint
    if out.resolve().is_relative_to(checkpoint.folder):
        raise UserError(f"{out} is inside the checkpoint, which is never changed. Name a folder outside it.")
    robot_cameras = checkpoint.card.robot.cameras if checkpoint.card.robot else ()
    scrubber = Scrubber(cameras=[*source.policy.view.cameras, *robot_cameras])
    scrubber.scrub([*checkpoint.card.stats_keys, checkpoint.card.suite])  # its own suites get the plain names

    with new_folder(out) as folder:
        rounding_loss = _write_weights(checkpoint, folder, display)
        _remove_other_files(folder, source, display)
        for name, path in source.policy.borrowed_files.items():
            shutil.copyfile(path, folder / name)
        _record_options(source, folder)
        scrubber.scrub_json_files(folder)

        published = Checkpoint.find(folder)
        _require_same_policy(published, source, scrubber)
        card = ModelCardWriter(source, published, scrubber, hub_name, out.resolve().name, rounding_loss)
        if card.settings:
            write_text(folder / SETTINGS_FILE, card.settings_yaml())
        write_text(folder / "README.md", card.render())
        require_absent(folder, [Path.home(), checkpoint.folder, source.job_folder, source.run or source.job_folder])

    free_form = [key for key in card.settings if key.endswith(".arguments")]
    if free_form:
        display.say(f"The card shows {' and '.join(free_form)}. Check that they are right, and not private.")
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


def _remove_other_files(folder: Path, source: PublishedSource, display: Display) -> None:
    """Remove the files that are no part of the model. A plug-in family may read any file, so it keeps them."""
    paths = [path.relative_to(folder) for path in folder.rglob("*") if path.is_file()]
    records = [str(path) for path in paths if any(map(path.match, _RECORDS))]
    others = [str(path) for path in paths if not any(map(path.match, (*_MODEL_FILES, *_RECORDS)))]
    keeps_others = source.options.names_user_code()
    remove_files(folder, records if keeps_others else [*records, *others])
    if others:
        fate = "Published too, since the plug-in may read them" if keeps_others else "Left out, as no part of the model"
        display.say(f"{fate}: {', '.join(sorted(others))}.")


def _record_options(source: PublishedSource, folder: Path) -> None:
    """What the user had to say to load it goes into the card, so that nobody else has to."""
    card = Checkpoint.find(folder).card
    recorded = source.checkpoint.card.policy | card.policy | source.recorded_keys
    action_units = recorded.pop("action_units", card.action_units)
    write_card(folder, card.model_copy(update={"policy": recorded, "action_units": action_units}))


def _require_same_policy(published: Checkpoint, source: PublishedSource, scrubber: Scrubber) -> None:
    """Open it as a stranger would. Only a plug-in family has to be named, since no checkpoint may choose code."""
    options = schema.Policy(family=source.options.family) if source.options.names_user_code() else schema.Policy()
    with warnings.catch_warnings(action="ignore"):  # the source has given the same ones
        policy = meta_model(published, options)
    borrowed_files = policy.borrowed_files
    outside = [name for name, path in borrowed_files.items() if not path.resolve().is_relative_to(published.folder)]
    if outside:
        raise UserError(f"The published model would still need {name_some(outside)} from elsewhere.")

    expected = _describe_interface(source.policy) | {"statistics": scrubber.scrub(source.policy.stats_key)}
    actual = _describe_interface(policy) | {"statistics": policy.stats_key}
    differences = [name for name in expected if expected[name] != actual[name]]
    if differences:
        raise UserError(f"Without its local paths, this model would differ in its {name_some(differences)}.")


def _describe_interface(policy: Policy) -> dict[str, object]:
    return {
        "family": policy.family,
        "cameras": policy.view.cameras,
        "chunk": policy.chunk,
        "action units": policy.action_units,
    }
