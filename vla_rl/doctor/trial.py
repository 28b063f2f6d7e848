"""A few short episodes and two updates, with the recipe's own ranks, simulators and batch sizes."""

import math
from dataclasses import replace
from pathlib import Path

import torch
from tensordict import TensorDict

from vla_rl.cluster.launch import open_rollouts
from vla_rl.display import Display
from vla_rl.files import write_json
from vla_rl.learner.update import Learner
from vla_rl.meter import Meter
from vla_rl.ranks import Ranks, choose_device
from vla_rl.rewards import success_reward
from vla_rl.rewards.outcomes import Outcomes
from vla_rl.rollout.buffer import ReplayBuffer
from vla_rl.rollout.rollouts import Plan

RESULT_FILE = "trial.json"
_CHUNKS = 3  # of each episode


def run_trial(plan: Plan, folder: Path, ranks: Ranks, display: Display) -> None:
    """The first round builds scenes and warms kernels up, and the second is timed. Advantages are made up, since a
    policy that has not had time to succeed would get no update."""
    config = plan.config.changed("learner", epochs=1, minibatches=1).changed("algo", critic_warmup=0, kl_weight=0)
    device = choose_device(ranks.device or config.run.device)
    learner = Learner(policy := plan.policy(), config, ranks, device, plan.critic())
    buffer, meter = ReplayBuffer(1, math.inf, folder), Meter(device, ranks)
    outcomes = Outcomes(plan, policy, success_reward)
    outcomes.place(ranks, device)
    slots = (config.rollout.actors or ranks.size) * config.env.workers * config.env.episodes_per_worker
    first, found = replace(plan.episodes(1)[0], max_steps=_CHUNKS * policy.chunk), []
    with open_rollouts(plan, learner, ranks) as rollouts:
        for number, count in enumerate((slots // config.env.episodes_per_worker, slots), start=1):
            episodes = [replace(first, sample=n) for n in range(max(ranks.size, min(count, config.rollout.episodes)))]
            steps = buffer.begin(number, ranks.share(list(range(len(episodes)))), _CHUNKS)
            with meter("collect"):
                rollouts.publish(number - 1)
                mine = rollouts.collect(episodes, steps, lambda done, total: None)
                outcomes.score(mine, steps)
                rollouts.rest()
            ran = torch.arange(_CHUNKS) < torch.tensor([[len(one.chunks)] for one in ranks.join(mine)])
            shape = (*ran.shape, *steps.data["value"].shape[2:])
            made_up = torch.randn(shape, generator=torch.Generator().manual_seed(0))
            targets = {"executed": ran * policy.chunk, "advantage": made_up, "return": made_up}
            steps.assign(TensorDict(targets, ran.shape))
            with meter("update"):
                metrics = learner.update(buffer, number)
            sizes = {"rows": int(ran.sum()), "micro_batch": learner.passes.micro_batch.size}
            found.append(metrics | meter.read() | sizes)
    if ranks.first:
        write_json(folder / RESULT_FILE, {"rounds": found})
