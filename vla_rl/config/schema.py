"""A whole recipe: its sections, and the checks that span several of them."""

from typing import Any, Self

from pydantic import Field, model_validator

from vla_rl.config.parsing import Section
from vla_rl.config.sections.algorithm import Algo, Critic, Prime, algorithm_options
from vla_rl.config.sections.cluster import Cluster, Faults
from vla_rl.config.sections.data import Demos, Offline, Sft
from vla_rl.config.sections.env import Env
from vla_rl.config.sections.learner import Learner
from vla_rl.config.sections.policy import Compact, Lora, Policy, Tune
from vla_rl.config.sections.reward import Reward
from vla_rl.config.sections.rollout import Rollout
from vla_rl.config.sections.run import Eval, Log, Run

FORMAT = 1


class Config(Section):
    format: int = Field(FORMAT, ge=1, le=FORMAT)
    run: Run = Run()
    policy: Policy = Policy()
    compact: Compact = Compact()
    tune: Tune = Tune()
    lora: Lora = Lora()
    env: Env = Env()
    rollout: Rollout = Rollout()
    algo: Algo = Algo()
    critic: Critic = Critic()
    reward: Reward = Reward()
    prime: Prime = Prime()
    learner: Learner = Learner()
    cluster: Cluster = Cluster()
    faults: Faults = Faults()
    log: Log = Log()
    eval: Eval = Eval()
    demos: Demos = Demos()
    sft: Sft = Sft()
    offline: Offline = Offline()

    @property
    def prime_weight(self) -> float:
        """`prime.weight`, with its default filled in."""
        if self.prime.weight is not None:
            return self.prime.weight
        return 1.0 if self.algo.name == "prime" else 0.0

    @property
    def evaluation_env(self) -> Env:
        """`env`, with `eval.renderer` and `eval.perturbed` in force."""
        changes: dict[str, Any] = {}
        if self.eval.renderer:
            changes["renderer"] = self.eval.renderer
        if not self.eval.perturbed and "perturb" in self.env.changed_keys():
            changes["perturb"] = Env.built_in_defaults()["perturb"]
        return self.env.model_copy(update=changes) if changes else self.env

    def validates_after(self, iteration: int) -> bool:
        if self.eval.every is None:
            return False
        return iteration % self.eval.every == 0 or iteration == self.run.iterations

    def changed(self, section: str, **keys: Any) -> Self:
        """Return a copy with other values in one section. They are not checked."""
        changed_section = getattr(self, section).model_copy(update=keys)
        return self.model_copy(update={section: changed_section})

    @model_validator(mode="after")
    def _check_across_sections(self) -> Self:
        algorithm_options(self.algo.name).check(self)
        if self.sft.statistics and self.policy.path is None:
            raise ValueError("sft.statistics chooses between a checkpoint's and the dataset's. Set policy.path.")
        episodes = self.rollout.episodes
        for key, count in (("learner.ranks", self.learner.ranks), ("rollout.actors", self.rollout.actors)):
            if episodes < count:
                raise ValueError(f"rollout.episodes ({episodes}) should be at least {key} ({count}).")
        return self
