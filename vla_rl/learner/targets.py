"""From finished episodes to each chunk's advantage and return, computed over all ranks' episodes at once."""

import torch
from tensordict import TensorDict
from torch import Tensor

from vla_rl.algorithms.advantages import gae, grpo, keep_groups, whiten
from vla_rl.config.schema import Algo
from vla_rl.rollout.collector import Trajectory
from vla_rl.sim.protocol import Ending


def estimate(
    trajectories: list[Trajectory], rewards: list[float], chunk: int, chunks: int, algo: Algo
) -> tuple[TensorDict, dict[str, float]]:
    """[episodes, chunks] of `advantage`, `return` and `executed`, how many of a chunk's actions are trained on."""
    lengths = torch.tensor([trajectory.steps for trajectory in trajectories])
    executed = (lengths[:, None] - chunk * torch.arange(chunks)).clamp(0, chunk)
    scores = torch.tensor(rewards, dtype=torch.float32)
    sound = torch.tensor([trajectory.ending is not Ending.FAULT for trajectory in trajectories])
    if algo.name == "ppo":
        executed *= sound[:, None]
        advantages, returns, metrics = _by_critic(trajectories, scores, executed > 0, algo)
    else:
        # A fault would count as a failure in its group's baseline, so the whole group goes.
        kept = keep_groups(scores, algo.group_size, algo.group_low, algo.group_high) & keep_groups(
            sound, algo.group_size, 1, 1
        )
        executed *= kept[:, None]
        advantages = grpo(scores, algo.group_size)[:, None] * (executed > 0)
        returns, metrics = torch.zeros_like(advantages), {"groups_kept": kept.float().mean().item()}
    return TensorDict({"advantage": advantages, "return": returns, "executed": executed}, executed.shape), metrics


def _by_critic(
    trajectories: list[Trajectory], scores: Tensor, ran: Tensor, algo: Algo
) -> tuple[Tensor, Tensor, dict[str, float]]:
    values = torch.tensor([one.values + [0.0] * (ran.shape[1] + 1 - len(one.values)) for one in trajectories])
    final_values = torch.tensor([[one.final_value] for one in trajectories]).expand_as(ran)
    cut_off = torch.tensor([[one.ending is Ending.TIME_LIMIT] for one in trajectories])
    last = torch.arange(ran.shape[1]) == ran.sum(1, keepdim=True) - 1
    advantages, returns = gae(
        scores[:, None] * last, values, final_values, last & ~cut_off, last & cut_off, algo.gamma, algo.gae_lambda
    )
    unexplained = advantages[ran].var(correction=0) / returns[ran].var(correction=0).clamp(min=1e-8)
    metrics = {"value_mean": values[:, :-1][ran].mean().item(), "explained_variance": 1 - unexplained.item()}
    return whiten(advantages, ran), returns, metrics
