"""Reads the cgroup memory limits that Slurm or a container runtime sets for this process."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

PROCESS_CGROUPS = Path("/proc/self/cgroup")
CGROUP_MOUNT = Path("/sys/fs/cgroup")


class CgroupHierarchy(NamedTuple):
    """The file layout of one cgroup version's memory controller."""

    subdirectory: str  # of CGROUP_MOUNT
    limit_file: str
    usage_keys: tuple[str, ...]  # in memory.stat. They exclude the page cache, which the kernel reclaims


CGROUP_V1 = CgroupHierarchy("memory", "memory.limit_in_bytes", ("total_rss", "total_shmem"))
CGROUP_V2 = CgroupHierarchy("", "memory.max", ("anon", "shmem"))


def read_cgroup_free_bytes() -> Iterator[int]:
    """Yield the free bytes of each cgroup that limits this process.

    Ancestors are included, because Slurm sets its limit on the job, an ancestor of the task's cgroup.
    """
    if not PROCESS_CGROUPS.exists():
        return
    for line in PROCESS_CGROUPS.read_text().splitlines():
        _, controllers, cgroup_path = line.split(":", 2)
        if not controllers:
            hierarchy = CGROUP_V2
        elif "memory" in controllers.split(","):
            hierarchy = CGROUP_V1
        else:
            continue
        cgroup = Path(cgroup_path.lstrip("/"))
        # A container may mount the process's cgroup as the root, and then only the last ancestor exists.
        for ancestor in (cgroup, *cgroup.parents):
            free_bytes = _read_free_bytes(CGROUP_MOUNT / hierarchy.subdirectory / ancestor, hierarchy)
            if free_bytes is not None:
                yield free_bytes


def _read_free_bytes(directory: Path, hierarchy: CgroupHierarchy) -> int | None:
    """Return the limit minus the usage of the cgroup in `directory`, or None if it has no readable limit."""
    try:
        limit = (directory / hierarchy.limit_file).read_text().strip()
    except OSError:
        return None
    if limit == "max":
        return None
    stat_path = directory / "memory.stat"  # sandboxed kernels such as gVisor omit this file
    lines = stat_path.read_text().splitlines() if stat_path.exists() else []
    used_bytes = sum(int(value) for key, value in map(str.split, lines) if key in hierarchy.usage_keys)
    return max(0, int(limit) - used_bytes)
