"""Resolves the `workers` setting to a number of processes, and assigns GPUs and threads to each."""

import os

from cale_bench.core.settings import RunSettings
from cale_bench.engine.devices.selection import get_gpu_errors, resolve_device
from cale_bench.utils.errors import BenchError

MIN_CPU_WORKER_LIMIT = 4  # this many workers are allowed even on a machine with fewer cores


def build_worker_environments(settings: RunSettings, model_gpus: int) -> list[dict[str, str]]:
    """Return the environment variables of each worker. With fewer than two entries, no worker is started.

    `model_gpus` is the number of GPUs that one replica of the model uses.
    """
    if settings.workers == 1:
        return []
    core_count = os.process_cpu_count() or 1
    environments: list[dict[str, str]]
    if resolve_device(settings.device) == "cpu":
        worker_count = 1 if settings.workers == "all" else settings.workers
        if worker_count > max(core_count, MIN_CPU_WORKER_LIMIT):
            raise BenchError(
                f"workers={worker_count}, but there are {core_count} cores and no GPU in use. Lower it."
            )
        environments = [{} for _ in range(worker_count)]
    else:
        gpu_groups = _assign_gpu_groups(settings, model_gpus)
        environments = [{"CUDA_VISIBLE_DEVICES": ",".join(gpu_ids)} for gpu_ids in gpu_groups]
    thread_count = os.environ.get("OMP_NUM_THREADS") or str(max(1, core_count // len(environments)))
    return [environment | {"OMP_NUM_THREADS": thread_count} for environment in environments]


def _assign_gpu_groups(settings: RunSettings, model_gpus: int) -> list[list[str]]:
    """Return the GPU ids of each worker.

    A table's models have one `workers` setting, so a model on several GPUs may get fewer workers than that.
    """
    gpu_count = len(get_gpu_errors())
    requested_count = gpu_count if settings.workers == "all" else settings.workers
    if requested_count > gpu_count:
        raise BenchError(
            f"workers={requested_count}, but each needs a GPU and torch sees {gpu_count}. Use workers=all."
        )
    if visible_devices := os.environ.get("CUDA_VISIBLE_DEVICES"):
        gpu_ids = [gpu_id.strip() for gpu_id in visible_devices.split(",")]
    else:
        gpu_ids = [str(index) for index in range(gpu_count)]
    group_size = min(model_gpus, gpu_count)
    worker_count = min(requested_count, gpu_count // group_size)
    resolve_device(settings.device, worker_count * group_size)  # raises if one of these GPUs is unusable
    return [gpu_ids[group_size * index : group_size * (index + 1)] for index in range(worker_count)]
