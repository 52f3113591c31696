"""Builds sbatch options, and queries and cancels Slurm jobs.

Jobs are polled with squeue, because submitit's polling needs sacct, which a cluster may not have.
"""

from collections.abc import Collection
from typing import Any

from cale_bench.core.settings import ClusterSettings
from cale_bench.workers.slurm_nodes import get_site_option, run_slurm_command

CPUS_PER_GPU = 4
MEMORY_GB_PER_GPU = 32
SITE_OPTIONS = "partition", "account", "qos", "constraint", "reservation"


def build_sbatch_parameters(
    cluster: ClusterSettings, job_name: str, gpu_count: int, worker_count: int
) -> dict[str, Any]:
    """Return the parameters for submitit's `SlurmExecutor`. None selects the cluster's default."""
    booleans = {"true": True, "false": False}
    user_options = {
        key.replace("_", "-"): booleans.get(value.lower(), value) for key, value in cluster.sbatch.items()
    }
    options: dict[str, Any] = {option: get_site_option(cluster, option) for option in SITE_OPTIONS}
    if gpu_count:
        options["gres"] = f"gpu:{cluster.gpu}:{gpu_count}" if cluster.gpu else f"gpu:{gpu_count}"
    memory_gb = cluster.mem_gb or gpu_count * MEMORY_GB_PER_GPU
    if memory_gb and not user_options.keys() & {"mem-per-cpu", "mem-per-gpu"}:
        options["mem"] = f"{memory_gb}G"
    options["requeue"] = True
    cpu_count = cluster.cpus or gpu_count * CPUS_PER_GPU or worker_count
    return {
        "job_name": job_name,
        "time": cluster.minutes,
        "ntasks_per_node": 1,
        "cpus_per_task": cpu_count,
        "srun_args": [f"--cpus-per-task={cpu_count}"],  # in Slurm 22.05, srun does not inherit it
        "array_parallelism": cluster.parallel,
        "wckey": None,  # a cluster that enforces wckeys rejects submitit's default
        "setup": [cluster.setup] if cluster.setup else None,
        "stderr_to_stdout": True,
        "additional_parameters": {key: value for key, value in (options | user_options).items() if value},
    }


def get_queued_job_states(job_names: Collection[str]) -> dict[str, str]:
    """Return the state of this user's unfinished jobs with `job_names`, by job id.

    The state of a pending job includes Slurm's reason.
    """
    options = "--me", "--all", "--array", "--noheader", "--format=%i %T %r", f"--name={','.join(job_names)}"
    states = {}
    for line in run_slurm_command("squeue", *options).splitlines():
        job_id, state, reason = line.split(maxsplit=2)
        states[job_id] = f"pending ({reason})" if state == "PENDING" else state.lower()
    return states


def cancel_jobs(job_ids: Collection[str]) -> None:
    run_slurm_command("scancel", "--quiet", *job_ids)
