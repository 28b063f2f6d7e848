# Token OFT by GRPO through LoRA on one 24 GB card, with 32 GB of host memory; not yet run on one. The algorithm's
# settings are SimpleVLA-RL's. The batches and the learning rate are ours, and untuned.
#   train-vla libero_oft_grpo_24gb policy.path=Haozhan72/Openvla-oft-SFT-libero10-traj1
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
  workers: 3  # each one's two scenes take up to 0.9 GiB of the card
  episodes_per_worker: 8
rollout:
  episodes: 80
  temperature: 1.6
  batch_size: 8
algo:
  name: grpo
  dual_clip: null
learner:
  reuse_vision: true
  lr: 5e-5
  epochs: 1
  minibatches: 4
  micro_batch: 8  # as rollout.batch_size, so that training rounds as acting did and no row is scored again
  activation_checkpointing: auto
eval:
  protocol: simplevla
