"""Assigns a model's modules to GPUs when it is split across several (naive pipeline parallelism)."""

import warnings
from collections.abc import Mapping
from typing import Any

import torch

DeviceMap = dict[str, int]  # from a module's path to a GPU's index
BISECTION_STEPS = 12  # gives a resolution of 20 MB on an 80 GB GPU


def get_available_devices(device: str, max_gpu_count: int) -> list[torch.device]:
    """Return up to `max_gpu_count` consecutive GPUs that start at `device`, or only `device` for a CPU."""
    first_device = torch.device(device)
    if first_device.type != "cuda" or max_gpu_count == 1:
        return [first_device]
    indices = range(first_device.index or 0, torch.cuda.device_count())[:max_gpu_count]
    return [torch.device("cuda", index) for index in indices] if len(indices) > 1 else [first_device]


def infer_device_map(hf_model: Any, free_bytes: Mapping[torch.device, int]) -> DeviceMap | None:
    """Return a device map for `hf_model`, which is on the meta device, or None if it does not fit.

    accelerate fills the GPUs in order, each up to a limit. Bisection finds the smallest fraction of
    `free_bytes` at which the model fits, so every GPU keeps the same fraction of its free memory.
    accelerate's balanced mode is unsuitable, because it ignores the memory that is already in use.
    """
    from accelerate import infer_auto_device_map  # type: ignore[import-untyped]

    def try_memory_fraction(fraction: float) -> DeviceMap | None:
        """Return the map that uses at most `fraction` of each GPU's free memory, or None if it offloads."""
        max_memory = {device.index: int(fraction * size) for device, size in free_bytes.items()}
        with warnings.catch_warnings(action="ignore"):  # they concern offloading, in maps that are discarded
            device_map = infer_auto_device_map(hf_model, max_memory, list(hf_model._no_split_modules))
        return dict(device_map) if set(device_map.values()) <= max_memory.keys() else None

    best_map = try_memory_fraction(1)
    if not best_map:
        return None
    low = 0.0
    high = 1.0
    for _ in range(BISECTION_STEPS):
        middle = (low + high) / 2
        if device_map := try_memory_fraction(middle):
            high = middle
            best_map = device_map
        else:
            low = middle
    return best_map
