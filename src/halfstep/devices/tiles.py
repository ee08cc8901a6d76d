"""How many rows of logits a device works on at once."""

import torch

from halfstep.devices import piece


def rows_in_a_piece(device: torch.device, width: int) -> int:
    """For elementwise work in fp32. Torch shares a softmax between threads by rows."""
    return max(torch.get_num_threads() if device.type == "cpu" else 1, 4 * piece(device) // width)


def rows_in_a_tile(device: torch.device, width: int) -> int:
    """For products. Each tile reads the whole weight and its gradient, which must be repaid."""
    return max(256 if device.type == "cpu" else 1024, 4 * piece(device) // width)
