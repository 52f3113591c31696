"""Submits job arrays through submitit, and waits for their results."""

import os
import shlex
import sys
import time
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any
from uuid import uuid4

import submitit
from submitit.core.utils import FailedJobError, FailedSubmissionError

from cale_bench.cluster import slurm
from cale_bench.cluster.job import ClusterJob, JobOutcome
from cale_bench.core.settings import ClusterSettings
from cale_bench.utils.errors import BenchError
from cale_bench.utils.hashing import compute_digest
from cale_bench.utils.locking import check_locks, hold_lock
from cale_bench.utils.number_format import format_count
from cale_bench.utils.progress import create_progress_bar, log_status
from cale_bench.workers.serialization import serialize_task

POLL_INTERVAL_RANGE_SECONDS = 0.5, 30  # the interval grows, to limit the load on a shared controller
RESULT_TIMEOUT_SECONDS = 10  # for a job's result file to become visible on a shared file system
MAX_REPORTED_ERROR_COUNT = 10


@dataclass(frozen=True)
class JobSpec:
    name: str
    function: Callable[[], object]
    journal_path: Path | None = None  # the job appends one line for each output
    output_count: int = 1


@dataclass(frozen=True)
class JobArray:
    """Jobs that request the same resources."""

    model_directory: Path
    job_specs: list[JobSpec]
    gpus_per_job: int
    workers_per_job: int


@dataclass(eq=False)
class _SubmittedJob:
    spec: JobSpec
    handle: submitit.Job[JobOutcome]
    journal_offset: int = 0

    def count_new_journal_lines(self) -> int:
        """Count only newlines, because on NFS the tail of a file that is being written may read as zeros."""
        if not (self.spec.journal_path and self.spec.journal_path.exists()):
            return 0
        with self.spec.journal_path.open("rb") as file:
            file.seek(self.journal_offset)
            new_content = file.read()
        self.journal_offset += new_content.rfind(b"\n") + 1
        return new_content.count(b"\n")


@contextmanager
def open_submitter(cluster: ClusterSettings, model_directories: Sequence[Path]) -> Iterator[JobSubmitter]:
    """Lock `model_directories` against other submitters. On exit, raise BenchError if any job failed."""
    submitter = JobSubmitter(cluster, model_directories)
    with ExitStack() as locks:
        for directory in sorted({directory.resolve() for directory in model_directories}):
            locks.enter_context(hold_lock(directory / "@jobs"))  # no dataset's directory has that name
        submitter.wait_for_orphaned_jobs()
        yield submitter
    if submitter.errors:
        lines = submitter.errors[:MAX_REPORTED_ERROR_COUNT]
        if len(submitter.errors) > len(lines):
            lines.append(f"{len(submitter.errors) - len(lines)} more failed.")
        lines.append("Finished rows are stored. Run the same command to resume.")
        raise BenchError("\n".join(lines))


class JobSubmitter:
    def __init__(self, cluster: ClusterSettings, model_directories: Sequence[Path]) -> None:
        for directory in model_directories:
            if set(str(directory.absolute())) & set("%\\\n"):
                raise BenchError(
                    f"Slurm would misinterpret a % or \\ in {directory.absolute()}. Use another out=."
                )
        self.cluster = cluster
        self.is_local = cluster.executor == "local"
        self.job_names = {
            directory: f"cale-{directory.name}-{compute_digest(str(directory.resolve()))[:8]}"
            for directory in model_directories
        }
        self.submission_id = f"{time.strftime('%Y%m%d-%H%M%S')}-{uuid4().hex[:6]}"
        self.errors: list[str] = []

    def wait_for_orphaned_jobs(self) -> None:
        """Wait for the jobs of a command that was killed. They keep running, and their samples are valid."""
        if self.is_local:
            return
        job_ids = list(slurm.get_queued_job_states(self.job_names.values()))
        if not job_ids:
            return
        log_status(f"Waiting for the jobs of an earlier command: {' '.join(job_ids)}. scancel cancels them.")
        for _ in _poll_with_backoff():
            if self._get_job_states([]) == {}:
                return

    def run_job_arrays(self, arrays: Sequence[JobArray]) -> dict[str, Any]:
        """Return the result of each successful job by its name. A failed job adds a message to `errors`."""
        results: dict[str, Any] = {}
        # submitit's local executor has no queue, and would start every job at once.
        batches = [[array] for array in arrays] if self.is_local else [list(arrays)]
        for batch in batches:
            pending_jobs: list[_SubmittedJob] = []
            try:
                for array in batch:
                    pending_jobs += self._submit_job_array(array)
                if pending_jobs:
                    results |= self._wait_for_jobs(pending_jobs)
            finally:
                self._cancel_jobs(pending_jobs)
        return results

    def _submit_job_array(self, array: JobArray) -> list[_SubmittedJob]:
        executor = self._create_executor(array)
        environment = {"HF_HUB_OFFLINE": "1"}
        if self.is_local:
            process_count = len(array.job_specs) * array.workers_per_job
            thread_count = max(1, (os.process_cpu_count() or 1) // process_count)
            environment["OMP_NUM_THREADS"] = os.environ.get("OMP_NUM_THREADS") or str(thread_count)
        callables = [ClusterJob(serialize_task(spec.function), environment) for spec in array.job_specs]
        check_locks()
        try:
            with _clear_slurm_environment():
                handles = executor.submit_array(callables)
        except (FailedJobError, FailedSubmissionError) as error:
            self.errors.append(f"Slurm refused {array.job_specs[0].name}: {' '.join(str(error).split())}")
            return []
        jobs = [_SubmittedJob(spec, handle) for spec, handle in zip(array.job_specs, handles, strict=True)]
        for job in jobs:
            log_status(f"Submitted job {job.handle.job_id}: {job.spec.name}")
        return jobs

    def _create_executor(self, array: JobArray) -> submitit.Executor:
        log_directory = array.model_directory / "jobs" / self.submission_id
        options: dict[str, Any] = {
            "max_num_timeout": self.cluster.requeues,
            # With -P, a module in the working directory cannot shadow an installed package.
            "python": f"{shlex.quote(sys.executable)} -P",
        }
        executor: submitit.Executor
        if self.is_local:
            executor = submitit.LocalExecutor(log_directory, **options)
            executor.update_parameters(timeout_min=self.cluster.minutes, stderr_to_stdout=True)
        else:
            executor = submitit.SlurmExecutor(log_directory, **options)
            parameters = slurm.build_sbatch_parameters(
                self.cluster,
                job_name=self.job_names[array.model_directory],
                gpu_count=array.gpus_per_job,
                worker_count=array.workers_per_job,
            )
            executor.update_parameters(**parameters)
        return executor

    def _wait_for_jobs(self, pending_jobs: list[_SubmittedJob]) -> dict[str, Any]:
        """Return the successful jobs' results by name. Each job is removed from `pending_jobs` as it ends."""
        results = {}
        has_journals = any(job.spec.journal_path for job in pending_jobs)
        output_count = sum(job.spec.output_count for job in pending_jobs)
        with create_progress_bar(output_count, "outputs" if has_journals else "jobs") as progress_bar:
            for _ in _poll_with_backoff():
                states = self._get_job_states(pending_jobs)
                if states is None:
                    continue
                state_counts = Counter(states.get(job.handle.job_id, "ended") for job in pending_jobs)
                summary = ", ".join(f"{count} {state}" for state, count in state_counts.items())
                if summary != progress_bar.postfix:
                    progress_bar.set_postfix_str(summary)
                progress_bar.update(sum(job.count_new_journal_lines() for job in pending_jobs))
                ended_jobs = [job for job in pending_jobs if job.handle.job_id not in states]
                for job in ended_jobs:
                    pending_jobs.remove(job)
                    result, error_message = self._read_job_outcome(job.handle)
                    if error_message is None:
                        results[job.spec.name] = result
                        progress_bar.update(0 if has_journals else 1)
                    else:
                        self._record_failure(job, error_message)
                if not pending_jobs:
                    break
        return results

    def _record_failure(self, job: _SubmittedJob, error_message: str) -> None:
        self.errors.append(f"job {job.handle.job_id} ({job.spec.name}) failed: {error_message}")
        log_status(f"job {job.handle.job_id} failed; its log is {job.handle.paths.stdout}")

    def _get_job_states(self, pending_jobs: list[_SubmittedJob]) -> dict[str, str] | None:
        """Return the states of unfinished jobs by id, or None if squeue fails, as during a restart."""
        if self.is_local:
            return {job.handle.job_id: "running" for job in pending_jobs if not job.handle.done()}
        try:
            return slurm.get_queued_job_states(self.job_names.values())
        except BenchError as error:
            log_status(f"warning: {error}. Retrying.")
            return None

    def _read_job_outcome(self, handle: submitit.Job[JobOutcome]) -> JobOutcome:
        """Return the outcome of a job that has ended, and delete its pickle files."""
        paths = handle.paths
        outcome: JobOutcome = None, f"it was cancelled, killed or could not start. See {paths.stdout}"
        if _wait_for_file(paths.result_pickle, 0 if self.is_local else RESULT_TIMEOUT_SECONDS):
            with suppress(FailedJobError):
                outcome = handle.result()
        for path in paths.submitted_pickle, paths.result_pickle:
            path.unlink(missing_ok=True)
        return outcome

    def _cancel_jobs(self, jobs: list[_SubmittedJob]) -> None:
        if self.is_local:
            for job in jobs:
                job.handle.cancel()
        elif jobs:
            log_status(f"Cancelling {format_count(len(jobs), 'job')}")
            slurm.cancel_jobs([job.handle.job_id for job in jobs])


def _wait_for_file(path: Path, timeout_seconds: float) -> bool:
    """Return whether `path` appears in time. The directory is listed, because NFS caches failed lookups."""
    deadline = time.monotonic() + timeout_seconds
    while path not in path.parent.iterdir():
        if time.monotonic() >= deadline:
            return False
        time.sleep(1)
    return True


@contextmanager
def _clear_slurm_environment() -> Iterator[None]:
    """Hide the variables of any allocation that this command runs in, which its jobs would inherit."""
    site_variables = {
        name: value for name, value in os.environ.items() if name.startswith(("SLURM_CONF", "SLURM_CLUSTERS"))
    }
    with submitit.helpers.clean_env():
        os.environ.update(site_variables)
        yield


def _poll_with_backoff() -> Iterator[None]:
    """Yield indefinitely, at intervals that grow with the elapsed time."""
    min_interval, max_interval = POLL_INTERVAL_RANGE_SECONDS
    start_time = time.monotonic()
    while True:
        time.sleep(min(max_interval, min_interval + (time.monotonic() - start_time) / 20))
        yield
