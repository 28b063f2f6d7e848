# One policy for three LIBERO tasks, on two CPU cores: a few scripted demonstrations, imitation, then PPO.
run:
  iterations: 100
env:
  suite: libero_goal
  tasks: [1, 4, 8]  # the bowl onto the stove, the cabinet or the plate: one scene, so only the instruction says which
  renderer: cpu
  tasks_per_worker: 3
  episodes_per_worker: 24
compact:
  chunk: 8
demos:
  episodes: 6
sft:
  steps: 120  # so few that imitation alone fails about half the time
lora:
  rank: 16
rollout:
  episodes: 48
  max_steps: 112  # the expert needs 50 to 90, and a failure would otherwise cost 300
  temperature: 0.6  # with more noise, the bowl too often misses the plate
  batch_size: 12
algo:
  name: ppo
  gamma: 0.97
  gae_lambda: 0.8
  bootstrap_timeouts: false  # the critic overrates the states in which a failed episode ends
learner:
  lr: 1.2e-3
  schedule: cosine
  final_lr_ratio: 0.2
  epochs: 4
  micro_batch: 128
eval:
  renderer: opengl
  videos: 2
