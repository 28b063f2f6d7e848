# Learning ManiSkill's PushCube from a camera on two CPU cores: three scripted demonstrations, imitation, then PPO.
run:
  iterations: 30
env:
  suite: maniskill
  tasks: [PushCube-v1]
  wrist_camera: true
compact:
  cameras: [hand_camera]  # the cube is two pixels wide in the base camera's image
  bins: 7  # coarse bins explore further
demos:
  episodes: 3
sft:
  steps: 200
rollout:
  episodes: 32
  max_steps: 16  # the expert needs about 8. The critic stands in for the rest of an episode that is cut off.
reward:
  env: 0.2
algo:
  name: ppo
  gamma: 0.95
  gae_lambda: 0.7
learner:
  lr: 1.5e-3
  epochs: 4
  minibatches: 3
  micro_batch: 128
eval:
  episodes: 100
  videos: 2
