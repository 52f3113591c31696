"""Cluster runs with submitit's local executor or a fake Slurm. `make slurm-check` uses a real one."""

import errno
import fcntl
import os
import re
import shutil
import sys
from dataclasses import dataclass
from pathlib import Path

import pytest

import cale_bench
from cale_bench import BenchError, Decoder
from cale_bench.cluster import submitter
from cale_bench.config import plugins
from cale_bench.engine import checkpoint
from cale_bench.workers import serialization, slurm_nodes
from tests.support.fault_injection import (
    EXPECTED_OUTPUT_COUNT,
    FAULTY_DECODER_ARGUMENTS,
    KILL_STATEMENT,
    count_samples,
    install_faulty_decoder,
    read_normalized_records,
    read_sample_files,
)
from tests.support.lock_process import make_failing_flock

FAKE_SLURM_SCRIPTS = {
    "sinfo": "echo 'small* (null)'; echo 'big gpu:h100:8(S:0-1),gpu:t4:1'; echo 'big gpu:2'",
    "squeue": "",
    "srun": "",
    "sbatch": "cp \"$1\" script; env >env; echo 'sbatch: error: Invalid account' >&2; exit 1",
}


@pytest.fixture(autouse=True)
def isolated_process_state():
    yield
    plugins.unload_modules()
    slurm_nodes._list_partitions.cache_clear()


@pytest.fixture
def fake_slurm(tmp_path, monkeypatch):
    """Slurm commands for a cluster with GPUs in one partition. sbatch saves its script, and then fails."""
    bin_directory = tmp_path / "bin"
    bin_directory.mkdir()
    for name, script in FAKE_SLURM_SCRIPTS.items():
        (bin_directory / name).write_text(f"#!/bin/sh\n{script}\n")
        (bin_directory / name).chmod(0o755)
    monkeypatch.setenv("PATH", str(bin_directory), prepend=":")


def read_sbatch_options():
    """Return the options of the last script that the fake sbatch received."""
    return set(re.findall(r"#SBATCH --(.*)", Path("script").read_text()))


def list_submitted_jobs(result):
    """Return the name of each submitted job, without its model and dataset."""
    return re.findall(r"Submitted job \S+: (.*?) of [^\d]", result.err)


def read_job_logs():
    return "".join(path.read_text() for path in Path("runs").rglob("*_log.out"))


@pytest.mark.slow
def test_table_is_fitted_once_then_sharded_then_scored(chat_cli):
    Path("custom.yaml").write_text(
        "title: Custom\nrows:\n  - {label: Plain, method: none}\n  - {label: CaLE, method: cale_a}\n"
        "columns:\n"
        "  - {label: All, dataset: nq_swap, metric: em}\n"
        "  - {label: Unknown, dataset: nq_swap, dataset.subset: unknown, metric: em}\n"
        "  - {label: IFEval, dataset: ifeval, metric: prompt_acc}\n"
    )
    arguments = "table=custom.yaml", "limit=4", "validation=3", "dataset.max_new_tokens=3", "model.chat=false"
    reference = chat_cli(*arguments, "out=reference")
    table_paths = set(Path("results/tables").iterdir())

    result = chat_cli(*arguments, "cluster=local")
    assert read_sample_files("runs") == read_sample_files("reference")
    assert read_normalized_records("runs") == read_normalized_records("reference")
    assert result.loads == 0
    assert "Scoring" not in result.err and "Scoring" in read_job_logs()
    # The subset's rows are among those of the full dataset, and both datasets have the same fitting rows.
    assert list_submitted_jobs(result) == ["the fits", *["shard 1 of 2", "shard 2 of 2"] * 2, "the scorers"]
    assert read_job_logs().count("Fitting") == reference.err.count("Fitting") == 1
    assert set(Path("results/tables").iterdir()) == table_paths
    assert not [*Path("runs").rglob("*.pkl"), *Path("runs").rglob("shares/*")]
    assert not list_submitted_jobs(chat_cli(*arguments, "cluster=local"))


@pytest.mark.slow
def test_preempted_job_is_requeued_and_resumes(tiny_cli):
    install_faulty_decoder()
    reference = tiny_cli(*FAULTY_DECODER_ARGUMENTS, "out=reference")
    install_faulty_decoder(
        "os.kill(os.getppid(), signal.SIGUSR2); os.kill(os.getpid(), signal.SIGUSR2); time.sleep(60)"
    )
    result = tiny_cli(*FAULTY_DECODER_ARGUMENTS, "cluster=local", "cluster.shares=1", "workers=2")
    assert result.out == reference.out
    assert read_sample_files("runs") == read_sample_files("reference")
    _, resumed_log = read_job_logs().split("Requeued")
    # The last two are the resumed workers'. A slow worker of the first attempt may log after the requeue.
    resumed_counts = map(int, re.findall(r"(\d+) outputs? for", resumed_log)[-2:])
    assert 0 < sum(resumed_counts) < EXPECTED_OUTPUT_COUNT
    assert "failed" not in read_job_logs()


@pytest.mark.slow
def test_killed_job_is_reported_and_a_local_run_resumes_it(tiny_cli):
    install_faulty_decoder()
    reference = tiny_cli(*FAULTY_DECODER_ARGUMENTS, "out=reference")
    install_faulty_decoder(KILL_STATEMENT)
    failed = tiny_cli(*FAULTY_DECODER_ARGUMENTS, "cluster=local", status=2)
    assert re.search(
        r"error: job \d+ \(shard \d of 2 of \S+ on demo\) failed: .*killed.*_log.out\n", failed.err
    )
    missing_count = EXPECTED_OUTPUT_COUNT - count_samples("runs")
    assert 0 < missing_count < EXPECTED_OUTPUT_COUNT / 2

    for cell_directory in list(Path("runs").glob("*/demo/*+*")):  # as if the submitter had also been killed
        shutil.rmtree(cell_directory)
    journal_path, _ = Path("runs").rglob("shares/*")
    journal_path.write_text(journal_path.read_text() + '{"keys": ["partial')
    assert tiny_cli(*FAULTY_DECODER_ARGUMENTS, "limit=1").computed <= 2
    assert journal_path.exists()

    resumed = tiny_cli(*FAULTY_DECODER_ARGUMENTS)
    assert missing_count - 2 <= resumed.computed <= missing_count
    assert resumed.out == reference.out
    assert not journal_path.exists()
    assert read_sample_files("reference").items() <= read_sample_files("runs").items()


@pytest.mark.slow
def test_job_rejects_model_files_that_changed_while_it_was_queued(cli, tiny_model_directory, monkeypatch):
    shutil.copytree(tiny_model_directory, "model")
    original_submit = submitter.JobSubmitter._submit_job_array

    def modify_model_and_submit(*arguments):
        Path("model/notes.txt").write_text("trained for longer")
        return original_submit(*arguments)

    monkeypatch.setattr(submitter.JobSubmitter, "_submit_job_array", modify_model_and_submit)
    result = cli("model=./model", "dataset=demo", "limit=1", "out=runs", "cluster=local", status=2)
    assert "failed: the files of ./model changed" in result.err
    assert count_samples("runs") == 0


@pytest.mark.slow
def test_figure_runs_as_one_job(tiny_cli):
    arguments = "figure=cale_fig2", "limit=3"
    tiny_cli(*arguments, "results=reference", "out=reference")
    result = tiny_cli(*arguments, "cluster=local")
    (reference_path,) = Path("reference/figures").glob("*.csv")
    (cluster_path,) = Path("results/figures").glob("*.csv")
    assert result.loads == 0
    assert result.err.count("Submitted") == 1
    assert cluster_path.name == reference_path.name
    assert len(cluster_path.read_text().splitlines()) == len(reference_path.read_text().splitlines()) > 1


def test_gpu_partition_selects_gpus_and_bfloat16_on_a_cpu_submitter(cli, tiny_model_directory, fake_slurm):
    arguments = f"model={tiny_model_directory}", "dataset=demo", "limit=9", "out=runs", "cluster=slurm"
    site_arguments = (
        "cluster.partition=big",
        "cluster.gpu=h100",
        "cluster.account=$(a b)",
        "cluster.sbatch.exclusive=true",
    )
    result = cli(*arguments, *site_arguments, "model.gpus=2", "workers=2", status=2)
    assert "Slurm refused shard 1 of 4" in result.err and "Invalid account" in result.err
    assert read_sbatch_options() >= {
        *("partition=big", "gres=gpu:h100:4", "cpus-per-task=16", "mem=128G", "array=0-3%4", "requeue"),
        *("account='$(a b)'", "exclusive", "time=240"),
    }
    (record,) = read_normalized_records("runs").values()
    assert record["config"]["model"]["dtype"] == "bfloat16"
    for partition_arguments, expected_gres in [((), set()), (("cluster.partition=big",), {"gres=gpu:1"})]:
        cli(*arguments, *partition_arguments, status=2)
        assert {option for option in read_sbatch_options() if option.startswith("gres")} == expected_gres


@pytest.mark.parametrize(
    ("arguments", "expected_gres"),
    [
        ("workers=4 model.gpus=4", "gres=gpu:8"),
        ("workers=9 cluster.gpu=h100", "gres=gpu:h100:8"),
        ("model.gpus=4 cluster.gpu=t4", "gres=gpu:t4:1"),
    ],
)
def test_gpu_request_is_limited_to_one_node(tiny_cli, fake_slurm, arguments, expected_gres):
    tiny_cli("cluster=slurm", "cluster.partition=big", "limit=1", *arguments.split(), status=2)
    assert expected_gres in read_sbatch_options()


def test_site_settings_load_from_a_config_file(tiny_cli, fake_slurm):
    Path("site/cluster").mkdir(parents=True)
    Path("site/cluster/lab.yaml").write_text(
        "defaults: [slurm, _self_]\npartition: big\n"
        "sbatch: {exclude: 'n1,n2', exclusive: true, hold: false, mem_per_gpu: 9G}\n"
    )
    tiny_cli("--config-dir", "site", "cluster=lab", "limit=1", status=2)
    options = read_sbatch_options()
    assert options >= {"partition=big", "exclude=n1,n2", "exclusive", "mem-per-gpu=9G"}
    assert not [option for option in options if option.startswith(("mem=", "hold"))]


def test_jobs_do_not_inherit_the_submitters_allocation(tiny_cli, fake_slurm, monkeypatch):
    allocation = {"SLURM_ARRAY_JOB_ID": "6", "SBATCH_JOB_NAME": "parent", "SBATCH_PARTITION": "big"}
    for name, value in (allocation | {"SBATCH_ACCOUNT": "lab", "SLURM_CONF": "site.conf"}).items():
        monkeypatch.setenv(name, value)
    result = tiny_cli("cluster=slurm", "cluster.partition=small", "limit=1", "seed=1,2", status=2)
    assert read_sbatch_options() >= {"partition=small", "account=lab"}
    assert "on cpu in float32" in result.err
    assert result.err.count("Slurm refused") == 2  # one failed submission does not prevent the next
    sbatch_variables = re.findall(r"^(?:SLURM|SBATCH)_.*", Path("env").read_text(), re.MULTILINE)
    assert sbatch_variables == ["SLURM_CONF=site.conf"]
    assert os.environ.items() >= allocation.items()


def test_dry_run_needs_no_gpu_and_submits_no_job(tiny_cli, fake_slurm):
    result = tiny_cli("cluster=slurm", "device=cuda", "limit=2", "dry_run=true")
    assert "Work left" in result.out
    assert not Path("script").exists()


@pytest.mark.slow
def test_failed_fit_does_not_block_other_datasets(tiny_cli):
    lines = [f"{'why ' * 3000}{index},a\n" for index in range(10)]
    Path("long.csv").write_text("question,answer\n" + "".join(lines))
    arguments = "dataset=./long.csv,demo", "method=cale_a", "limit=2", "cluster=local", "cluster.shares=1"
    assert tiny_cli(*arguments, status=2).err.count("failed:") == 1
    assert [record["complete"] for record in read_normalized_records("runs").values()] == [True, True]


def test_task_from_another_engine_version_is_rejected(monkeypatch):
    serialized_task = serialization.serialize_task("work")
    assert serialization.deserialize_task(serialized_task) == "work"
    monkeypatch.setattr(checkpoint, "ENGINE_VERSION", checkpoint.ENGINE_VERSION + 1)
    with pytest.raises(BenchError, match="cale-bench changed"):
        serialization.deserialize_task(serialized_task)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("cluster.partition=big", "Add cluster=slurm"),
        ("cluster=slrum", "Did you mean slurm?"),
        ("cluster=slurm cluster.partiton=big", "Did you mean cluster.partition?"),
        ("cluster=slurm cluster.partition=huge", "one of: small, big."),
        ("cluster=slurm cluster.shares=0", "1 or more"),
        ("cluster=slurm cluster.shares=1,2", "several values"),
        ("cluster=slurm cluster.minutes=2", "4 or more"),
        ("cluster=slurm cluster.qos=a\nreboot", "one line"),
        ("cluster=slurm cluster.sbatch.job_name=x", "Leave it out"),
        ("cluster=slurm workers=all", "as a number"),
        ("cluster=slurm out=100%j", "Use another out="),
        ("cluster=local device=cuda", "runs on CPUs"),
    ],
)
def test_invalid_cluster_settings_are_rejected(tiny_cli, fake_slurm, arguments, expected_error):
    assert expected_error in tiny_cli(*arguments.split(" "), "limit=1", status=2).err


def test_missing_slurm_or_submitit_is_reported(tiny_cli, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "sinfo is not on PATH" in tiny_cli("cluster=slurm", status=2).err
    monkeypatch.setitem(sys.modules, "submitit", None)
    assert "pip install submitit" in tiny_cli("cluster=slurm", status=2).err


def test_local_class_is_rejected(tiny_model_directory, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class LocalDecoder(Decoder):
        pass

    with pytest.raises(BenchError, match="Move it to a module"):
        cale_bench.evaluate(
            tiny_model_directory, "demo", decoder=LocalDecoder(), cluster="local", out=tmp_path
        )


def test_no_job_is_submitted_after_lease_takeover(tiny_cli, monkeypatch):
    def simulate_takeover(self):
        (token_path,) = Path("runs").rglob(".@jobs.lease.token")
        token_path.write_text("token of a successor")

    monkeypatch.setattr(fcntl, "flock", make_failing_flock(errno.ENOSYS))
    monkeypatch.setattr(submitter.JobSubmitter, "wait_for_orphaned_jobs", simulate_takeover)
    result = tiny_cli("method=none", "limit=2", "cluster=local", status=2)
    assert "another process took over the lock" in result.err
    assert "Submitted" not in result.err
