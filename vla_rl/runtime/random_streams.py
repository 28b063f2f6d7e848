"""Tags that go into seeds, so that generators which start from the same run's seed draw different numbers."""

from enum import IntEnum, unique


@unique
class Stream(IntEnum):
    """Changing a value changes the results of every run."""

    EPISODES = 1
    MINIBATCHES = 2
    DEMONSTRATIONS = 3
    SUPERVISED_BATCHES = 4
    PRIME_MINIBATCHES = 5
    COLLECTED_EPISODES = 6
    VARIANT_ORDER = 7
    SAC_BATCHES = 8
    HELD_OUT_EPISODES = 9
    VALIDATION_EPISODES = 11
    VALIDATION_STEPS = 12
