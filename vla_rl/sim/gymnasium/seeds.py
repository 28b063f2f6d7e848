"""The seeds that a user's environment is reset with. Evaluation's are kept apart from training's."""

from typing import Any

from vla_rl.sim.protocol import Episode

_SEED_LIMIT = 2**32  # an episode's own seed is below this


def takes_large_seeds(env: Any) -> bool:
    """Whether it can be reset with more than 32 bits, which is all that NumPy's `RandomState` takes."""
    try:
        env.reset(seed=_SEED_LIMIT)
    except Exception:  # each library has its own error for it, and a small seed has just worked
        return False
    return True


def start_seed(episode: Episode, large_seeds: bool, envs_per_seed: int = 1) -> int:
    """Evaluation starts have seeds above all of training's, where the environment takes those.

    A batch that takes a single seed often counts up from it. `envs_per_seed` keeps its starts from repeating.
    """
    if episode.init_state is None:
        return episode.seed
    if large_seeds:
        return _SEED_LIMIT + envs_per_seed * episode.init_state
    # Training draws a given one of these once in four billion episodes.
    return _SEED_LIMIT - envs_per_seed * (episode.init_state + 1)
