"""A supervised task's loss on held-out episodes."""

import math
from dataclasses import replace

import numpy as np
import torch

from vla_rl.data.dataset import Dataset, Window
from vla_rl.data.episodes import LoadedEpisode
from vla_rl.learner.supervised.task import Example, SupervisedTask
from vla_rl.runtime.random_streams import Stream
from vla_rl.runtime.ranks import Ranks

MAX_EXAMPLES = 512


class ValidationSet:
    """The same steps every time, with the same noise. Only their own frames are kept."""

    def __init__(self, dataset: Dataset, seed: int) -> None:
        self._seed = seed
        rng = np.random.default_rng([seed, Stream.VALIDATION_STEPS])
        lengths = [len(episode.observed_steps) for episode in dataset.episodes]
        is_chosen = rng.permutation(sum(lengths)) < MAX_EXAMPLES

        self._window: Window = []
        self._examples: list[Example] = []
        for episode, chosen in zip(dataset.episodes, np.split(is_chosen, np.cumsum(lengths)[:-1]), strict=True):
            steps = episode.observed_steps[chosen]
            if len(steps):
                frames = {camera: images[chosen] for camera, images in dataset.frames(episode).items()}
                self._examples += [Example(len(self._window), step) for step in steps.tolist()]
                self._window.append(LoadedEpisode(replace(episode, sparse_observations=steps), frames))

    @torch.no_grad()
    def mean_loss(self, task: SupervisedTask, dp_ranks: Ranks, ranks: Ranks, micro_batch: int) -> float:
        """Every rank must call it. It leaves torch's generators as they were, so that training does not notice."""
        own_examples = dp_ranks.shard(self._examples)
        # Sharded ranks must run equally many passes, so one that has run out repeats an example.
        passes = math.ceil(math.ceil(len(self._examples) / dp_ranks.world_size) / micro_batch)
        total = 0.0
        with torch.random.fork_rng(devices=[torch.cuda.current_device()] if torch.cuda.is_initialized() else []):
            torch.manual_seed(self._seed + dp_ranks.rank)
            for start in range(0, passes * micro_batch, micro_batch):
                examples = own_examples[start : start + micro_batch]
                losses = task.losses(self._window, examples or self._examples[:1])
                total += losses[: len(examples)].sum().item()
        ranks_per_shard = ranks.world_size // dp_ranks.world_size
        return sum(ranks.all_gather(total)) / ranks_per_shard / len(self._examples)
