# One policy for three LIBERO tasks, on two CPU cores: a few scripted demonstrations, imitation, then PPO.
run:
  iterations: 40
env:
  suite: libero_goal
  tasks: [1, 4, 8]  # the bowl onto the stove, the cabinet or the plate: one scene, so only the instruction says which
  renderer: cpu
  tasks_per_worker: 3
  episodes_per_worker: 24
compact:
  chunk: 8
demos:
  episodes: 5
sft:
  steps: 800
lora:
  rank: 16
rollout:
  episodes: 48
  max_steps: 160  # the expert needs 60 to 120, and a failure would otherwise cost 300
  batch_size: 12
algo:
  name: ppo
  gamma: 0.97
  gae_lambda: 0.9
learner:
  lr: 1.5e-3
  epochs: 4
  micro_batch: 128
eval:
  renderer: opengl
  videos: 3
