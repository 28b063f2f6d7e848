run:
  iterations: 20
  merge: end
policy:
  path: HuggingFaceTB/SmolVLM2-256M-Video-Instruct
  family: vlm
  readout: keypoints
  vision_layers: 3
  image_size: 128
  head: tokens
  chunk: 4
  bins: 21
tune:
  vision: frozen
  language: frozen
  head: full
env:
  suite: tabletop
  tasks: [lift_red_block, lift_green_block, lift_blue_block]
  episodes_per_worker: 48
demos:
  episodes: 10
sft:
  steps: 1000
rollout:
  episodes: 96
  batch_size: 8
algo:
  name: ppo
  gamma: 0.95
  gae_lambda: 0.9
learner:
  reuse_vision: true
  lr: 3e-4
  epochs: 4
  micro_batch: 128
eval:
  episodes: 100
  videos: 12
