# SmolVLA's action expert by GRPO with flow-SDE on Meta-World, on one 12 GB card; not yet run on one, and untuned.
#   train-vla metaworld_smolvla_grpo policy.path=YOUR_METAWORLD_CHECKPOINT
# To imitate the scripted experts first, start from a bare VLM:
#   train-vla metaworld_smolvla_grpo policy.path=HuggingFaceTB/SmolVLM2-500M-Video-Instruct policy.cameras=scene
run:
  merge: end
policy:
  family: smolvla
  dtype: bfloat16
  horizon: 10
  chunk: 10
  noise_level: 0.5
tune:
  vision: frozen
  language: frozen
  head: full
env:
  suite: metaworld
  workers: 4
  episodes_per_worker: 16
demos:
  episodes: 10
sft:
  steps: 30000  # the length and the peak of LeRobot's schedule
  batch_size: 64
  lr: 1e-4
rollout:
  episodes: 64
  batch_size: 16
  max_steps: 200
algo:
  name: grpo
  group_size: 8
  ratio: chunk
  clip_high: 0.2
learner:
  reuse_vision: true
  lr: 5e-6
  beta2: 0.95
  weight_decay: 0.01
  max_grad_norm: 2
  epochs: 4
  minibatches: 4
  micro_batch: 16
  activation_checkpointing: auto
eval:
  protocol: lerobot
  episodes: 10
