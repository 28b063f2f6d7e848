# SmolVLA's action expert by PPO with flow-SDE, on one 12 GB card; not yet run on one. The algorithm's settings are those
# of libero_pi0_ppo_24gb, and untuned for SmolVLA.
#   train-vla libero_smolvla_ppo policy.path=HuggingFaceVLA/smolvla_libero
run:
  merge: end
policy:
  family: smolvla
  dtype: bfloat16
  horizon: 10  # an action never attends to later ones, so these are the first ten of the 50 that it learned to predict
  chunk: 10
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
  batch_size: 16
algo:
  name: ppo
  ratio: chunk
  clip_high: 0.2
learner:
  reuse_vision: true
  reuse_gib: 13  # 6 MiB a chunk with 32 text layers, and 3 MiB with 16
  lr: 5e-6
  value_lr: 1e-4
  beta2: 0.95
  weight_decay: 0.01
  max_grad_norm: 2
  epochs: 4
  minibatches: 4
  micro_batch: 16
  activation_checkpointing: auto
eval:
  protocol: lerobot
