# Official OFT (L1 head, two cameras, state) by GRPO through LoRA, as a Laplace distribution around the head's output,
# which is RIPT-VLA's idea. The numbers are ours, and untuned. Meant for 4 GPUs; not yet run on one.
#   train-vla libero_oft_l1_grpo policy.path=moojink/openvla-7b-oft-finetuned-libero-10
run:
  merge: end
policy:
  family: openvla-oft
  head: l1
  dtype: bfloat16
tune:
  vision: frozen
lora:
  rank: 32
env:
  suite: libero_10
  workers: 8
  episodes_per_worker: 10
rollout:
  episodes: 320
  batch_size: 8  # as learner.micro_batch, so that training rounds as acting did and no row is scored again
algo:
  name: grpo
learner:
  reuse_vision: true
  reuse_gib: 12
  ranks: 4
  lr: 2e-5
  epochs: 1
  minibatches: 8
  micro_batch: 8
  activation_checkpointing: auto
