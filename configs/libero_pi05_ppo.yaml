# pi0.5's action expert by PPO with flow-SDE, after RLinf's published settings. Meant for 8 GPUs; not yet run on one.
# Its estimate is up to 410 GiB of host memory. With less, lower learner.reuse_gib: `vla-rl doctor` gives the sum.
#   train-vla libero_pi05_ppo policy.path=RLinf/RLinf-Pi05-LIBERO-SFT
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
  workers: 8
  episodes_per_worker: 8
rollout:
  episodes: 512
  batch_size: 12
algo:
  name: ppo
  ratio: chunk
  clip_high: 0.2
learner:
  reuse_vision: true
  reuse_gib: 32  # the keys and values of all of a rank's chunks, at 10 MiB each
  ranks: 8
  lr: 5e-6
  value_lr: 1e-4
  beta2: 0.95
  weight_decay: 0.01
  max_grad_norm: 1
  epochs: 4
  minibatches: 12
  micro_batch: 64
eval:
  protocol: openpi
