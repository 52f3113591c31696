"""Process-wide oneDNN and malloc settings for inference on a CPU."""

import ctypes
import os
import platform

# mallopt parameters, from glibc's malloc.h.
M_TRIM_THRESHOLD = -1
M_MMAP_THRESHOLD = -3
KERNEL_CACHE_CAPACITY = 256


def configure_cpu_runtime() -> None:
    """Limit oneDNN's kernel caches, and make malloc retain freed memory.

    Call this before the first matrix multiplication, which is when oneDNN reads its settings.
    """
    # oneDNN caches about 1 MB for each distinct input shape, in two caches of 1,024 shapes by default.
    for variable in ("ONEDNN_PRIMITIVE_CACHE_CAPACITY", "LRU_CACHE_CAPACITY"):
        os.environ.setdefault(variable, str(KERNEL_CACHE_CAPACITY))
    if platform.libc_ver()[0] == "glibc":
        # By default, malloc returns each freed activation to the operating system. The page faults on the
        # next allocation then take a fifth of the run time.
        libc = ctypes.CDLL(None)
        libc.mallopt(M_MMAP_THRESHOLD, 2**25)  # the maximum that mallopt accepts
        libc.mallopt(M_TRIM_THRESHOLD, 2**28)
