"""One iteration's episodes with their rewards, as an algorithm is given them."""

from dataclasses import replace

from vla_rl.rewards.manager import EpisodeReward
from vla_rl.rollout.storage import RolloutStorage
from vla_rl.rollout.trajectory import Trajectory
from vla_rl.runtime.ranks import Ranks


class Experience:
    """Every rank holds all ranks' trajectories and rewards. Its `storage` has the rows of its own episodes."""

    def __init__(self, iteration: int, storage: RolloutStorage, ranks: Ranks) -> None:
        self.iteration = iteration
        self.storage = storage
        self.trajectories: list[Trajectory] = []
        self.rewards: list[EpisodeReward] = []
        self.rounds = 0  # of collecting: one, and one more for each refill
        self._ranks = ranks

    def start_round(self, episode_count: int) -> None:
        """Number so many more episodes, and give this rank's shard of them its place in the storage."""
        first = len(self.trajectories)
        episode_ids = list(range(first, first + episode_count))
        self.storage.add_episodes(self._ranks.shard(episode_ids))

    def add(self, trajectories: list[Trajectory], rewards: list[EpisodeReward]) -> None:
        """End a round with this rank's shard of it. Every rank must call it."""
        without_infos = [replace(trajectory, infos=[]) for trajectory in trajectories]  # they can be large
        self.trajectories += self._ranks.concatenate(without_infos)
        self.rewards += self._ranks.concatenate(rewards)
        self.rounds += 1
        prompt_widths = self._ranks.all_gather(self.storage.prompt_width)
        self.storage.widen_prompts(max(prompt_widths))

    def staleness(self) -> int:
        """Return by how many updates the oldest weights that acted lag. Every rank must call it."""
        first_versions = self.storage.data["version"][: len(self.storage.episode_ids), 0]
        oldest = min(self._ranks.all_gather(int(first_versions.min())))
        return self.iteration - 1 - oldest
