"""Choosing a benchmark's variants by suite, kind and level, and sampling them."""

from collections.abc import Sequence

import numpy as np

from vla_rl.errors import UserError, suggest
from vla_rl.sim.libero.options import VariantOptions
from vla_rl.sim.protocol import Variant


def filter_variants(name: str, variants: Sequence[Variant], kinds: Sequence[str], options: VariantOptions) -> list[int]:
    """Return the numbers of those that the `env.*` keys choose."""
    for kind in options.kinds or ():
        if kind not in kinds:
            raise UserError(f"env.kinds: {name} has no kind '{kind}'. {suggest(kind, kinds)}")
    wanted = {"suite": options.base_suites, "task": options.base_tasks, "kind": options.kinds}
    wanted["level"] = getattr(options, "levels", None)
    chosen = [
        number
        for number, variant in enumerate(variants)
        if all(values is None or getattr(variant, field) in values for field, values in wanted.items())
    ]
    if not chosen:
        raise UserError(f"No variant of {name} fits env.base_suites, env.base_tasks, env.kinds and env.levels at once.")
    return chosen


def sample_variants(variants: Sequence[Variant], population: list[int], sample: float, seed: int) -> list[int]:
    """Take variants at even steps from a list that is ordered by kind, level and suite, and else at random.

    All have the same chance, so the plain mean is unbiased, and each kind and level gets its share to within one.
    """
    size = int(sample) if sample >= 1 else max(1, round(sample * len(population)))
    if size > len(population):
        raise UserError(f"env.sample is {size:,}, but only {len(population):,} variants are chosen and can run.")

    def stratum(number: int) -> tuple[str, int, str]:
        variant = variants[number]
        return variant.kind, variant.level or 0, variant.suite

    rng = np.random.default_rng(seed)
    ordered = sorted(rng.permutation(population).tolist(), key=stratum)
    places = (rng.integers(len(ordered)) + np.arange(size) * len(ordered)) // size
    return sorted(ordered[place] for place in places)
