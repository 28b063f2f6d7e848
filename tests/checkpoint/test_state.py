import torch

from vla_rl.checkpoint.state import read_state, write_state


def test_an_algorithm_can_save_half_precision_weights_counters_and_masks(tmp_path):
    dtypes = (torch.float32, torch.float16, torch.bfloat16, torch.int64, torch.int32, torch.uint8, torch.bool)
    state = {str(dtype): torch.arange(3).to(dtype) for dtype in dtypes}
    write_state(tmp_path, state, alone=True)
    torch.testing.assert_close(read_state(tmp_path), state, atol=0, rtol=0)
