# OpenVLA by PPO through LoRA on ManiSkill's Bridge tasks, with physics on the GPU. Not run: it needs a GPU and assets.
#   train-vla bridge_openvla_ppo policy.path=openvla/openvla-7b
run:
  merge: end
policy:
  family: openvla
  dtype: bfloat16
  stats_key: bridge_orig
  cameras: [3rd_view_camera]
  gripper: openvla
  action_units: robot  # metres and radians
  eval_transform: false  # the JPEG round trip and the centre crop belong to the LIBERO checkpoints
lora:
  rank: 32
env:
  suite: maniskill_bridge
  sim_backend: gpu
  workers: 1
  episodes_per_worker: 64
rollout:
  episodes: 256  # one full batch of each task
  batch_size: 32
algo:
  name: ppo
  ratio: action
  clip_high: 0.2
  dual_clip: null
learner:
  lr: 1e-4
  value_lr: 3e-3
  epochs: 1
  minibatches: 64
  micro_batch: 8
  activation_checkpointing: auto
eval:
  episodes: 24  # the layouts of each task but the eggplant's, which has 64
  temperature: 0.6
  videos: 0
