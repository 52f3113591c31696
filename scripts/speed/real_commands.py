"""Times cale-bench commands. Each runs in a new process, so times include Python's start-up and imports."""

import os
import re
import subprocess
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import partial
from pathlib import Path
from statistics import median
from tempfile import TemporaryDirectory
from typing import NamedTuple

from cale_bench.utils.errors import BenchError
from speed.timing import measure_seconds, print_line


class ConfigCommand(NamedTuple):
    """A command that only composes or validates its config."""

    arguments: list[str]
    expected_status: int
    target_seconds: float


REPEAT_COUNT = 7
_GPT2_DEMO = ("model=gpt2", "dataset=demo")
_PRINT_CONFIGS = ("--cfg", "job", "--resolve")
CONFIG_COMMANDS = {
    "--help": ConfigCommand(["--help"], expected_status=0, target_seconds=0.3),
    "list": ConfigCommand(["list"], expected_status=0, target_seconds=0.3),
    "a mistyped key": ConfigCommand(
        [*_GPT2_DEMO, "method=cale_a", "method.alhpa=2"], expected_status=2, target_seconds=1
    ),
    "a mistyped value": ConfigCommand(
        [*_GPT2_DEMO, "method=cale_a", "method.site=blok"], expected_status=2, target_seconds=1
    ),
    "a billion seeds, rejected": ConfigCommand(
        [*_GPT2_DEMO, "seed=range(1000000000)"], expected_status=2, target_seconds=1
    ),
    "1,000 cells that differ in settings, with interpolations": ConfigCommand(
        [
            *_GPT2_DEMO,
            *("method=cale_a", "method.layer=range(10)", "method.alpha=range(1,11)", "seed=range(10)"),
            *("decoder=cad", "decoder.weight=${method.alpha}", "out=runs/${seed}", *_PRINT_CONFIGS),
        ],
        expected_status=0,
        target_seconds=5,
    ),
    "1,008 cells that differ in names": ConfigCommand(
        ["model=glob(gpt2*)", "dataset=glob(nq_*)", "method=glob(*)", "decoder=glob(*)", *_PRINT_CONFIGS],
        expected_status=0,
        target_seconds=5,
    ),
}


def _run_command(
    arguments: list[str],
    *,
    python_options: Sequence[str] = (),
    expected_status: int = 0,
    environment: Mapping[str, str] | None = None,
) -> subprocess.CompletedProcess[str]:
    command = [sys.executable, *python_options, "-m", "cale_bench", *arguments]
    process = subprocess.run(
        command, capture_output=True, text=True, env=os.environ | dict(environment or {})
    )
    if process.returncode != expected_status:
        raise BenchError(f"cale-bench failed: {process.stderr[-2000:]}")
    return process


def _format_arguments(settings: dict[str, str]) -> list[str]:
    return [f"{key}={value}" for key, value in settings.items()]


def _measure_median_seconds(function: Callable[[], object]) -> float:
    return median(measure_seconds(function) for _ in range(REPEAT_COUNT))


def _read_sample_lines(store_directory: Path) -> list[str]:
    paths = sorted(store_directory.rglob("samples.jsonl"))
    return [line for path in paths for line in path.read_text().splitlines()]


def time_workers(settings: dict[str, str]) -> None:
    """Time two workers and two threads on the CPU, and compare each with one single-threaded worker."""
    arguments = _format_arguments(settings | {"device": "cpu"})
    print_line(f"  cale-bench {' '.join(arguments)}")

    def time_command(worker_count: int, thread_count: int) -> tuple[float, list[str]]:
        with TemporaryDirectory() as store_directory:
            run_command = partial(
                _run_command,
                [*arguments, f"workers={worker_count}", f"out={store_directory}"],
                environment={"OMP_NUM_THREADS": str(thread_count)},
            )
            seconds = measure_seconds(run_command)
            return seconds, _read_sample_lines(Path(store_directory))

    baseline_seconds, baseline_lines = time_command(worker_count=1, thread_count=1)
    print_line(f"  1 x 1 threads: {baseline_seconds:.1f} s, 1.00x")
    for worker_count, thread_count in (2, 1), (1, 2):
        seconds, lines = time_command(worker_count, thread_count)
        match_count = sum(line == expected for line, expected in zip(lines, baseline_lines, strict=True))
        print_line(
            f"  {worker_count} x {thread_count} threads: {seconds:.1f} s, {baseline_seconds / seconds:.2f}x; "
            f"{match_count / len(baseline_lines):.1%} identical"
        )


def time_config_commands() -> None:
    for label, command in CONFIG_COMMANDS.items():
        seconds = _measure_median_seconds(
            partial(_run_command, command.arguments, expected_status=command.expected_status)
        )
        suffix = "" if seconds < command.target_seconds else ", missed"
        print_line(f"  {label}: {seconds:.2f} s, target {command.target_seconds} s{suffix}")


def time_rerun(settings: dict[str, str]) -> None:
    """Time a command on an empty store and on a complete one. Raise BenchError if a rerun imports torch."""
    arguments = _format_arguments(settings)
    print_line(f"  cale-bench {' '.join(arguments)}")
    with TemporaryDirectory() as directory:
        run_command = partial(_run_command, [*arguments, f"out={directory}/runs"])
        print_line(f"  first run: {measure_seconds(run_command):.1f} s")
        print_line(f"  rerun: {_measure_median_seconds(run_command):.2f} s, the median of {REPEAT_COUNT}")
        import_log = run_command(python_options=("-X", "importtime")).stderr
    if re.search(r"\| +torch\b", import_log):
        raise BenchError("the rerun imported torch, so it may have loaded weights.")
    print_line("  torch was not imported, so no weights were loaded")
