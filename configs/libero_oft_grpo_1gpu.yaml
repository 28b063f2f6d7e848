# Token OFT by GRPO through LoRA, meant for a single 80 GB GPU; not yet run on one. The algorithm's settings are
# SimpleVLA-RL's. The batch and the learning rate are ours, and untuned.
#   train-vla libero_oft_grpo_1gpu policy.path=Haozhan72/Openvla-oft-SFT-libero10-traj1
run:
  merge: end
policy:
  family: openvla-oft
  head: tokens
  dtype: bfloat16
tune:
  vision: frozen
lora:
  rank: 32
env:
  suite: libero_10
  workers: 8
  episodes_per_worker: 8
rollout:
  episodes: 160
  temperature: 1.6
algo:
  name: grpo
  dual_clip: null
learner:
  reuse_vision: true
  reuse_gib: 12
  lr: 5e-5
  epochs: 1
  minibatches: 4
  micro_batch: 16  # as rollout.batch_size, so that training rounds as acting did and no row is scored again
  activation_checkpointing: auto
eval:
  protocol: simplevla
