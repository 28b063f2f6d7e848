# A few short PPO episodes on LIBERO, to check an installation and a checkpoint. It is too short to learn anything.
#   train-vla libero_smoke policy.path=Haozhan72/Openvla-oft-SFT-libero10-traj1
run:
  iterations: 2
policy:
  family: openvla-oft
env:
  suite: libero_10
  tasks: [0]
  workers: 1
  episodes_per_worker: 2
  max_steps: 24
lora:
  rank: 4
rollout:
  episodes: 4
  batch_size: 2
  temperature: 1.6
algo:
  name: ppo
  critic_warmup: 1
learner:
  epochs: 1
  minibatches: 2
  micro_batch: 2
eval:
  episodes: 1
  videos: 1
