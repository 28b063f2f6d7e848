"""The families `pi0` and `pi05`."""

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from vla_rl.policies.base import Policy
from vla_rl.policies.family import Prepared, PretrainedFamily, TrainingData
from vla_rl.policies.lerobot.checkpoint import mark_merged
from vla_rl.policies.lerobot.processors import PROCESSOR_PATTERNS
from vla_rl.policies.openpi.options import Pi0Options, Pi05Options
from vla_rl.policies.openpi.preparation import prepare
from vla_rl.policies.openpi.tensor_names import other_spellings
from vla_rl.policies.source import STATISTICS_FILE, TOKENIZER_FILE, Source
from vla_rl.sim.protocol import EvalProtocol

_REPLAN_STEPS = 5  # the actions of each prediction that openpi and RLinf execute


class Pi0(PretrainedFamily):
    name = "pi0"
    options = Pi0Options
    default_protocol = "openpi"
    statistics_files = (STATISTICS_FILE,)
    rlinf_step_limits: ClassVar = {"libero_spatial": 240, "libero_object": 240, "libero_goal": 320, "libero_10": 520}
    adaptive_norm = False  # whether the time reaches the action expert through its norms

    def matches(self, source: Source) -> bool:
        names = source.weights.specs
        has_expert = any("paligemma_with_expert.gemma_expert." in name for name in names)
        has_adaptive_norm = any(name.endswith("norm.dense.weight") for name in names)
        return has_expert and has_adaptive_norm == self.adaptive_norm

    def explain_unsupported(self, source: Source) -> str | None:
        if source.config.get("type") in ("pi0_fast", "pi0fast"):
            return f"{source.folder} holds LeRobot's {source.config['type']}, which is not supported. pi0 and pi05 are."
        if any(name.removeprefix("model.").startswith(("img.", "llm.")) for name in source.weights.specs):
            return f"{source.folder} is in RLinf's fused layout (img.*, llm.*). Convert it to openpi's PyTorch layout."
        return None

    def load(self, source: Source, options: Pi0Options) -> Policy:
        from vla_rl.policies.openpi.loading import load

        return load(source, options, self.name)

    def published_model(self, options: Pi0Options, dtype: str, depths: tuple[int, int] | None = None) -> Policy:
        from vla_rl.policies.openpi.published_model import published_model

        return published_model(options, self.name, dtype, depths)

    def prepare(self, source: Source, options: Pi0Options, out: Path, data: TrainingData) -> Prepared:
        return prepare(source, options, self.name, out, data)

    def companion_patterns(self, folder: Path) -> list[str]:
        return [TOKENIZER_FILE, f"**/{STATISTICS_FILE}", *PROCESSOR_PATTERNS]

    def mark_merged(self, folder: Path) -> None:
        mark_merged(folder, self.name)

    def other_spellings(self, name: str) -> list[str]:
        is_ours = name.startswith(("paligemma_with_expert.", "time_mlp", "action_time_mlp"))
        return other_spellings(name) if is_ours else []

    def adapt_protocol(self, protocol: EvalProtocol, suite: str, policy: Policy) -> EvalProtocol:
        if protocol.name in ("openpi", "rlinf"):
            protocol = replace(protocol, policy_options={"chunk": _REPLAN_STEPS})
        if protocol.name == "rlinf":
            protocol = replace(protocol, max_steps=self.rlinf_step_limits.get(suite))
        return protocol


class Pi05(Pi0):
    name = "pi05"
    options = Pi05Options
    rlinf_step_limits: ClassVar = Pi0.rlinf_step_limits | {"libero_object": 280}
    adaptive_norm = True
