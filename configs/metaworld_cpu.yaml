# Learning a Meta-World task on two CPU cores: a few scripted demonstrations, imitation, then PPO.
run:
  iterations: 20
env:
  suite: metaworld
  tasks: [sweep-into-v3]
  render_quality: fast
  episodes_per_worker: 32
compact:
  cameras: [wrist]
  chunk: 8
demos:
  episodes: 4
sft:
  steps: 400
rollout:
  episodes: 64
  max_steps: 80
algo:
  name: ppo
  gamma: 0.95
  gae_lambda: 0.9
learner:
  lr: 1.5e-3
  epochs: 4
  micro_batch: 128
eval:
  episodes: 100
  videos: 2
