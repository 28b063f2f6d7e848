# pi0.5's action expert by PPO with flow-SDE on one 24 GB card, with 32 GB of host memory; not yet run on one. The
# algorithm's settings are RLinf's. The batches are ours, and untuned.
#   train-vla libero_pi05_ppo_24gb policy.path=RLinf/RLinf-Pi05-LIBERO-SFT
run:
  merge: end
policy:
  family: pi05
  preset: pi05_libero
  dtype: bfloat16
  bf16_rope: true
  chunk: 10
  flow_steps: 5
  noise_level: 0.5
tune:
  vision: frozen
  language: frozen
  head: full
env:
  suite: libero_10
  workers: 4
  episodes_per_worker: 10
rollout:
  episodes: 40
  batch_size: 8
algo:
  name: ppo
  ratio: chunk
  clip_high: 0.2
learner:
  reuse_vision: true
  reuse_gib: 16  # at 10 MiB a chunk; the last chunks of the longest episodes are computed again
  lr: 5e-6
  value_lr: 1e-4
  beta2: 0.95
  weight_decay: 0.01
  max_grad_norm: 1
  epochs: 4
  minibatches: 4
  micro_batch: 32
  activation_checkpointing: auto
eval:
  protocol: openpi
