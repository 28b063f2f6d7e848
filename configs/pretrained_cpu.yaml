# From a real SmolVLM2 to a trained policy on two CPU cores: a new keypoint head imitates the expert, then improves by PPO.
run:
  iterations: 40
  merge: end  # a merge copies the whole model, which is 1 GB
policy:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  family: vlm
  readout: keypoints
  vision_layers: 1  # three take three times as long, and imitate about as well
  image_size: 128
  head: tokens
  chunk: 4
  bins: 21
tune:
  vision: frozen
  language: frozen
  head: lora
env:
  suite: tabletop
  tasks: [lift_red_block, lift_green_block, lift_blue_block]
  episodes_per_worker: 48
demos:
  episodes: 22  # with 16, the head succeeds about half the time, and learns slowly from there
rollout:
  episodes: 96
  batch_size: 8
algo:
  name: ppo
  gamma: 0.9
  gae_lambda: 0.7
  critic_warmup: 1
learner:
  reuse_vision: true
  lr: 1e-3
  value_lr: 3e-3
  epochs: 3
  micro_batch: 128
eval:
  episodes: 100
  videos: 12
