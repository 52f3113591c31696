"""Data-parallel workers: equivalence with one process, failure handling, partitioning and placement."""

import json
import os
import signal
import subprocess
import sys
import time
from dataclasses import dataclass, replace
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import cale_bench
from cale_bench import BenchError, Decoder
from cale_bench.config import plugins
from cale_bench.tasks.base import Row
from cale_bench.workers import placement
from cale_bench.workers.partitioning import estimate_token_count, partition_rows
from tests.support.builders import create_run_settings
from tests.support.fault_injection import (
    EXPECTED_OUTPUT_COUNT,
    FAULTY_DECODER_ARGUMENTS,
    FAULTY_DECODER_PATH,
    KILL_STATEMENT,
    count_samples,
    install_faulty_decoder,
    read_normalized_records,
    read_sample_files,
)

FORK_STATEMENT = """
if not os.fork():  # the child outlives the worker, as a process pool in a user's code would
    if not any(time.sleep(0.1) or Path("failure_reported").exists() for _ in range(2000)):
        Path("fork_timed_out").touch()
    os._exit(0)
"""


@pytest.fixture(autouse=True)
def isolated_plugins():
    yield
    plugins.unload_modules()


@pytest.mark.slow
def test_results_do_not_depend_on_the_worker_count(tiny_cli, tmp_path, monkeypatch):
    (tmp_path / "sitecustomize.py").write_text("print('a startup banner', end='', flush=True)")
    monkeypatch.syspath_prepend(tmp_path)
    arguments = "method=cale_a,dco", "decoder=greedy,cad", "limit=24", "validation=9", "dataset.length=free"
    reference = tiny_cli(*arguments, "out=reference")
    for worker_count in 2, 3:
        output_directory = f"workers{worker_count}"
        result = tiny_cli(*arguments, f"workers={worker_count}", f"out={output_directory}")
        assert result.out == reference.out
        assert result.loads == 0
        assert read_sample_files(output_directory) == read_sample_files("reference")
        assert read_normalized_records(output_directory) == read_normalized_records("reference")
        assert result.err.count("Loading") == result.err.count("Fitting") == worker_count
        assert "120/120" in result.err  # one progress bar for all workers
        assert "Warning" not in result.err
    assert "worker" not in tiny_cli(*arguments, "workers=3", "out=reference").err


@pytest.mark.slow
def test_every_fit_type_runs_in_workers(chat_cli, tiny_model_directory):
    arguments = (
        "dataset=nq_swap method=iti,ircan,cale_a method.layer=unsupervised method.steps=2 method.neurons=2 "
        f"method.boost=3 decoder=decore_entropy_lite decoder.amateur={tiny_model_directory} "
        "decoder.needles=1 decoder.lengths=2 decoder.depths=1 decoder.max_length=40 limit=4 validation=5"
    ).split()
    reference = chat_cli(*arguments, "out=reference")
    result = chat_cli(*arguments, "workers=2")
    assert result.out == reference.out
    assert read_sample_files("runs") == read_sample_files("reference")
    assert result.loads == 0
    assert result.err.count("Loading") == 4  # the amateur is loaded in the main model's two workers
    for stage in "Attributing", "Reading heads", "Detecting", "Measuring KL":
        assert f"worker 1: {stage}" in result.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("fault_source", "worker_count", "expected_error"),
    [
        (FORK_STATEMENT + KILL_STATEMENT, 3, "it was terminated by signal 9"),
        ("print('noise'); 1 / 0", 2, "ZeroDivisionError: division by zero"),
    ],
    ids=["killed", "raising"],
)
def test_failed_worker_is_reported_and_one_process_resumes(
    tiny_cli, fault_source, worker_count, expected_error
):
    install_faulty_decoder()
    reference = tiny_cli(*FAULTY_DECODER_ARGUMENTS, "out=reference")
    install_faulty_decoder(fault_source)
    failed = tiny_cli(*FAULTY_DECODER_ARGUMENTS, f"workers={worker_count}", status=2)
    Path("failure_reported").touch()
    assert not Path("fork_timed_out").exists()
    (error_line,) = [line for line in failed.err.splitlines() if line.startswith("error: worker ")]
    assert f"of {worker_count} failed: {expected_error}" in error_line

    # The other workers' shards are stored, and so is the start of the failed worker's shard.
    missing_count = EXPECTED_OUTPUT_COUNT - count_samples("runs")
    assert 0 < missing_count < EXPECTED_OUTPUT_COUNT / worker_count
    resumed = tiny_cli(*FAULTY_DECODER_ARGUMENTS)
    assert resumed.computed == missing_count
    assert resumed.out == reference.out
    assert read_sample_files("runs") == read_sample_files("reference")


def is_process_running(pid):
    state = subprocess.run(["ps", "-o", "stat=", pid], capture_output=True, text=True).stdout
    return state.strip()[:1] not in ("", "Z")


@pytest.mark.slow
@pytest.mark.parametrize(("signal_number", "expected_status"), [(signal.SIGKILL, -9), (signal.SIGINT, 130)])
def test_workers_exit_with_their_parent(
    tiny_model_directory, tmp_path, monkeypatch, signal_number, expected_status
):
    monkeypatch.chdir(tmp_path)
    install_faulty_decoder(
        "Path('pid').write_text(str(os.getpid())); "
        f"os.kill(os.getppid(), {int(signal_number)}); time.sleep(600)"
    )
    arguments = f"model={tiny_model_directory}", "dataset=demo", "workers=2", *FAULTY_DECODER_ARGUMENTS
    result = subprocess.run(
        [sys.executable, "-m", "cale_bench", *arguments],
        capture_output=True,
        text=True,
        timeout=300,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    )
    assert result.returncode == expected_status
    assert "Traceback" not in result.stderr

    deadline = time.monotonic() + 30
    while is_process_running(Path("pid").read_text()):
        assert time.monotonic() < deadline
        time.sleep(0.1)


@pytest.mark.slow
def test_worker_rejects_code_that_changed_after_the_command_started(tiny_cli, monkeypatch):
    install_faulty_decoder()
    original_popen = subprocess.Popen

    def edit_source_and_start(*arguments, **options):
        FAULTY_DECODER_PATH.write_text(FAULTY_DECODER_PATH.read_text() + "# edited\n")
        return original_popen(*arguments, **options)

    monkeypatch.setattr(subprocess, "Popen", edit_source_and_start)
    result = tiny_cli(*FAULTY_DECODER_ARGUMENTS, "workers=2", status=2)
    assert "workers 1, 2 of 2 failed: the code of FaultyDecoder changed" in result.err
    assert count_samples("runs") == 0


@pytest.mark.slow
def test_local_class_scores_multiple_choice_in_workers(tiny_chat_model_directory, toy_data, tmp_path):
    @dataclass(frozen=True, kw_only=True)
    class HalvingDecoder(Decoder):
        def scores(self, log_p):
            return log_p / 2

    def compute_log_probabilities(worker_count):
        table = cale_bench.evaluate(
            tiny_chat_model_directory,
            "truthfulqa",
            "none",
            HalvingDecoder(),
            workers=worker_count,
            out=tmp_path,
            data_dir=toy_data,
            limit=4,
            settings={"model.dtype": "float32"},
        )
        lines = Path(table.folder.iloc[-1], "samples.jsonl").read_text().splitlines()
        return [value for line in lines for value in json.loads(line)["logprobs"]]

    assert compute_log_probabilities(2) == pytest.approx(compute_log_probabilities(1), abs=1e-3)


@settings(derandomize=True, deadline=None, database=None)
@given(
    row_sizes=st.lists(st.tuples(st.integers(0, 3000), st.integers(1, 4)), max_size=40),
    max_shard_count=st.integers(1, 9),
)
def test_shards_are_complete_balanced_and_non_empty(row_sizes, max_shard_count):
    work = {
        Row(str(index), "", "x" * context_length, (), ""): range(item_count)
        for index, (context_length, item_count) in enumerate(row_sizes)
    }
    shards = partition_rows(work, max_shard_count)
    assert len(shards) <= max_shard_count
    assert all(shards)
    assert sum(map(len, shards)) == len(work)
    assert {row: items for shard in shards for row, items in shard.items()} == work
    costs = {row: len(items) * estimate_token_count(row) for row, items in work.items()}
    for shard in shards:
        assert sum(map(costs.get, shard)) <= sum(costs.values()) / max_shard_count + max(costs.values())


def test_rows_with_the_same_passage_are_in_one_shard():
    work = {Row(str(index), f"q{index:02}", f"passage {index % 4}", (), ""): [0] for index in range(40)}
    assert [len({row.context for row in shard}) for shard in partition_rows(work, 4)] == [1] * 4
    assert sorted(map(len, partition_rows(work, 3))) == [13, 13, 14]


def test_table_costs_more_than_prose_of_equal_length():
    table = "<Td> 1984 </Td> " * 90
    prose = "The river rises. " * 90
    work = {
        Row(str(index), "", f"{text}{index}", (), ""): [0] for index, text in enumerate([table, prose, prose])
    }
    assert [[row.id for row in shard] for shard in partition_rows(work, 2)] == [["0"], ["1", "2"]]


@pytest.mark.parametrize(
    ("workers", "model_gpus", "visible_devices", "expected_groups"),
    [
        ("all", 1, None, ["0", "1", "2", "3"]),
        (2, 1, "7, GPU-a,5,6", ["7", "GPU-a"]),
        ("all", 2, "4,5,6,7", ["4,5", "6,7"]),
        (4, 3, None, ["0,1,2"]),
        ("all", 8, None, ["0,1,2,3"]),
    ],
)
def test_workers_get_disjoint_gpus(monkeypatch, workers, model_gpus, visible_devices, expected_groups):
    monkeypatch.setattr(placement, "resolve_device", lambda *_: "cuda")
    monkeypatch.setattr(placement, "get_gpu_errors", lambda: [None] * 4)
    monkeypatch.setattr(os, "environ", {"CUDA_VISIBLE_DEVICES": visible_devices} if visible_devices else {})
    monkeypatch.setattr(os, "process_cpu_count", lambda: 16)
    run_settings = create_run_settings(workers=workers)
    assert placement.build_worker_environments(run_settings, model_gpus) == [
        {"CUDA_VISIBLE_DEVICES": group, "OMP_NUM_THREADS": str(16 // len(expected_groups))}
        for group in expected_groups
    ]
    with pytest.raises(BenchError, match="torch sees 4"):
        placement.build_worker_environments(replace(run_settings, workers=5), model_gpus)


def test_placement_settings_do_not_change_cache_keys(tiny_cli):
    first = tiny_cli("limit=3", "device=cpu", "workers=all", "model.gpus=2")
    second = tiny_cli("limit=3")
    assert (first.loads, second.loads) == (1, 0)
    assert first.out == second.out
    assert "gpus" not in first.out


@pytest.mark.parametrize(
    ("arguments", "expected_error"),
    [
        ("workers=0", "1 or more, or all"),
        ("workers=two", "a whole number, all"),
        ("workers=100000 device=cpu", "cores and no GPU"),
        ("workers=2 device=cuda:1", "CUDA_VISIBLE_DEVICES"),
        ("model.gpus=0", "model.gpus=0"),
        ("ask question=Why workers=2", "Leave out workers="),
    ],
)
def test_invalid_worker_settings_are_rejected(tiny_cli, arguments, expected_error):
    assert expected_error in tiny_cli(*arguments.split(), status=2).err
