"""The families `openvla` and `openvla-oft`."""

from collections.abc import Collection
from dataclasses import replace
from pathlib import Path
from typing import Any

from vla_rl.errors import UserError
from vla_rl.model_files.tensor_files import TensorFile
from vla_rl.policies.base import Policy
from vla_rl.policies.family import Prepared, PretrainedFamily, TrainingData
from vla_rl.policies.openvla.component_files import (
    COMPONENT_FILES,
    FILM_PREFIX,
    component_name,
    find_component_files,
    open_component_files,
)
from vla_rl.policies.openvla.options import OftOptions, OpenVlaOptions
from vla_rl.policies.openvla.other_trainers import PREPROCESSOR_FILE, STATISTICS_FILE, TOKENIZER_FILE, rlinf_options
from vla_rl.policies.source import Source
from vla_rl.sim.protocol import EvalProtocol
from vla_rl.sim.robot import RobotSpec

# Whether each protocol's authors apply the JPEG round trip and the centre crop.
_EVAL_TRANSFORM = {"openvla": True, "simplevla": True, "openpi": False, "rlinf": False}
_RLINF_TEMPERATURE = 1.6
_OTHER_PROCESSOR_FILES = ("tokenizer_config.json", "tokenizer.model", "special_tokens_map.json", "added_tokens.json")


class OpenVla(PretrainedFamily):
    name = "openvla"
    options = OpenVlaOptions
    parallel_decoding = False  # whether all of a chunk's actions come from one pass

    def matches(self, source: Source) -> bool:
        """OFT with the token head has the very same files.

        Only OFT has component files. If `policy.family` names OpenVLA for them, the loader explains the mistake.
        """
        has_components = bool(find_component_files(source.folder))
        return _is_openvla(source) and (not has_components or source.options.family == self.name)

    def load(self, source: Source, options: OpenVlaOptions) -> Policy:
        from vla_rl.policies.openvla.loading import load

        return load(source, _with_oft_defaults(options), self.parallel_decoding)

    def published_model(self, options: OpenVlaOptions, dtype: str, depths: tuple[int, int] | None = None) -> Policy:
        from vla_rl.policies.openvla.published_model import published_model

        return published_model(_with_oft_defaults(options), self.parallel_decoding, dtype, depths)

    def missing_parts(self, source: Source, options: OpenVlaOptions, robot: RobotSpec) -> tuple[str, ...]:
        from vla_rl.policies.openvla.preparation import missing_parts

        return missing_parts(source, options, robot)

    def prepare(self, source: Source, options: OpenVlaOptions, out: Path, data: TrainingData) -> Prepared:
        from vla_rl.policies.openvla.preparation import prepare

        return prepare(source, _with_oft_defaults(options), self.parallel_decoding, out, data)

    def companion_patterns(self, folder: Path) -> list[str]:
        """OFT's trainer saves every component that it used, so none of the base's belongs beside those."""
        return [COMPONENT_FILES, STATISTICS_FILE, PREPROCESSOR_FILE, TOKENIZER_FILE, *_OTHER_PROCESSOR_FILES]

    def adapt_protocol(self, protocol: EvalProtocol, suite: str, policy: Policy) -> EvalProtocol:
        if protocol.name in _EVAL_TRANSFORM:
            protocol = replace(protocol, policy_options={"eval_transform": _EVAL_TRANSFORM[protocol.name]})
        if protocol.name == "rlinf" and policy.discrete:
            protocol = replace(protocol, temperature=_RLINF_TEMPERATURE)
        return protocol


class OpenVlaOft(OpenVla):
    name = "openvla-oft"
    options = OftOptions
    parallel_decoding = True

    def matches(self, source: Source) -> bool:
        return _is_openvla(source)

    def extra_weight_files(self, folder: Path) -> list[TensorFile]:
        return open_component_files(folder)

    def adapt_protocol(self, protocol: EvalProtocol, suite: str, policy: Policy) -> EvalProtocol:
        protocol = super().adapt_protocol(protocol, suite, policy)
        if protocol.name == "rlinf" and suite.startswith("libero"):
            protocol = replace(protocol, settle_opens_gripper=False)
        return protocol

    def unused_adapter_prefixes(self, folder: Path, names: Collection[str]) -> list[str]:
        """With FiLM, the vision backbone's own file holds that part of the adapter, and the FiLM layers."""
        if not any(name.startswith(FILM_PREFIX) for name in names):
            return []
        if "vision_backbone" not in map(component_name, find_component_files(folder)):
            raise UserError(
                f"The adapter in {folder} was trained with FiLM, whose layers are in vision_backbone--*_checkpoint.pt. "
                "Keep the lora_adapter folder beside that file, as OFT's trainer saves them."
            )
        return [FILM_PREFIX]

    def recorded_options(self, folder: Path) -> dict[str, Any]:
        return rlinf_options(folder)


def _is_openvla(source: Source) -> bool:
    if source.config:
        return source.config.get("model_type") == "openvla"
    return any(".fused_featurizer." in name for name in source.weights.specs)  # RLinf saves no config.json


def _with_oft_defaults(options: OpenVlaOptions) -> OftOptions:
    """Both families share their loader, which reads OFT's keys too."""
    return OftOptions(**options.model_dump())
