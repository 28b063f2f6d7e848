"""The keys of config.json that describe the flow. LeRobot and transformers have the same names for them."""

from pydantic import ConfigDict, Field, PositiveFloat

from vla_rl.config.parsing import Section
from vla_rl.policies.flow import TimeSampling
from vla_rl.policies.options import MAX_FLOW_STEPS


class FlowConfig(Section):
    """The defaults are openpi's constants."""

    model_config = ConfigDict(extra="ignore")

    num_inference_steps: int = Field(10, ge=1, le=MAX_FLOW_STEPS)
    # The range of the periods of the time's sine and cosine embedding.
    min_period: PositiveFloat = 4e-3
    max_period: PositiveFloat = 4.0
    # Imitation draws its times as offset + scale * Beta(alpha, beta).
    time_sampling_beta_alpha: PositiveFloat = 1.5
    time_sampling_beta_beta: PositiveFloat = 1.0
    time_sampling_scale: float = Field(0.999, ge=0, le=1)
    time_sampling_offset: float = Field(0.001, ge=0, le=1)

    @property
    def periods(self) -> tuple[float, float]:
        return self.min_period, self.max_period

    @property
    def time_sampling(self) -> TimeSampling:
        return TimeSampling(
            alpha=self.time_sampling_beta_alpha,
            beta=self.time_sampling_beta_beta,
            scale=self.time_sampling_scale,
            offset=self.time_sampling_offset,
        )
