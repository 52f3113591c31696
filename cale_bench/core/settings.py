"""The top-level settings of a command, as validated dataclasses."""

import re
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from cale_bench.utils.errors import BenchError, require_positive

# Slurm signals a job up to 150 seconds before its time limit, and the job is requeued at that signal.
MIN_JOB_MINUTES = 4
# The submitter relies on these options to find, signal and size its jobs.
RESERVED_SBATCH_OPTIONS = {
    "array",
    "chdir",
    "clusters",
    "cpus-per-gpu",
    "cpus-per-task",
    "error",
    "gpus",
    "gpus-per-node",
    "gpus-per-task",
    "job-name",
    "nodes",
    "ntasks",
    "ntasks-per-node",
    "output",
    "signal",
    "time",
    "wait",
}


@dataclass(frozen=True, kw_only=True)
class RunSettings:
    """The settings of a grid that belong to no component. See docs/configuration.md."""

    out: str
    data_dir: str | None
    limit: int | None
    validation: int | None
    seed: int
    split: Literal["test", "validation"]
    against: str
    device: str
    batch_tokens: int | None
    kv_gb: float | None
    workers: int | Literal["all"]

    def __post_init__(self) -> None:
        for name in "limit", "validation", "batch_tokens", "kv_gb":
            value = getattr(self, name)
            if value is not None and value <= 0:
                raise BenchError(f"{name}={value}, but it must be above 0.")
        for name in "out", "data_dir":
            if "://" in (getattr(self, name) or ""):
                raise BenchError(f"{name} is a URL, but it must be a local directory.")
        if not re.fullmatch(r"auto|cpu|cuda(:\d+)?", self.device):
            raise BenchError(f"device={self.device}, but it must be auto, cpu, cuda or cuda:N.")
        if self.workers != "all" and self.workers < 1:
            raise BenchError(f"workers={self.workers}, but it must be 1 or more, or all.")
        if self.workers != 1 and ":" in self.device:
            raise BenchError(
                f"device={self.device} is one GPU, but workers={self.workers}. "
                "Select the workers' GPUs with CUDA_VISIBLE_DEVICES instead."
            )

    @property
    def data_path(self) -> Path | None:
        return Path(self.data_dir).expanduser() if self.data_dir else None


@dataclass(frozen=True, kw_only=True)
class CommandSettings:
    """The settings that apply to a command as a whole. See conf/config.yaml."""

    dry_run: bool
    results: str
    label: str | None
    published: bool
    format: Literal["md", "csv", "latex", "html"]

    def __post_init__(self) -> None:
        if self.label and not re.fullmatch(r"[\w.+-]{1,40}", self.label):
            raise BenchError("label= goes into file names. Use up to 40 letters, digits and . + - _")

    @property
    def results_directory(self) -> Path:
        return Path(self.results).expanduser()


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    """The settings of `cluster=`. See conf/cluster/slurm.yaml."""

    executor: Literal["slurm", "local"]
    shares: int
    parallel: int
    minutes: int
    requeues: int
    partition: str | None
    account: str | None
    qos: str | None
    constraint: str | None
    gpu: str | None
    cpus: int | None
    mem_gb: int | None
    setup: str | None
    sbatch: dict[str, str]

    def __post_init__(self) -> None:
        require_positive("cluster", self, "shares", "parallel", "cpus", "mem_gb")
        if self.minutes < MIN_JOB_MINUTES:
            raise BenchError(f"cluster.minutes={self.minutes}, but a job needs {MIN_JOB_MINUTES} or more.")
        if self.requeues < 0:
            raise BenchError(f"cluster.requeues={self.requeues}, but it must be 0 or more.")
        for key in self.sbatch:
            if not re.fullmatch(r"[a-z][a-z_-]*", key) or key.replace("_", "-") in RESERVED_SBATCH_OPTIONS:
                raise BenchError(f"cluster.sbatch.{key} is not an option that can be set. Leave it out.")
        # These values are written into #SBATCH comments in the job script, which a line break would end.
        for text in self.partition, self.account, self.qos, self.constraint, self.gpu, *self.sbatch.values():
            if text and not text.isprintable():
                raise BenchError(f"a cluster setting is {text!r}, but it must be one line of plain text.")
