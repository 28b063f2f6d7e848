# Learning a Meta-World task on two CPU cores: two scripted demonstrations, imitation, then PPO.
run:
  iterations: 36
  threads: 1  # the network is small, and the simulators need the cores
env:
  suite: metaworld
  tasks: [door-unlock-v3]
  render_quality: fast
  max_steps: 100  # the expert needs about 45
  episodes_per_worker: 32
compact:
  cameras: [wrist]
  chunk: 8
demos:
  episodes: 2
sft:
  steps: 200
rollout:
  episodes: 48
  max_steps: 80
algo:
  name: ppo
  gamma: 0.9
  gae_lambda: 0.8
  critic_warmup: 1
learner:
  lr: 1.5e-3
  epochs: 4
  micro_batch: 128
eval:
  episodes: 200
  videos: 2
