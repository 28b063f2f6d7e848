# Learning ManiSkill's PushCube from a camera on two CPU cores: four scripted demonstrations, imitation, then PPO.
run:
  iterations: 60
  threads: 1  # the network is small, and the simulators need the cores
env:
  suite: maniskill
  tasks: [PushCube-v1]
  wrist_camera: true
  episodes_per_worker: 4  # each needs a scene of its own, which is slow to make
compact:
  cameras: [hand_camera]  # the cube is two pixels wide in the base camera's image
  chunk: 2
  bins: 7  # coarse bins explore further
demos:
  episodes: 4
sft:
  steps: 300
rollout:
  episodes: 64
  max_steps: 16  # the expert needs about 8. The critic stands in for the rest of an episode that is cut off.
  batch_size: 4
algo:
  name: ppo
  gamma: 0.9
  gae_lambda: 0.8
learner:
  lr: 1e-3
  value_lr: 3e-3
  epochs: 4
  minibatches: 3
  micro_batch: 128
eval:
  episodes: 100
  videos: 2
