"""The families `openvla` and `openvla-oft`."""

from dataclasses import replace
from pathlib import Path

from vla_rl.model_files.tensor_files import TensorFile
from vla_rl.policies.base import Policy
from vla_rl.policies.family import Prepared, PretrainedFamily, TrainingData
from vla_rl.policies.openvla.component_files import COMPONENT_FILES, component_name, open_component_files
from vla_rl.policies.openvla.options import OftOptions, OpenVlaOptions
from vla_rl.policies.source import Source
from vla_rl.sim.protocol import EvalProtocol
from vla_rl.sim.robot import RobotSpec

# Whether each protocol's authors apply the JPEG round trip and the centre crop.
_EVAL_TRANSFORM = {"openvla": True, "simplevla": True, "openpi": False, "rlinf": False}
_RLINF_TEMPERATURE = 1.6


class OpenVla(PretrainedFamily):
    name = "openvla"
    options = OpenVlaOptions
    parallel_decoding = False  # whether all of a chunk's actions come from one pass

    def matches(self, source: Source) -> bool:
        """OFT with the token head has the very same files.

        Only OFT has component files. If `policy.family` names OpenVLA for them, the loader explains the mistake.
        """
        has_components = any(source.folder.glob(COMPONENT_FILES))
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
        components = [component_name(path) for path in folder.glob(COMPONENT_FILES)]
        return ["dataset_statistics.json", *(f"{component}--*_checkpoint.pt" for component in components)]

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


def _is_openvla(source: Source) -> bool:
    return source.config.get("model_type") == "openvla"


def _with_oft_defaults(options: OpenVlaOptions) -> OftOptions:
    """Both families share their loader, which reads OFT's keys too."""
    return OftOptions(**options.model_dump())
