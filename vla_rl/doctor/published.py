"""A recipe's agent at its family's published size, for when there is no checkpoint to measure."""

from vla_rl.config import schema
from vla_rl.config.schema import Config
from vla_rl.learner.algorithm import AlgorithmSettings
from vla_rl.learner.registry import make_algorithm
from vla_rl.policies.agent import Agent
from vla_rl.policies.base import Policy
from vla_rl.policies.registry import published_model


class _PublishedNetworks:
    """A `NetworkLoader` that reads no file. Every network is the policy's, at its published size."""

    def __init__(self, options: schema.Policy, depths: tuple[int, int] | None) -> None:
        self._options = options
        self._depths = depths

    def load_policy(self) -> Policy:
        return published_model(self._options, self._depths)

    def load_network(self, path: str, key: str) -> Policy:
        return self.load_policy()


def published_agent(config: Config, depths: tuple[int, int] | None = None) -> Agent:
    """Build a recipe's agent on the meta device without its checkpoint, optionally with fewer layers."""
    algorithm = make_algorithm(AlgorithmSettings.from_config(config))
    return algorithm.build_agent(_PublishedNetworks(config.policy, depths))
