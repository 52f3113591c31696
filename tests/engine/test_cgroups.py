"""cgroup memory limits, in the layouts of /sys/fs/cgroup that Slurm and containers create."""

import pytest
import torch

from cale_bench.engine.devices import cgroups, memory

V1_UNLIMITED = "9223372036854771712"
V1_JOB = "slurm/uid_1000/job_7"
V2_JOB = "system.slice/slurmstepd.scope/job_7"
HOST_FREE_BYTES = 1024 * 1000
# The process's /proc/self/cgroup, the files under the mount, and the expected free bytes.
LAYOUTS = {
    "slurm v2": (
        f"0::/{V2_JOB}/step_0/user/task_0",
        {
            f"{V2_JOB}/memory.max": "9000",
            f"{V2_JOB}/memory.stat": "anon 2000\nfile 6000\nshmem 500",
            f"{V2_JOB}/step_0/user/task_0/memory.max": "max",
        },
        6500,
    ),
    "slurm v1": (
        f"5:cpu,cpuacct:/other\n4:memory:/{V1_JOB}/step_0\n0::/",
        {
            "memory/memory.limit_in_bytes": V1_UNLIMITED,
            "memory/other/memory.limit_in_bytes": "1",
            f"memory/{V1_JOB}/memory.limit_in_bytes": "9000",
            f"memory/{V1_JOB}/memory.stat": "rss 0\ntotal_cache 6000\ntotal_rss 2000\ntotal_shmem 0",
            f"memory/{V1_JOB}/step_0/memory.limit_in_bytes": "8000",
            f"memory/{V1_JOB}/step_0/memory.stat": "total_rss 100",
        },
        7000,
    ),
    "container v2": ("0::/", {"memory.max": "4000", "memory.stat": "anon 1000"}, 3000),
    "container v1": ("4:memory:/docker/0a1b", {"memory/memory.limit_in_bytes": "4000"}, 4000),
    "no limit": ("0::/user.slice", {"user.slice/memory.max": "max"}, HOST_FREE_BYTES),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_free_host_memory_is_the_minimum_over_all_limits(tmp_path, monkeypatch, layout):
    process_cgroups, files, expected = LAYOUTS[layout]
    files = files | {"cgroup": process_cgroups, "meminfo": "MemAvailable:   1000 kB"}
    for name, content in files.items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(f"{content}\n")
    monkeypatch.setattr(cgroups, "PROCESS_CGROUPS", tmp_path / "cgroup")
    monkeypatch.setattr(cgroups, "CGROUP_MOUNT", tmp_path)
    monkeypatch.setattr(memory, "MEMINFO_PATH", tmp_path / "meminfo")
    assert memory.get_free_bytes(torch.device("cpu")) == expected
