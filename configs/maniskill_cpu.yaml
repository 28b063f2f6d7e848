# Learning ManiSkill's PushCube from its camera on two CPU cores: a few scripted demonstrations, imitation, then PPO.
run:
  iterations: 30
env:
  suite: maniskill
  tasks: [PushCube-v1]
compact:
  cameras: [base_camera]
demos:
  episodes: 4
sft:
  steps: 400
rollout:
  episodes: 32
  keep_iterations: 3
  max_steps: 16  # the expert needs about 8. The critic stands in for the rest of an episode that is cut off.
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
  videos: 2
