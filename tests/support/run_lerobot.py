"""Runs a SmolVLA checkpoint with LeRobot itself, in a Python that has it: run_lerobot.py FOLDER CASE.npz ACTIONS.npy"""

import sys

import numpy as np
import torch
from lerobot.policies.factory import make_pre_post_processors
from lerobot.policies.smolvla.modeling_smolvla import SmolVLAPolicy
from safetensors.torch import load_model

folder, case_file, out = sys.argv[1:]
case = np.load(case_file)
policy = SmolVLAPolicy.from_pretrained(folder, strict=True).float().eval()
load_model(policy, f"{folder}/model.safetensors")  # again, since it has rounded most of the weights to bfloat16
preprocess, postprocess = make_pre_post_processors(policy.config, folder)

observation = {"observation.state": torch.from_numpy(case["state"]).float(), "task": str(case["instruction"])}
for key, image in zip(policy.config.image_features, case["images"], strict=True):
    observation[key] = torch.from_numpy(image).permute(2, 0, 1) / 255
actions = policy.predict_action_chunk(preprocess(observation), noise=torch.from_numpy(case["noise"])[None].float())
np.save(out, postprocess(actions)[0].numpy())
