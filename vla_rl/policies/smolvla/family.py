"""The family `smolvla`."""

from pathlib import Path
from typing import Any

from vla_rl.errors import UserError
from vla_rl.policies.base import Policy
from vla_rl.policies.family import Prepared, PretrainedFamily, TrainingData
from vla_rl.policies.lerobot.checkpoint import mark_merged
from vla_rl.policies.lerobot.processors import PROCESSOR_PATTERNS
from vla_rl.policies.smolvla.options import SmolVlaOptions
from vla_rl.policies.smolvla.tensor_names import HEAD_MODULES
from vla_rl.policies.smolvla.vlm_files import CONFIG_COPY, TOKENIZER_COPY, is_smolvlm, read_vlm_config
from vla_rl.policies.source import Source
from vla_rl.sim.protocol import View
from vla_rl.sim.robot import RobotSpec


class SmolVla(PretrainedFamily):
    name = "smolvla"
    options = SmolVlaOptions
    default_protocol = "lerobot"

    def matches(self, source: Source) -> bool:
        """A bare SmolVLM2 is this family's only if `policy.family` says so."""
        is_named = source.options.family == self.name and is_smolvlm(source.config)
        return is_named or source.config.get("type") == self.name

    def check_config(self, config: dict[str, Any], name: str) -> None:
        if "architectures" in config:
            read_vlm_config(config, name)

    def load(self, source: Source, options: SmolVlaOptions) -> Policy:
        from vla_rl.policies.smolvla.loading import load

        if is_smolvlm(source.config):
            raise UserError(
                f"{source.folder} is a bare SmolVLM2, which has no action expert yet. `vla-rl sft` gives it one, "
                "and so does `train-vla` on a suite with a scripted expert."
            )
        return load(source, options)

    def bare_view(self, source: Source, options: SmolVlaOptions) -> View | None:
        from vla_rl.policies.smolvla.from_vlm import NewSmolVla

        return NewSmolVla(source, options).view if is_smolvlm(source.config) else None

    def published_model(self, options: SmolVlaOptions, dtype: str, depths: tuple[int, int] | None = None) -> Policy:
        from vla_rl.policies.smolvla.published_model import published_model

        return published_model(options, dtype, depths)

    def missing_parts(self, source: Source, options: SmolVlaOptions, robot: RobotSpec) -> tuple[str, ...]:
        return HEAD_MODULES if is_smolvlm(source.config) else ()

    def prepare(self, source: Source, options: SmolVlaOptions, out: Path, data: TrainingData) -> Prepared:
        from vla_rl.policies.smolvla.preparation import prepare, prepare_from_vlm

        if is_smolvlm(source.config):
            return prepare_from_vlm(source, options, out, data)
        return prepare(source, options, out, data)

    def companion_patterns(self, folder: Path) -> list[str]:
        return [CONFIG_COPY, TOKENIZER_COPY, *PROCESSOR_PATTERNS]

    def mark_merged(self, folder: Path) -> None:
        mark_merged(folder, self.name)
