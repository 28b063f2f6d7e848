"""How a model's files differ from its modules. transformers renames tensors as it loads them, and reshapes a few."""

from collections.abc import Collection
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming, rename_source_key

from vla_rl.errors import UserError, name_some
from vla_rl.policies.source import CONFIG_FILE, Source
from vla_rl.policies.vlm.model import auto_class


class StoredLayout:
    def __init__(self, model: Any, stored_names: Collection[str]) -> None:
        transforms = get_model_conversion_mapping(model)
        renamings = [transform for transform in transforms if isinstance(transform, WeightRenaming)]
        converters = [transform for transform in transforms if isinstance(transform, WeightConverter)]
        tensors = model.state_dict()

        self.stored_names: dict[str, str] = {}  # by the model's name
        self.needs_conversion = False  # as for experts that are stored one by one, and computed as one tensor
        for stored_name in stored_names:
            name, converter = rename_source_key(stored_name, renamings, converters, model.base_model_prefix, tensors)
            if name not in tensors:
                name, converter = rename_source_key(stored_name, [], [], model.base_model_prefix, tensors)
            if name in tensors:
                self.stored_names[name] = stored_name
                self.needs_conversion |= converter is not None

        for name, source in model.all_tied_weights_keys.items():  # either of a tied pair may be stored
            if name in self.stored_names:
                self.stored_names.setdefault(source, self.stored_names[name])


def write_converted(config: Any, source: Source, out: Path) -> None:
    """Save a model with a tensor for each parameter, so that it can be sharded, trained and merged."""
    folder = source.folder
    own_files = [folder / CONFIG_FILE, *folder.glob("*.index.json"), *(file.path for file in source.weights.files)]
    with TemporaryDirectory() as links:  # in the model's own folder, transformers would also take any adapter
        for path in own_files:
            Path(links, path.name).symlink_to(path)
        try:
            model, report = auto_class(config).from_pretrained(
                links,
                dtype="auto",
                attn_implementation="eager",
                experts_implementation="eager",
                trust_remote_code=False,
                output_loading_info=True,
            )
        except (OSError, RuntimeError) as error:
            raise UserError(f"transformers cannot read the weights in {folder}: {error}") from None
    missing = [name for name in report["missing_keys"] if name.startswith(f"{model.base_model_prefix}.")]
    if missing:  # transformers has drawn them at random
        raise UserError(f"{folder} is missing the tensors {name_some(missing)}. Copy or download it again.")
    model.save_pretrained(out, save_original_format=False)
