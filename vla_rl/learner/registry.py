"""Finding the algorithm that `algo.name` chooses."""

from vla_rl.config.extensions import ALGORITHMS
from vla_rl.errors import UserError
from vla_rl.learner.algorithm import Algorithm, AlgorithmSettings


def make_algorithm(settings: AlgorithmSettings) -> Algorithm:
    algo = settings.algo
    algorithm_class = _find_algorithm(algo.name)
    unused_keys = algo.unused_keys(algorithm_class.options)
    if unused_keys:
        raise UserError(f"algo.{unused_keys[0]} does not apply to {algo.name}. Remove it.")
    algo.parse_options(algorithm_class.options, f"algo.* for {algo.name}")
    return algorithm_class(settings)


def _find_algorithm(name: str) -> type[Algorithm]:
    for algorithm_class in ALGORITHMS.built_in("algorithm", Algorithm):
        if algorithm_class.options.accepts(name):
            return algorithm_class
    return ALGORITHMS.load_installed(name, Algorithm)
