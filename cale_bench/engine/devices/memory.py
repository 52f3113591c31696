"""Queries a device's free memory, and catches out-of-memory errors."""

import re
from collections.abc import Callable
from pathlib import Path

import torch

from cale_bench.engine.devices.cgroups import read_cgroup_free_bytes
from cale_bench.utils.errors import is_out_of_memory

MEMINFO_PATH = Path("/proc/meminfo")


def get_free_gpu_bytes(device: torch.device) -> int:
    """Release the unused blocks of torch's caching allocator, then return the free memory of `device`."""
    torch.cuda.empty_cache()
    return torch.cuda.mem_get_info(device)[0]


def get_free_bytes(device: torch.device) -> int | None:
    """Return the free memory of `device`, or None if the operating system does not report it.

    On a CPU, a failed allocation cannot be relied on: Linux overcommits memory, and then kills the process.
    """
    if device.type == "cuda":
        return get_free_gpu_bytes(device)
    if not MEMINFO_PATH.exists():
        return None
    kilobytes = dict(re.findall(r"(\w+): +(\d+) kB", MEMINFO_PATH.read_text()))
    if "MemAvailable" not in kilobytes:
        return None
    host_free_bytes = 1024 * (int(kilobytes["MemAvailable"]) + int(kilobytes.get("SwapFree", 0)))
    return min([host_free_bytes, *read_cgroup_free_bytes()])


def call_catching_oom[Result](function: Callable[[], Result]) -> Result | None:
    """Return `function()`, or None if it runs out of memory.

    When this returns None, the exception and the tensors that its traceback references have been released.
    """
    try:
        return function()
    except (RuntimeError, MemoryError) as error:
        if not is_out_of_memory(error):
            raise
    return None


def format_bytes(byte_count: int) -> str:
    """Format `byte_count` in kB, MB or GB, as powers of 1,024."""
    if byte_count >= 2**30:
        return f"{byte_count / 2**30:,.1f} GB"
    if byte_count >= 2**20:
        return f"{byte_count / 2**20:,.1f} MB"
    return f"{byte_count / 2**10:,.1f} kB"
