"""`make slurm-check`: builds a table on a real Slurm, and compares its samples with a single process's.

The jobs are preempted, requeued, timed out and cancelled on the way. Arguments are added to TABLE_SETTINGS.
"""

import json
import os
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from tempfile import TemporaryDirectory

TABLE_SETTINGS = "table=cale2 model=gpt2 model.dtype=float32 validation=10 limit=450"
CLUSTER_SETTINGS = "cluster=slurm cluster.partition=main cluster.shares=2"
BASE_COMMAND = [sys.executable, "-m", "cale_bench"]
TIMEOUT_SECONDS = 600
POLL_INTERVAL_SECONDS = 0.2


def run_slurm_command(*command: str) -> str:
    return subprocess.run(command, check=True, capture_output=True, text=True).stdout


def assert_condition(condition: object, description: str) -> None:
    """Print `description` as passed, or exit with an error if `condition` is false."""
    if not condition:
        sys.exit(f"FAILED: {description}")
    print(f"ok: {description}", flush=True)


class SubmitterProcess:
    """A cale-bench command in the background, which submits Slurm jobs and waits for them."""

    def __init__(self, settings: list[str], output_directory: Path) -> None:
        self.store_directory = output_directory / "runs"
        self.log_path = output_directory / "log"
        path_settings = [f"out={self.store_directory}", f"results={output_directory}"]
        command = [*BASE_COMMAND, *settings, *CLUSTER_SETTINGS.split(), *path_settings]
        with self.log_path.open("w") as log_file:
            self.process = subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=log_file)

    def read_journal_keys(self) -> list[str]:
        """Return one sample key for each complete line of the jobs' journals."""
        keys = []
        for path in self.store_directory.rglob("shares/*.jsonl"):
            complete_lines = path.read_text().split("\n")[:-1]
            keys += [json.loads(line)["keys"][0] for line in complete_lines]
        return keys

    def read_job_log(self, job_id: str) -> str:
        return "".join(path.read_text() for path in self.store_directory.rglob(f"{job_id}_0_log.out"))

    def count_job_starts(self, job_id: str) -> int:
        """Return how many times the job has started on its test rows."""
        return self.read_job_log(job_id).count("Testing on")

    def wait_until(self, condition: Callable[[], object], description: str) -> None:
        """Poll `condition`. Exit with an error if the command ends or TIMEOUT_SECONDS pass first."""
        deadline = time.monotonic() + TIMEOUT_SECONDS
        while not condition():
            if self.process.poll() is not None or time.monotonic() > deadline:
                sys.exit(
                    f"{self.log_path.read_text()}\n"
                    f"FAILED: {description}. If the jobs finished too early, use a larger model."
                )
            time.sleep(POLL_INTERVAL_SECONDS)
        print(f"ok: {description}", flush=True)

    def wait_for_restart(self, job_id: str, *, start_count: int, cause: str) -> None:
        self.wait_until(
            lambda: self.count_job_starts(job_id) >= start_count, f"{job_id} restarted after {cause}"
        )


def check_interrupted_jobs(submitter: SubmitterProcess) -> None:
    """Preempt both test jobs. Then requeue and cancel the first, and let the second reach its time limit."""
    submitter.wait_until(submitter.read_journal_keys, "the fit is complete, and the test jobs are running")
    running_jobs = run_slurm_command("squeue", "--noheader", "--states=running", "--format=%i").split()
    first_job, second_job = sorted(running_jobs)
    submitter.wait_until(
        lambda: all(submitter.count_job_starts(job_id) for job_id in (first_job, second_job)),
        "both jobs have started on their test rows",
    )

    run_slurm_command("sbatch", "--partition=urgent", "--ntasks=2", "--output=/dev/null", "--wrap=true")
    submitter.wait_for_restart(first_job, start_count=2, cause="preemption")
    submitter.wait_for_restart(second_job, start_count=2, cause="preemption")

    # SIGSTOP keeps the job from finishing before its time limit. Slurm resumes it to send the warning signal.
    run_slurm_command("scancel", "--signal=STOP", second_job)
    run_slurm_command("scontrol", "update", f"JobId={second_job}", "TimeLimit=3")

    run_slurm_command("scontrol", "requeue", first_job)
    submitter.wait_for_restart(first_job, start_count=3, cause="scontrol requeue")
    run_slurm_command("scancel", first_job)

    submitter.wait_until(
        lambda: "Caught signal SIGUSR2" in submitter.read_job_log(second_job),
        f"{second_job} received the warning signal for its time limit",
    )
    # With the short time limit, the restarted job would soon be signalled again.
    run_slurm_command("scontrol", "update", f"JobId={second_job}", "TimeLimit=60")
    submitter.wait_for_restart(second_job, start_count=3, cause="its time limit")

    assert_condition(submitter.process.wait() != 0, "the command fails, since a job was cancelled")
    log = submitter.log_path.read_text()
    keys = submitter.read_journal_keys()
    assert_condition(
        f"error: job {first_job} (shard" in log and log.count("failed:") == 1,
        "the error names only the cancelled job",
    )
    assert_condition(
        0 < len(keys) == len(set(keys)), f"none of the {len(keys):,} finished outputs was computed twice"
    )


def read_sample_files(directory: Path) -> dict[Path, str]:
    return {path.relative_to(directory): path.read_text() for path in directory.rglob("samples.jsonl")}


def run_checks(settings: list[str]) -> None:
    with TemporaryDirectory() as slurm_directory, TemporaryDirectory() as local_directory:
        check_interrupted_jobs(SubmitterProcess(settings, Path(slurm_directory)))

        rerun = SubmitterProcess(settings, Path(slurm_directory))
        assert_condition(rerun.process.wait() == 0, "a rerun of the command finishes the table")
        assert_condition("the fits of" not in rerun.log_path.read_text(), "the rerun repeats no fit")

        local_command = [
            *BASE_COMMAND,
            *settings,
            f"out={local_directory}/runs",
            f"results={local_directory}",
        ]
        subprocess.run(local_command, check=True, capture_output=True)
        expected_samples = read_sample_files(Path(local_directory))
        assert_condition(
            expected_samples and expected_samples == read_sample_files(Path(slurm_directory)),
            f"all {len(expected_samples)} cells have the same samples as in a single process",
        )


def main() -> None:
    settings = [*TABLE_SETTINGS.split(), *sys.argv[1:]]
    # The checks run only under loopback_slurm.sh, so that they cannot affect the jobs of a real cluster.
    if "LOOPBACK_SLURM" in os.environ:
        run_checks(settings)
        return
    subprocess.run([*BASE_COMMAND, "download", *settings], check=True)
    loopback_command = [str(Path(__file__).with_name("loopback_slurm.sh")), sys.executable, *sys.argv]
    process = subprocess.run(loopback_command, env=os.environ | {"HF_HUB_OFFLINE": "1"}, check=False)
    sys.exit(process.returncode)


if __name__ == "__main__":
    main()
