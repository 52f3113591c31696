"""Queries the GPUs of a Slurm partition's nodes, which determine a cluster job's device and workers."""

import os
import re
import subprocess
from functools import cache
from shutil import which

from cale_bench.core.settings import ClusterSettings
from cale_bench.utils.errors import BenchError, summarize_error

# Captures each GPU type and count in a GRES string, such as gpu:4 or gpu:a100:2(S:0),gpu:v100:2(S:1).
GRES_GPU_PATTERN = re.compile(r"(?:^|,)gpu:(?:([^:,]+):)?(\d+)(?=[,(]|$)")


def uses_gpus(cluster: ClusterSettings, device: str) -> bool:
    """Return whether jobs request GPUs. `device=auto` depends on the partition, not on this machine."""
    if cluster.executor == "local" or device == "cpu":
        return False
    return bool(get_max_gpus_per_node(cluster) or cluster.gpu) or device != "auto"


def get_max_gpus_per_node(cluster: ClusterSettings) -> int:
    """Return the largest number of GPUs of type `cluster.gpu` on one node of the partition.

    The result is also 0 if no partition is set and the site has no default, as when it assigns one per job.
    """
    gpu_counts = [
        sum(
            int(count)
            for gpu_type, count in GRES_GPU_PATTERN.findall(gres)
            if cluster.gpu in (None, gpu_type)
        )
        for gres in _list_node_resources(get_site_option(cluster, "partition"))
    ]
    return max(gpu_counts, default=0)


def _list_node_resources(partition: str | None) -> list[str]:
    """Return the GRES strings of the comma-separated `partition`, or of the default partition."""
    if not partition:
        return [gres for name, gres in _list_partitions() if name.endswith("*")]
    resources = [gres for name, gres in _list_partitions() if name.removesuffix("*") in partition.split(",")]
    if not resources:
        names = ", ".join(dict.fromkeys(name.removesuffix("*") for name, _ in _list_partitions()))
        raise BenchError(f"Slurm has no partition {partition}. Set cluster.partition= to one of: {names}.")
    return resources


@cache
def _list_partitions() -> list[list[str]]:
    """Return [partition, GRES string] for each node type. The default partition's name ends with `*`."""
    output = run_slurm_command("sinfo", "--all", "--noheader", "--format=%P %G")
    return [line.split() for line in output.splitlines()]


def get_site_option(cluster: ClusterSettings, option: str) -> str | None:
    """Return `cluster.<option>`, or else `SBATCH_<OPTION>`. Unlike in sbatch, the setting has priority."""
    return vars(cluster).get(option) or os.environ.get(f"SBATCH_{option.upper()}")


def run_slurm_command(command: str, *options: str) -> str:
    """Return the stdout of `command`. Raise BenchError if it is not installed, or if it fails."""
    if not which(command):
        raise BenchError(f"{command} is not on PATH. Use cluster=slurm on a node that can submit jobs.")
    # Variables such as SQUEUE_STATES would filter the output.
    environment = {
        name: value for name, value in os.environ.items() if not name.startswith(f"{command.upper()}_")
    }
    result = subprocess.run([command, *options], capture_output=True, text=True, env=environment, check=False)
    if result.returncode:
        raise BenchError(f"{command} failed: {summarize_error(OSError(result.stderr))}")
    return result.stdout
