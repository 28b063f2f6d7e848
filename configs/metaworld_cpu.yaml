# Learning a Meta-World task on two CPU cores: a few scripted demonstrations, imitation, then PPO.
run:
  iterations: 12
env:
  suite: metaworld
  tasks: [door-unlock-v3]
  render_quality: fast
  max_steps: 100
  episodes_per_worker: 32
compact:
  cameras: [wrist]
  chunk: 8
demos:
  episodes: 1
sft:
  steps: 200
rollout:
  episodes: 48
  max_steps: 56
algo:
  name: ppo
  gamma: 0.95
  gae_lambda: 0.9
  critic_warmup: 1
learner:
  lr: 1.5e-3
  epochs: 4
  micro_batch: 128
eval:
  episodes: 100
  videos: 2
