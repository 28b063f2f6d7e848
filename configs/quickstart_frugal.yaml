# The quickstart in few simulator steps: PPO on small rounds of short episodes, each used six times.
run:
  iterations: 50
env:
  suite: tabletop
  tasks: [lift_red_block, lift_green_block, lift_blue_block]
demos:
  episodes: 7
sft:
  steps: 500
rollout:
  episodes: 32
  keep_iterations: 3
  max_steps: 20  # the expert needs about 13. The critic stands in for the rest of an episode that is cut off.
algo:
  name: ppo
  gamma: 0.95
  gae_lambda: 0.7
learner:
  lr: 8e-4
  epochs: 2
  minibatches: 3
  micro_batch: 128
eval:
  episodes: 100
