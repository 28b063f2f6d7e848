"""Stored episodes, and training on them."""

from typing import Literal

from pydantic import Field

from vla_rl.config.fields import Names
from vla_rl.config.limits import MAX_EPISODE_STEPS, MAX_EPISODES, MAX_TRAINING_BATCH
from vla_rl.config.parsing import Section


class Demos(Section):
    episodes: int = Field(20, ge=1, le=MAX_EPISODES, description="Episodes to record for each task.")
    source: Literal["expert", "policy"] = Field("expert", description="The scripted expert, or `policy.path`.")
    keep: Literal["successes", "all"] = Field("successes", description="`all` gives a reward model its failures.")
    format: Literal["hdf5", "lerobot"] = Field("hdf5", description="Write LIBERO's HDF5, or LeRobot v3.0.")
    image_size: int | None = Field(None, ge=16, le=2048, description="Default: the policy's, or `compact.image_size`.")
    noise: float = Field(0.2, ge=0, description="Deviation of the noise on the expert's executed motion.")
    orientation: Literal["upright", "rotate", "flip", "mirror"] | None = Field(
        None, description="Reading: what the stored images need. Default: by the format."
    )
    image_keys: tuple[str, ...] | None = Field(
        None, description="Reading: the stored images for each of the policy's cameras. Default: by their names."
    )
    state_keys: Names | None = Field(
        None, description="Reading: the stored values that make the state. Default: by the format."
    )
    action_keys: Names | None = Field(
        None, min_length=1, description="Reading: the stored values that make an action. Default: by the format."
    )
    gripper: Literal["signed", "one_opens", "one_closes", "percent_opens", "percent_closes", "none"] | None = Field(
        None,
        description="Reading: -1 opens and +1 closes, it runs from 0 to 1 or 100, or `none`. Default: from the data.",
    )
    action_units: Literal["robot", "unit_range"] | None = Field(
        None, description="Reading: whether -1 and 1 stand for the robot's bounds. Default: by the files."
    )
    control_hz: float | None = Field(None, gt=0, description="Reading: the true rate, where `fps` is wrong or missing.")
    observed: Literal["before_action", "after_action"] | None = Field(
        None, description="Reading: when a row's frames and state were recorded. Default: by the files."
    )
    split: str | None = Field(
        None, min_length=1, description="Reading: a split or robomimic mask, or `all`. Default: `train`, if it exists."
    )
    success_key: str | None = Field(
        None, min_length=1, description="Reading: what holds the outcome, or `none` to take all as successes."
    )
    success_reward: float | None = Field(None, description="Reading: an episode whose reward reaches this succeeded.")
    instruction: str | None = Field(None, description="Reading: replaces the instruction of every episode.")
    tolerance_s: float | None = Field(
        None, gt=0, description="Reading videos: how far a frame may be from its row's time. Default: a quarter step."
    )


class Sft(Section):
    steps: int = Field(1000, ge=1, le=10**8, description="Optimizer steps, also of `vla-rl train-reward`.")
    batch_size: int = Field(
        64, ge=1, le=MAX_TRAINING_BATCH, description="Examples per step, rounded up to a multiple of the ranks."
    )
    lr: float = Field(2e-3, gt=0, description="The peak of a warmup and cosine schedule.")
    window_gib: float = Field(4.0, gt=0, description="Decoded frames that a rank holds, and samples from, at a time.")
    statistics: Literal["checkpoint", "dataset"] | None = Field(
        None, description="Which scale states and actions. Default: the checkpoint's, if it has any for `env.suite`."
    )
    validation_share: float = Field(0.0, ge=0, lt=1, description="The share of the episodes to hold out.")
    validate_every: int = Field(100, ge=1, description="Steps between validation losses, and lines on the console.")
    log_every: int = Field(10, ge=1, description="Steps between the lines of `metrics.jsonl`.")
    save_every: int = Field(500, ge=1, description="Steps between the checkpoints from which it resumes.")

    def validates_after(self, step: int) -> bool:
        return step % self.validate_every == 0 or step == self.steps


class Offline(Section):
    steps: int = Field(1500, ge=1, le=10**8, description="Optimizer steps of the policy.")
    lr: float = Field(3e-3, gt=0, description="Its peak learning rate.")
    value_steps: int = Field(1000, ge=1, le=10**8, description="Optimizer steps of the value function.")
    value_lr: float = Field(2e-3, gt=0, description="Its peak learning rate.")
    failure_cost: float | None = Field(
        None, gt=0, description="What a failure costs, where a step costs 1. Default: the longest episode's steps."
    )
    lookahead: int = Field(
        4, ge=1, le=MAX_EPISODE_STEPS, description="An advantage compares values so many steps apart."
    )
    positives: Literal["successes", "all"] = Field(
        "successes", description="The episodes in which the policy's own steps can be positive."
    )
    positive_share: float = Field(
        0.75, gt=0, le=1, description="The share of those steps that are, by their advantage."
    )
    negative_weight: float = Field(
        0.001, ge=1e-9, le=1, description="How often any other step is drawn, against a positive one."
    )
    prompt_dropout: float = Field(0.1, ge=0, lt=1, description="How often a positive step keeps the plain prompt.")
    save_every: int = Field(500, ge=1, description="Steps between the checkpoints from which it resumes.")
