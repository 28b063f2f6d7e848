"""The family `vlm`."""

from pathlib import Path
from typing import Any

from vla_rl.model_files.tensor_files import SafetensorsFile, TensorFile, is_present
from vla_rl.policies.base import Policy
from vla_rl.policies.family import Prepared, TrainingData, TunableFamily
from vla_rl.policies.source import Source
from vla_rl.policies.vlm.options import VlmOptions
from vla_rl.policies.vlm.settings import HEAD_FILE, SETTINGS_FILE
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import RobotSpec


class Vlm(TunableFamily):
    name = "vlm"
    options = VlmOptions

    def matches(self, source: Source) -> bool:
        """A model without a head is this family's only if `policy.family` says so."""
        is_named = source.options.family == self.name and "model_type" in source.config
        return is_named or source.find(SETTINGS_FILE) is not None

    def explain_unsupported(self, source: Source) -> str | None:
        if "model_type" not in source.config or "architectures" not in source.config:
            return None
        return (
            f"{source.folder} holds a '{source.config['model_type']}', which is not a checkpoint of a known family. "
            "To train a policy from a VLM or a language model, set policy.family=vlm."
        )

    def check_config(self, config: dict[str, Any], name: str) -> None:
        from vla_rl.policies.vlm.model import read_model_config

        read_model_config(config, name)

    def load(self, source: Source, options: VlmOptions) -> Policy:
        from vla_rl.policies.vlm.loading import load

        return load(source, options)

    def bare_view(self, source: Source, options: VlmOptions) -> View | None:
        from vla_rl.policies.vlm.preparation import new_view

        return None if source.find(SETTINGS_FILE) else new_view(source, options)

    def missing_parts(self, source: Source, options: VlmOptions, robot: RobotSpec) -> tuple[str, ...]:
        from vla_rl.policies.vlm.preparation import missing_parts

        return missing_parts(source, options, robot)

    def prepare(self, source: Source, options: VlmOptions, out: Path, data: TrainingData) -> Prepared:
        from vla_rl.policies.vlm.preparation import prepare

        return prepare(source, options, out, data)

    def extra_weight_files(self, folder: Path) -> list[TensorFile]:
        return [SafetensorsFile(folder / HEAD_FILE)] if is_present(folder / HEAD_FILE) else []
