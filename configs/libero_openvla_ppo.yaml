# OpenVLA by PPO through LoRA, after VLA-RL's published settings. Meant for 8 GPUs; not yet run on one.
#   train-vla libero_openvla_ppo policy.path=openvla/openvla-7b-finetuned-libero-10
run:
  merge: end
policy:
  family: openvla
  dtype: bfloat16
lora:
  rank: 32
  alpha: 16
env:
  suite: libero_10
  workers: 8
  episodes_per_worker: 2
rollout:
  episodes: 80
  batch_size: 10
  temperature: 1.5
algo:
  name: ppo
  ratio: action
  clip_high: 0.2
  dual_clip: null
  critic_warmup: 5
learner:
  ranks: 8
  lr: 5e-6
  value_lr: 5e-5
  epochs: 1
  minibatches: 256
  micro_batch: 24  # a step has 12 to 20 rows a rank, which then take one pass
  activation_checkpointing: auto
