"""Host-to-device copies, and selection of the current CUDA device."""

from contextlib import AbstractContextManager, nullcontext

import numpy as np
import torch
from torch import Tensor


def copy_to_device(array: np.ndarray, device: torch.device) -> Tensor:
    """Return `array` as a tensor on `device`. On a CPU, the two share memory.

    A copy to a GPU uses pinned memory, because any other copy blocks the host until queued kernels finish.
    """
    tensor = torch.from_numpy(array)
    return tensor if device.type == "cpu" else tensor.pin_memory().to(device, non_blocking=True)


def use_device(device: torch.device) -> AbstractContextManager[None]:
    """Make a CUDA `device` current, so that kernels and hooks that specify no device run on it."""
    return torch.cuda.device(device) if device.type == "cuda" else nullcontext()
