"""Where a run is kept, how long it lasts, and what it logs and evaluates."""

from typing import Annotated, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from vla_rl.config.fields import Location, RendererName, switched_off
from vla_rl.config.limits import MAX_EPISODES, check_product
from vla_rl.config.parsing import Section


class Run(Section):
    dir: Location | None = Field(None, description="The run's folder. Default: `checkpoints/<recipe name>`.")
    seed: int = Field(0, ge=0, lt=2**32, description="Decides training's starts, sampling and new weights.")
    iterations: int = Field(100, ge=1, description="Rounds of collecting and updating, critic warmup included.")
    save_every: int = Field(5, ge=1, description="Iterations between saves. The last one is always saved.")
    keep_saves: int = Field(2, ge=1, description="Saves to keep. Only the newest keeps its merged model.")
    keep_every: int | None = Field(None, ge=1, description="Also save every so many iterations, and keep those saves.")
    fork: Location | None = Field(
        None, description="Go on from another run's save, with these settings: `RUN`, `RUN/best` or `RUN/saves/N`."
    )
    merge: Literal["every_save", "end"] = Field(
        "every_save", description="When the adapter is merged into the base: at every save, or once, at the end."
    )
    keep_best: bool = Field(
        True, description="Also keep the best save: by validation with `eval.every`, and else by success in training."
    )
    remote: Annotated[Location | None, BeforeValidator(switched_off)] = Field(
        None, description="An fsspec URL. Saves are copied there, and resumed from there."
    )
    record: bool = Field(False, description="Keep the training episodes as a LeRobot dataset, in `dataset/`.")
    patience: int | None = Field(5, ge=1, description="Stop after so many iterations in a row with nothing to learn.")
    device: Literal["auto", "cpu", "cuda"] = Field("auto", description="`auto` takes CUDA where there is one.")
    gpu_memory_gib: float | None = Field(
        None, gt=0, description="The card that `vla-rl doctor` plans for. Default: it tries the one that is here."
    )
    threads: int | None = Field(
        None, ge=1, le=1024, description="Torch threads per rank. Default: the cores, shared out."
    )

    def is_milestone(self, iteration: int) -> bool:
        return self.keep_every is not None and iteration % self.keep_every == 0


class Log(Section):
    tensorboard: bool = Field(True, description="Write the metrics to `tensorboard/` in the run's folder too.")
    wandb: Annotated[str | None, BeforeValidator(switched_off)] = Field(
        None, description="A Weights & Biases project to send them to. It needs the `wandb` extra."
    )
    profile: int | None = Field(
        None, ge=1, description="The iteration to write a profiler trace and a CUDA memory snapshot of."
    )


class Eval(Section):
    episodes: int = Field(50, ge=1, le=MAX_EPISODES, description="Per task. LIBERO-Plus always has one.")
    seeds: int = Field(1, ge=1, le=MAX_EPISODES, description="Runs of each start, with consecutive seeds.")
    every: int | None = Field(None, ge=1, description="Validate, and save, every so many iterations of a run.")
    validation_episodes: int | None = Field(
        None, ge=1, le=MAX_EPISODES, description="Per task, in each validation. Default: `eval.episodes`."
    )
    protocol: str | None = Field(None, description="Limits, seeding and decoding. Default: the family's own.")
    temperature: float | None = Field(None, ge=0, description="0 is greedy. Default: the protocol's.")
    top_k: int | None = Field(None, ge=1, description="Token policies: sample among the k likeliest bins.")
    top_p: float | None = Field(None, gt=0, le=1, description="And among the likeliest that together reach p.")
    renderer: RendererName | None = Field(None, description="Takes the place of `env.renderer` in evaluations.")
    perturbed: bool = Field(True, description="`false` leaves `env.perturb` out of evaluations.")
    videos: int = Field(4, ge=0, description="Episodes to film, failures first.")
    record: bool = Field(False, description="Keep the episodes as a LeRobot dataset, in the evaluation's `dataset/`.")

    @model_validator(mode="after")
    def _episodes_within_limit(self) -> Self:
        check_product({"episodes": self.episodes, "seeds": self.seeds}, MAX_EPISODES, "episodes")
        return self

    def validates_like(self, other: Self) -> bool:
        """Whether success rates in validation compare between the two. They do if neither validates."""
        if self.every is None or other.every is None:
            return self.every == other.every
        keys = {"validation_episodes", "episodes", "temperature", "protocol"}
        return self.model_dump(include=keys) == other.model_dump(include=keys)
