"""The names that choose the on-policy algorithm, and the recipes that it can run."""

from typing import TYPE_CHECKING, ClassVar

from vla_rl.config.options import AlgorithmOptions

if TYPE_CHECKING:
    from vla_rl.config.schema import Config


class OnPolicyOptions(AlgorithmOptions):
    names: ClassVar[tuple[str, ...]] = ("ppo", "grpo", "rloo", "gpg", "prime")

    @classmethod
    def accepts(cls, name: str) -> bool:
        """A user's advantage estimator, `file.py:name`, runs in this algorithm too."""
        return name in cls.names or ":" in name

    @classmethod
    def uses_groups(cls, name: str) -> bool:
        """PPO's baseline is a critic. Every other estimator compares the episodes of a group."""
        return name != "ppo"

    @classmethod
    def check(cls, config: "Config") -> None:
        _check_critic(config)
        _check_adapters(config)
        _check_groups(config)


def _check_critic(config: "Config") -> None:
    if config.critic.separate and config.algo.grouped:
        raise ValueError(f"critic.separate is for PPO. {config.algo.name} has no critic.")
    if (config.critic.path or config.critic.lr) and not config.critic.separate:
        raise ValueError("critic.path and critic.lr need critic.separate=true.")


def _check_adapters(config: "Config") -> None:
    """Check the KL reference and PRIME, which both switch adapters on the policy's base."""
    prime = config.prime
    if prime.weight is None and config.algo.name != "prime" and prime.model_dump(exclude_defaults=True):
        raise ValueError("the prime.* keys have no effect unless you set algo.name=prime or prime.weight.")
    trains_in_full = "full" in config.tune.model_dump().values()
    if (config.algo.kl_weight or config.prime_weight) and trains_in_full:
        raise ValueError("algo.kl_weight and PRIME switch adapters on one base, so no tune.* key may be full.")
    if config.prime_weight and prime.loss == "dpo" and not config.algo.grouped:
        raise ValueError("prime.loss=dpo compares within groups, and PPO has none. Use ce.")
    if config.prime_weight and prime.update == "never" and prime.reference == "base":
        raise ValueError("with prime.update=never, it equals its reference. Set prime.reference=old.")


def _check_groups(config: "Config") -> None:
    algo = config.algo
    episodes = config.rollout.episodes
    if algo.refills and not algo.grouped:
        raise ValueError("algo: refills replace groups, and PPO has none. Set name to grpo.")
    has_own_bounds = algo.model_dump(include={"group_low", "group_high"}, exclude_defaults=True)
    if has_own_bounds and not config.reward.success_only:
        raise ValueError("algo.group_low and group_high bound success alone. Other rewards keep groups that differ.")
    if algo.grouped and episodes % algo.group_size:
        raise ValueError(f"rollout.episodes ({episodes}) should be a multiple of algo.group_size ({algo.group_size}).")
