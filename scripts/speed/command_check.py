"""Runs the main command and two of the papers' tables, each in its own process, on a random checkpoint."""

import os
import subprocess
import sys
from pathlib import Path
from tempfile import TemporaryDirectory
from time import perf_counter

import torch

from cale_bench.engine.engine import release_caches
from cale_bench.store.run import find_runs
from speed.random_checkpoint import save_checkpoint, train_tokenizer, write_datasets
from speed.random_models import ConfigValues
from speed.timing import free_memory, print_line

PHASES = ("load", "fit", "test")
AMATEUR_DEPTH = 4
MIN_ROW_COUNT = 5  # the minimum that ITI can be fitted on


class CommandError(Exception):
    pass


def check_commands(config: ConfigValues, device: str, dtype: torch.dtype, scale: float) -> None:
    """Raise CommandError if any command fails, leaves a cell incomplete or turns off a fast path."""
    with TemporaryDirectory(prefix="cale-bench-") as directory_name:
        directory = Path(directory_name)
        tokenizer = train_tokenizer()
        write_datasets(tokenizer, directory / "data")
        save_checkpoint(config, tokenizer, device, dtype, directory / "model")
        amateur_config = config | {"num_hidden_layers": AMATEUR_DEPTH}
        save_checkpoint(amateur_config, tokenizer, device, dtype, directory / "amateur")
        release_caches()
        free_memory()
        failed_commands = []
        for index, command in enumerate(list_commands(scale)):
            print_line(f"  cale-bench {command}")
            try:
                run_command([*command.split(), f"device={device}"], directory, f"runs-{index}")
            except CommandError as error:
                print_line(f"    FAILED: {error}")
                failed_commands.append(command)
    if failed_commands:
        raise CommandError(f"{len(failed_commands)} commands failed")


def list_commands(scale: float) -> list[str]:
    def format_sizes(test_row_count: int, validation_row_count: int) -> str:
        limit = max(MIN_ROW_COUNT, round(scale * test_row_count))
        validation = max(MIN_ROW_COUNT, round(scale * validation_row_count))
        return f"limit={limit} validation={validation}"

    return [
        f"model=llama3.1-8b method=cale_a dataset=nq_swap {format_sizes(2000, 500)}",  # the default sizes
        f"table=cale1 model=llama3.1-8b {format_sizes(20, 20)}",
        # Limit the output, since random weights do not generate EOS. XSum's scorer models need a download.
        f"table=dco1 model=llama3-8b-instruct decoder.amateur=./amateur {format_sizes(20, 20)} "
        "decoder.needles=1 decoder.lengths=2 decoder.depths=2 "
        "dataset.max_new_tokens=12 dataset.bertscore_model=null dataset.factkb_model=null",
    ]


def run_command(arguments: list[str], directory: Path, store_name: str) -> None:
    """Run one command in `directory` on an empty store, and print the time of each phase."""
    path_arguments = "model.path=./model", "data_dir=./data", f"out=./{store_name}"
    # The entries of PYTHONPATH may be relative to this process's working directory.
    search_path = [str(Path(entry).resolve()) for entry in os.environ.get("PYTHONPATH", "").split(os.pathsep)]
    start_time = perf_counter()
    process = subprocess.run(
        [sys.executable, "-m", "cale_bench", *arguments, *path_arguments],
        cwd=directory,
        env=os.environ | {"PYTHONPATH": os.pathsep.join(search_path)},
        capture_output=True,
        text=True,
    )
    total_seconds = perf_counter() - start_time
    if process.returncode:
        raise CommandError(f"exit status {process.returncode}\n{process.stderr[-4000:]}")
    records = [run.record for run in find_runs(directory / store_name)]
    if not records or not all(record.complete for record in records):
        raise CommandError(f"cells are missing or incomplete\n{process.stderr[-4000:]}")
    # The cells of one grid hold the same timings.
    grid_timings = {
        tuple(getattr(record.timings, f"grid_{phase}_seconds") for phase in PHASES) for record in records
    }
    phase_seconds = [sum(column) for column in zip(*grid_timings, strict=True)]
    phase_summary = ", ".join(
        f"{phase} {seconds:.1f} s" for phase, seconds in zip(PHASES, phase_seconds, strict=True)
    )
    print_line(f"    {len(records)} cells in {total_seconds:.1f} s: {phase_summary}")
    for record in records:
        if record.fallbacks:
            raise CommandError(f"fast paths were turned off: {record.fallbacks}")
