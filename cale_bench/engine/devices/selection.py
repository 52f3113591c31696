"""Resolves `device=auto` and `model.dtype=auto`. Imports torch only to inspect a GPU."""

import ctypes
import json
import os
import platform
import re
import sys
from contextlib import suppress
from importlib.metadata import version
from pathlib import Path

from cale_bench.utils.errors import BenchError
from cale_bench.utils.files import get_cache_directory, read_json, write_atomically
from cale_bench.utils.hashing import compute_digest

AMD_DEVICE_FILE = Path("/dev/kfd")


def select_default_dtype(device: str) -> str:
    """Return "bfloat16" for a GPU or a CPU with bfloat16 instructions, and otherwise "float32"."""
    if device.startswith("cuda"):  # not validated, because the host that submits cluster jobs may have no GPU
        return "bfloat16"
    cpu_info = Path("/proc/cpuinfo")
    if cpu_info.exists() and re.search(r"\b(avx512_|amx_)?bf16\b", cpu_info.read_text()):
        return "bfloat16"
    return "float32" if resolve_device(device) == "cpu" else "bfloat16"


def resolve_device(device: str, max_gpu_count: int = 1, *, use_cache: bool = True) -> str:
    """Return `device`, with "auto" resolved to "cuda" or "cpu".

    Raise BenchError if torch cannot use one of the `max_gpu_count` consecutive GPUs that start at `device`.
    """
    if device == "cpu":
        return "cpu"
    gpu_errors = get_gpu_errors(use_cache=use_cache)
    if device == "auto" and not gpu_errors:
        return "cpu"
    first_index = int(device.partition(":")[2] or 0)
    if first_index >= len(gpu_errors):
        raise BenchError(
            f"device={device}, but torch sees {len(gpu_errors)} GPUs. Use device=cpu or device=auto."
        )
    for message in gpu_errors[first_index : first_index + max_gpu_count]:
        if message:
            raise BenchError(message)
    return "cuda" if device == "auto" else device


def get_gpu_errors(*, use_cache: bool = True) -> list[str | None]:
    """Return an error message for each visible GPU, or None for a GPU that torch can use.

    Importing torch takes seconds, so the result is cached for this torch build, driver and set of GPUs.
    """
    driver_version = _read_driver_version()
    if version("torch").endswith("+cpu") or (driver_version is None and not AMD_DEVICE_FILE.exists()):
        return []
    cache_path = get_cache_directory() / "gpus" / _compute_gpu_cache_key(driver_version)
    if use_cache and cache_path.exists():
        return list(read_json(cache_path))
    from cale_bench.engine.devices.gpu_support import diagnose_gpus

    gpu_errors = diagnose_gpus(driver_version)
    if gpu_errors:  # an empty list is not cached, because a transient driver failure can cause it
        with suppress(OSError):  # the home directory may be read-only
            write_atomically(cache_path, json.dumps(gpu_errors))
    return gpu_errors


def _compute_gpu_cache_key(driver_version: int | None) -> str:
    device_files = sorted(path.name for path in Path("/dev").glob("nvidia*") if os.access(path, os.R_OK))
    visible_devices = {name: value for name, value in os.environ.items() if name.endswith("_VISIBLE_DEVICES")}
    return compute_digest(
        sys.prefix, version("torch"), driver_version, platform.node(), device_files, visible_devices
    )


def _read_driver_version() -> int | None:
    """Return the latest CUDA version of NVIDIA's driver as 1000 * major + 10 * minor, or None if absent."""
    try:
        driver = ctypes.CDLL("nvcuda.dll" if os.name == "nt" else "libcuda.so.1")
    except OSError:
        return None
    driver_version = ctypes.c_int()
    driver.cuDriverGetVersion(ctypes.byref(driver_version))
    return driver_version.value
