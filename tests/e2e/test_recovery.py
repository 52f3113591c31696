"""After a kill, an interrupt, a full disk or a concurrent run, the store equals that of a normal run."""

import csv
import errno
import gc
import io
import json
import os
import re
import shutil
import signal
import subprocess
import sys
import threading
import weakref
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import pytest

from cale_bench.cli import main
from cale_bench.methods.ircan import attribution
from cale_bench.methods.iti import probes
from cale_bench.metrics.instructions import InstructionFollowingScorer
from cale_bench.runner import inference, scoring
from cale_bench.runner.fitting import array_cache
from cale_bench.utils.locking import hold_lock

OUTPUT_DIRECTORY = Path("runs")
# Together, the scenarios write every type of file in the store.
SCENARIOS = {
    "layer": "dataset=demo method=cale_a decoder=greedy,cad limit=2 validation=1",
    "neurons and heads": "dataset=demo method=ircan method.steps=1 method.neurons=2 method.boost=3 limit=1 "
    "validation=2 decoder=decore_static decoder.needles=1 decoder.lengths=2 decoder.depths=1 "
    "decoder.max_length=40",
    "probes": "dataset=truthfulqa method=iti limit=1 validation=5",
    "scorer": "dataset=ifeval dataset.max_new_tokens=2 method=cale_a method.layer=1 limit=2",
}
KILL_AFTER_FIRST_SAMPLE_SCRIPT = """
import os, signal
from cale_bench.cli.main import main
from cale_bench.store import cell_writer

original_append = cell_writer.append_record

def append_and_kill(*arguments):
    original_append(*arguments)
    os.kill(os.getpid(), signal.SIGKILL)

cell_writer.append_record = append_and_kill
main()
"""


@dataclass(frozen=True)
class StoreSnapshot:
    files: dict[Path, bytes]
    completed_work_count: int


class InterceptedFile:
    """A writable file that calls `callback` after the first half of each write."""

    def __init__(self, file, callback):
        self.file = file
        self.callback = callback
        self.flush = file.flush
        self.fileno = file.fileno

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.file.close()

    def write(self, content):
        self.file.write(content[: len(content) // 2])
        self.file.flush()
        self.callback()
        self.file.write(content[len(content) // 2 :])


@pytest.fixture
def scenario_arguments(tiny_chat_model_directory, toy_data, monkeypatch):
    """The command's arguments for each of `SCENARIOS`."""
    monkeypatch.setattr(gc, "collect", lambda: 0)  # it would dominate each short run
    common_arguments = [
        f"model={tiny_chat_model_directory}",
        "model.dtype=float32",
        f"data_dir={toy_data}",
        f"out={OUTPUT_DIRECTORY}",
    ]
    return {name: common_arguments + arguments.split() for name, arguments in SCENARIOS.items()}


@pytest.fixture
def work_log(monkeypatch):
    """A list that gains an entry for each sample, attribution, activation chunk, probe fit and score."""
    entries = []
    original_generate_samples = inference.InferenceRunner.generate_samples

    def generate_and_log_samples(*arguments):
        for result in original_generate_samples(*arguments):
            entries.append(result)
            yield result

    def log_calls(owner, name):
        original_function = getattr(owner, name)

        def log_and_call(*arguments, **options):
            entries.append(name)
            return original_function(*arguments, **options)

        monkeypatch.setattr(owner, name, log_and_call)

    monkeypatch.setattr(inference.InferenceRunner, "generate_samples", generate_and_log_samples)
    monkeypatch.setattr(scoring, "SCORER_BATCH_SIZE", 1)
    monkeypatch.setattr(array_cache, "ROWS_PER_CHUNK", 5)
    log_calls(attribution, "compute_attribution")
    log_calls(probes, "collect_head_outputs")
    log_calls(probes, "fit_probes")
    log_calls(InstructionFollowingScorer, "_score_samples")
    return entries


def read_store_files():
    paths = OUTPUT_DIRECTORY.rglob("*")
    return {path: path.read_bytes() for path in paths if path.is_file() and path.suffix != ".lock"}


def replace_store_files(files):
    shutil.rmtree(OUTPUT_DIRECTORY)
    for path, content in files.items():
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)


def read_normalized_store():
    """Return each stored file's content, without timestamps, timings or the order of a fit's records."""

    def parse_file(path, content):
        if path.name == "run.json":
            return json.loads(content) | {"created": None, "timings": None}
        if path.suffix == ".npz":
            return {name: array.tolist() for name, array in np.load(path).items()}
        if path.suffix == ".jsonl":
            lines = content.splitlines()
            return list(map(json.loads, lines if path.name == "samples.jsonl" else sorted(lines)))
        return len(content)

    return {str(path): parse_file(path, content) for path, content in read_store_files().items()}


def read_expected_store():
    """Return `read_normalized_store` with approximate floats, because rounding depends on the batch."""
    return json.loads(
        json.dumps(read_normalized_store()), parse_float=lambda text: pytest.approx(float(text), abs=1e-3)
    )


def read_reported_scores(cli):
    records = csv.DictReader(io.StringIO(cli("report", str(OUTPUT_DIRECTORY), "format=csv").out))
    return {(record["run"], record["metric"], record["value"]) for record in records if record["value"]}


@contextmanager
def intercept_writes(path_pattern, callback):
    """Call `callback` halfway through each write to a stored file that matches `path_pattern`."""
    original_open = io.open

    def open_intercepted(path, mode="r", *arguments, **options):
        file = original_open(path, mode, *arguments, **options)
        if mode[0] in "wa" and re.search(f"(^|/){OUTPUT_DIRECTORY}/.*{path_pattern}", str(path)):
            return InterceptedFile(file, callback)
        return file

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(io, "open", open_intercepted)
        yield


@contextmanager
def record_snapshots(work_log):
    """Yield a list that gains a snapshot during each write, and after each rename and each deletion."""
    snapshots = []

    def take_snapshot():
        files = read_store_files()
        if files and (not snapshots or files != snapshots[-1].files):
            snapshots.append(StoreSnapshot(files, len(work_log)))

    def call_and_take_snapshot(function, *arguments, **options):
        function(*arguments, **options)
        take_snapshot()

    with intercept_writes("", take_snapshot), pytest.MonkeyPatch.context() as patch:
        for name in "replace", "unlink":
            patch.setattr(os, name, partial(call_and_take_snapshot, getattr(os, name)))
        yield snapshots


def start_command(*arguments, stdout=subprocess.PIPE):
    return subprocess.Popen(
        [sys.executable, "-m", "cale_bench", *arguments],
        stdout=stdout,
        stderr=subprocess.PIPE,
        text=True,
        env=os.environ | {"PYTHONUNBUFFERED": ""},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # a background job would ignore it
    )


@pytest.mark.slow
@pytest.mark.parametrize("scenario", SCENARIOS)
def test_kill_at_any_write_loses_at_most_one_work_item(cli, scenario_arguments, work_log, scenario):
    """A kill leaves the files as they are, so each snapshot is the store after a kill at that time."""
    arguments = scenario_arguments[scenario]
    with record_snapshots(work_log) as snapshots:
        expected_output = cli(*arguments).out
    expected_store = read_expected_store()
    total_work_count = len(work_log)
    final_scores = read_reported_scores(cli)
    assert len(snapshots) > 10
    assert snapshots[-1].files == read_store_files()
    for snapshot in snapshots:
        replace_store_files(snapshot.files)
        if any(OUTPUT_DIRECTORY.rglob("run.json")):
            assert read_reported_scores(cli) <= final_scores
        work_log.clear()
        assert cli(*arguments).out == expected_output
        assert read_normalized_store() == expected_store
        remaining_work_count = total_work_count - snapshot.completed_work_count
        assert remaining_work_count <= len(work_log) <= remaining_work_count + 1


@pytest.mark.slow
def test_sigkill_releases_the_lock(cli, scenario_arguments):
    arguments = scenario_arguments["layer"]
    killed = subprocess.run(
        [sys.executable, "-c", KILL_AFTER_FIRST_SAMPLE_SCRIPT, *arguments], capture_output=True
    )
    assert killed.returncode == -signal.SIGKILL
    assert not read_reported_scores(cli)
    resumed = cli(*arguments)
    assert resumed.computed == 3 * 2 - 1
    assert "Waiting" not in resumed.err


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "path_pattern"),
    [
        ("layer", r"fits/\w+.jsonl"),
        ("layer", r"\.run.json"),
        ("layer", "/samples.jsonl"),
        ("layer", r"\.samples.jsonl"),
        ("probes", r"\.npy"),
        ("probes", r"\.npz"),
        ("scorer", "scores-"),
    ],
)
def test_full_disk_or_interrupt_prints_one_line_and_is_resumable(
    cli, scenario_arguments, scenario, path_pattern
):
    def raise_error(error):
        raise error

    arguments = scenario_arguments[scenario]
    cli(*arguments)
    expected_store = read_expected_store()
    for error, expected_status, expected_message in (
        (
            OSError(errno.ENOSPC, "No space left"),
            1,
            f"No space left: '.*{OUTPUT_DIRECTORY}/.*Free some space",
        ),
        (KeyboardInterrupt(), 130, "^Interrupted"),
    ):
        replace_store_files({})
        with intercept_writes(path_pattern, partial(raise_error, error)):
            failed = cli(*arguments, status=expected_status)
        assert re.search(expected_message, failed.err.splitlines()[-1])
        assert "Traceback" not in failed.err
        assert not failed.out
        assert not any(OUTPUT_DIRECTORY.rglob("*.draft"))
        cli(*arguments)
        assert read_normalized_store() == expected_store


@pytest.mark.slow
@pytest.mark.parametrize(
    ("scenario", "path_pattern", "stage"),
    [
        ("layer", r"fits/\w+.jsonl", "Fitting"),
        ("layer", "/samples.jsonl", "Testing"),
        ("probes", r"\.npy", "Reading heads"),
        ("scorer", "scores-", "Scoring"),
    ],
)
def test_concurrent_process_waits_and_repeats_no_work(cli, scenario_arguments, scenario, path_pattern, stage):
    arguments = scenario_arguments[scenario]
    cli(*arguments)
    expected_store = read_expected_store()
    second_process = None

    def start_second_process():
        nonlocal second_process
        if second_process is None:
            second_process = start_command(*arguments)
            assert second_process.stderr.readline().startswith("To run this again")
            assert second_process.stderr.readline().startswith("Waiting for another process")

    replace_store_files({})
    with intercept_writes(path_pattern, start_second_process):
        first = cli(*arguments)
    with second_process:
        second_stdout = second_process.stdout.read()
        second_stderr = second_process.stderr.read()
    assert second_process.returncode == 0
    assert second_stdout == first.out
    assert read_normalized_store() == expected_store
    assert stage in first.err and stage not in second_stderr
    assert (first.err + second_stderr).count("Testing") == 1


@pytest.mark.slow
def test_sigint_exits_with_status_130(scenario_arguments, tiny_chat_model_directory, tmp_path):
    arguments = *scenario_arguments["layer"], "method.layer=1", f"out={tmp_path}"
    with hold_lock(tmp_path / tiny_chat_model_directory.name / "demo"), start_command(*arguments) as process:
        assert process.stderr.readline().startswith("To run this again")
        assert process.stderr.readline().startswith("Waiting")
        process.send_signal(signal.SIGINT)
        assert process.stderr.read() == f"Interrupted. {main.RESUME_HINT}\n"
    assert process.returncode == 130


def test_interrupt_in_a_finalizer_stops_the_command(cli, monkeypatch):
    def raise_interrupt():
        raise KeyboardInterrupt

    def handle_command(arguments):
        weakref.finalize(set(), raise_interrupt)
        for thread in threading.enumerate():
            if isinstance(thread, threading.Timer):
                thread.join()

    monkeypatch.setitem(main.COMMAND_HANDLERS, "list", handle_command)
    original_handler = signal.signal(signal.SIGINT, signal.default_int_handler)
    try:
        assert cli("list", status=130).err.startswith("Interrupted")
    finally:
        signal.signal(signal.SIGINT, original_handler)


@pytest.mark.skipif(not Path("/dev/full").exists(), reason="needs Linux's /dev/full")
def test_unwritable_stdout_gives_a_nonzero_status():
    read_descriptor, broken_pipe = os.pipe()
    os.close(read_descriptor)
    for target, expected_status, expected_line_count in ("/dev/full", 1, 1), (broken_pipe, 141, 0):
        with open(target, "w") as stdout, start_command("list", stdout=stdout) as process:  # noqa: PTH123
            assert len(process.stderr.readlines()) == expected_line_count
        assert process.returncode == expected_status


def test_duplicate_samples_are_removed(cli, scenario_arguments):
    arguments = scenario_arguments["layer"]
    expected_output = cli(*arguments).out
    expected_store = read_expected_store()
    samples_path = next(OUTPUT_DIRECTORY.rglob("samples.jsonl"))
    samples_path.write_text(samples_path.read_text() * 2)
    assert cli(*arguments).out == expected_output
    assert read_normalized_store() == expected_store


@pytest.mark.slow
@pytest.mark.parametrize("corruption", ["not marked complete", "partial line", "no samples"])
def test_reports_show_no_score_for_an_incomplete_cell(tiny_cli, cli, corruption):
    def render_reports():
        return [
            cli("report", str(OUTPUT_DIRECTORY), f"format={report_format}", *table_arguments).out
            for report_format in ("md", "csv", "latex", "html")
            for table_arguments in ((), ("table=custom",))
        ]

    Path("custom.yaml").write_text(
        "rows: [{label: A, method: cale_a, method.layer: 1}]\n"
        "columns: [{label: All, metric: em}]\ndataset: demo\n"
    )
    tiny_cli("table=custom.yaml", "limit=3")
    (samples_path,) = OUTPUT_DIRECTORY.glob("*/demo/cale_a*/samples.jsonl")
    # A score that matches no other text in a report.
    samples_path.write_text(re.sub(r'"em": [\d.]+', '"em": 0.7391', samples_path.read_text()))
    assert all("73.91" in report and "unfinished" not in report for report in render_reports())
    if corruption == "partial line":
        samples_path.write_text(samples_path.read_text()[:-1])
    elif corruption == "no samples":
        samples_path.unlink()
    else:
        record_path = samples_path.with_name("run.json")
        record_path.write_text(json.dumps(json.loads(record_path.read_text()) | {"complete": False}))
    assert all("73.91" not in report and "unfinished" in report for report in render_reports())
