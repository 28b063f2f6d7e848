# Learning a Meta-World task on two CPU cores: two scripted demonstrations, imitation, then PPO.
run:
  iterations: 48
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
  bins: 5  # coarse bins make sampled actions stray far enough to find the handle
demos:
  episodes: 2
sft:
  steps: 200
rollout:
  episodes: 48
  max_steps: 80
reward:
  env: 0.002  # the dense reward guides failed episodes too, and adds up to far less than a success
algo:
  name: ppo
  gamma: 0.9
  gae_lambda: 0.8
  critic_warmup: 1
learner:
  lr: 2e-3
  epochs: 4
  micro_batch: 128
eval:
  episodes: 100
  videos: 2
