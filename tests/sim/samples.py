"""Small files of each kind that users give a simulator."""

import io
import pickle

import numpy as np
import torch

PROBLEM = """(define (problem LIBERO_Tabletop_Manipulation)
  (:domain robosuite)
  (:language set the butter on the plate)
  (:regions
    (near (:target main_table) (:ranges ((-0.06 -0.16 -0.02 -0.12))))
    (far (:target main_table) (:ranges ((0.02 0.12 0.06 0.16)))))
  (:fixtures main_table - table)
  (:objects butter_1 - butter plate_1 - plate)
  (:obj_of_interest butter_1 plate_1)
  (:init (On butter_1 main_table_near) (On plate_1 main_table_far))
  (:goal (And (On butter_1 plate_1))))
"""

SCENE = """regions:
  left: {x: [0, 0.05], y: [0.05, 0.1]}
  mat: {x: [-0.04, 0.06], y: [-0.15, -0.05], color: green}
objects:
  die: {shape: box, size: [0.03, 0.03, 0.03], color: white, region: left, yaw: 45}
  can: {shape: cylinder, size: [0.04, 0.04, 0.05], color: "#ff0000", region: mat}
tasks:
  die_on_can:
    instruction: put the die on the can
    goal: [on die can]
    max_steps: 80
"""


def _torch_save(content, **options):
    file = io.BytesIO()
    torch.save(content, file, **options)
    return file.getvalue()


def _old_torch_save(content):
    return _torch_save(content, _use_new_zipfile_serialization=False)


def _numpy_save(save, *arrays, **named_arrays):
    file = io.BytesIO()
    save(file, *arrays, **named_arrays)
    return file.getvalue()


def _view_of_larger_tensor(states):
    return torch.from_numpy(np.pad(states.T, 1).copy())[1:-1, 1:-1].T


def _array_of_rows(states):
    rows = np.empty(len(states), object)
    rows[:] = list(states)
    return rows


# Each returns the bytes of a file that holds the given states.
STATE_WRITERS = {
    "array": _torch_save,
    "old array": _old_torch_save,
    "array of NumPy 1": lambda states: _old_torch_save(states).replace(b"numpy._core", b"numpy.core"),
    "float32": lambda states: _torch_save(states.astype(np.float32)),
    "big-endian columns": lambda states: _torch_save(np.asfortranarray(states.astype(">f8"))),
    "tensor": lambda states: _torch_save(torch.from_numpy(states)),
    "old tensor": lambda states: _old_torch_save(torch.from_numpy(states).float()),
    "view": lambda states: _torch_save(_view_of_larger_tensor(states)),
    "parameter": lambda states: _torch_save(torch.nn.Parameter(torch.from_numpy(states))),
    "list of arrays": lambda states: _torch_save(list(states)),
    "list of tensors": lambda states: _torch_save(list(torch.from_numpy(states))),
    "old list of tensors": lambda states: _old_torch_save([torch.tensor(state) for state in states]),
    "lists": lambda states: _torch_save(states.tolist()),
    "lists of scalars": lambda states: _torch_save([list(state) for state in states]),
    "array of rows": lambda states: _torch_save(_array_of_rows(states)),
    "dict": lambda states: _torch_save({"states": states, "seed": 0}),
    "pickle 4": lambda states: pickle.dumps(states, 4),
    "pickle 5": lambda states: pickle.dumps(states, 5),
    "npy": lambda states: _numpy_save(np.save, states),
    "npz": lambda states: _numpy_save(np.savez_compressed, states=states),
}
