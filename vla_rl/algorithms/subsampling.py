"""Drawing the rows of a minibatch that are trained on, such that the expected gradient is the whole minibatch's."""

import numpy as np

# So much of the draw is uniform. It bounds the importance weights, and the entropy and KL terms need every row.
_UNIFORM_SHARE = 0.2


def inclusion_probabilities(priorities: np.ndarray, count: int) -> np.ndarray:
    """Return each row's chance of being among `count` rows. It grows in proportion with its priority, up to 1."""
    priorities = priorities.astype(np.float64)
    mean_priority = priorities.mean()
    relative = priorities / mean_priority if mean_priority > 0 else np.ones_like(priorities)
    scores = (1 - _UNIFORM_SHARE) * relative + _UNIFORM_SHARE

    probabilities = np.ones_like(scores)
    uncertain = np.ones(len(scores), bool)
    while uncertain.any():
        remaining_count = count - np.count_nonzero(~uncertain)
        probabilities[uncertain] = remaining_count * scores[uncertain] / scores[uncertain].sum()
        excessive = probabilities > 1
        if not excessive.any():
            break
        probabilities[excessive] = 1
        uncertain &= ~excessive
    return probabilities


def systematic_sample(probabilities: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """Return ascending indices, each drawn with its probability. Their number is the sum of the probabilities."""
    interval_ends = probabilities.cumsum()
    count = round(interval_ends[-1])
    points = rng.random() + np.arange(count)
    indices = np.searchsorted(interval_ends, points, side="right")
    return np.unique(indices.clip(max=len(probabilities) - 1))  # the sums are rounded
