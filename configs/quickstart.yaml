# From nothing to a trained policy on two CPU cores: a few demonstrations, imitation, then PPO through LoRA.
run:
  iterations: 70
env:
  suite: tabletop
  tasks: [lift_red_block, lift_green_block, lift_blue_block]
  episodes_per_worker: 96
demos:
  episodes: 7  # so few that imitation alone fails about half the time
sft:
  steps: 500
lora:
  rank: 16
rollout:
  episodes: 192
  batch_size: 32
algo:
  name: ppo
  gamma: 0.95
  gae_lambda: 0.9
learner:
  lr: 1.5e-3
  micro_batch: 128
eval:
  episodes: 100
  videos: 12
