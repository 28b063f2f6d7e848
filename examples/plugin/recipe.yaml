# Imitate the two-armed robot's expert with a small flow policy, then improve it on its own best episodes.
run:
  iterations: 15
env:
  suite: two_arms
  tolerance: 0.08
policy:
  family: flow_mlp
  denoising_steps: 4
compact:
  cameras: [overhead]
  image_size: 16
demos:
  episodes: 20
sft:
  steps: 300
rollout:
  episodes: 256
  temperature: 1.5
algo:
  name: filtered_bc
  elites: 1
learner:
  lr: 2e-3
eval:
  episodes: 200
  videos: 2
