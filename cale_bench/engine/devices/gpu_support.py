"""Checks that the installed torch build supports this machine's GPUs and driver, and suggests a fix."""

import re
import shlex
import sys
import warnings

import torch

from cale_bench.utils.errors import BenchError, summarize_error

MIN_DRIVER_RELEASES = {12: 525, 13: 580}  # by CUDA major version
CUDA_12_CAPABILITIES = range(50, 100)  # supported by torch's CUDA 12.6 build, as 10 * major + minor
TORCH_INSTALL_URL = "https://pytorch.org/get-started/locally/"


def diagnose_gpus(driver_version: int | None) -> list[str | None]:
    """Return an error message for each visible GPU, or None for a GPU that torch can use.

    Raise BenchError if CUDA fails to initialise. `driver_version` is 1000 * major + 10 * minor.
    No CUDA context is created, so no GPU memory is allocated.
    """
    # Until CUDA is initialised, the count comes from NVML, which also lists GPUs that torch cannot use.
    if not torch.cuda.device_count():
        return []
    with warnings.catch_warnings(action="ignore"):  # torch's warnings duplicate the errors reported here
        try:
            torch.cuda.init()
        except RuntimeError as error:
            raise BenchError(_describe_init_failure(error, driver_version)) from error
        return [_find_kernel_error(index) for index in range(torch.cuda.device_count())]


def _describe_init_failure(error: RuntimeError, driver_version: int | None) -> str:
    driver_major, driver_minor = divmod((driver_version or 0) // 10, 100)
    torch_major = int((torch.version.cuda or "0").partition(".")[0])
    if not 0 < driver_major < torch_major:
        return (
            f"torch cannot initialise the GPU: {summarize_error(error)}\n"
            "Check that `nvidia-smi` works and that this process may use the GPU, or pass device=cpu."
        )
    release = MIN_DRIVER_RELEASES.get(torch_major)
    fix = f"Update the driver to release {release} or later" if release else "Update the driver"
    if driver_major == 12:
        fix += f", or, for a GPU up to compute capability 9.0, run `{_format_cuda_12_command()}`"
    return (
        f"the NVIDIA driver supports CUDA {driver_major}.{driver_minor}, but torch {torch.__version__} "
        f"needs CUDA {torch_major}.\n{fix}, or pass device=cpu."
    )


def _find_kernel_error(index: int) -> str | None:
    """Return an error message if the torch build has no kernels for GPU `index`, and otherwise None."""
    if not torch.version.cuda:  # a ROCm build
        return None
    major, minor = torch.cuda.get_device_capability(index)
    capability = 10 * major + minor
    architectures = torch.cuda.get_arch_list()
    if any(_is_compatible(architecture, capability) for architecture in architectures):
        return None
    if capability in CUDA_12_CAPABILITIES and not torch.version.cuda.startswith("12.6"):
        fix = f"Install torch's CUDA 12 build with `{_format_cuda_12_command()}`"
    else:
        fix = f"Install a torch build that supports it ({TORCH_INSTALL_URL})"
    return (
        f"GPU {index} ({torch.cuda.get_device_name(index)}) has compute capability {major}.{minor}, but "
        f"torch {torch.__version__} has kernels only for {', '.join(architectures)}.\n"
        f"{fix}, or select another GPU with CUDA_VISIBLE_DEVICES, or pass device=cpu."
    )


def _is_compatible(architecture: str, capability: int) -> bool:
    """Return whether code compiled for `architecture` runs on a GPU with `capability` (10 * major + minor).

    Machine code (sm_XY) runs on later minor versions of major X, and PTX (compute_XY) on any later GPU.
    """
    compiled_capability = int(re.sub(r"\D", "", architecture))
    if architecture.startswith("compute_"):
        return compiled_capability <= capability
    return compiled_capability <= capability and compiled_capability // 10 == capability // 10


def _format_cuda_12_command() -> str:
    release = torch.__version__.partition("+")[0]
    return (
        f"{shlex.quote(sys.executable)} -m pip install torch=={release}+cu126 "
        "--index-url https://download.pytorch.org/whl/cu126"
    )
