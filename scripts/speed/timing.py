"""Measures and prints the wall time and peak memory of a workload."""

import gc
import resource
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from time import perf_counter

import torch

from speed.cells import BenchmarkCell
from speed.token_requests import Request, RequestOutputs


def time_call[Result](function: Callable[[], Result]) -> tuple[Result, float]:
    """Return the result of `function()` and its wall time in seconds, including the GPU work it queued."""
    _synchronize_gpu()
    start_time = perf_counter()
    result = function()
    _synchronize_gpu()
    return result, perf_counter() - start_time


def measure_seconds(function: Callable[[], object]) -> float:
    _, seconds = time_call(function)
    return seconds


def _synchronize_gpu() -> None:
    if torch.cuda.is_initialized():
        torch.cuda.synchronize()


def free_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()


def get_peak_memory_bytes() -> int:
    """Return the peak GPU allocation if CUDA is initialized, and otherwise this process's peak RSS."""
    if torch.cuda.is_initialized():
        return torch.cuda.max_memory_allocated()
    unit_bytes = 1 if sys.platform == "darwin" else 1024
    return resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * unit_bytes


def print_line(line: str) -> None:
    print(line, flush=True)


@contextmanager
def time_section(title: str) -> Iterator[None]:
    """Print `title` on entry, and the elapsed time on exit."""
    print_line(f"\n{title}")
    start_time = perf_counter()
    yield
    print_line(f"  ({perf_counter() - start_time:.0f} s in total)")


@dataclass(frozen=True)
class EngineMeasurement:
    """cale-bench's outputs and wall time on one workload."""

    requests: Sequence[Request]
    cells: Sequence[BenchmarkCell]
    outputs: RequestOutputs
    seconds: float


def measure_engine(
    requests: Sequence[Request],
    cells: Sequence[BenchmarkCell],
    *,
    warm_up: Callable[[], object],
    run_workload: Callable[[], RequestOutputs],
) -> EngineMeasurement:
    """Call `warm_up` twice, then time `run_workload` and print the result.

    `warm_up` runs a few other rows. The start-up time is its first call's time minus its second's.
    """
    if torch.cuda.is_initialized():
        torch.cuda.reset_peak_memory_stats()
    cold_seconds = measure_seconds(warm_up)
    warm_seconds = measure_seconds(warm_up)
    outputs, seconds = time_call(run_workload)
    startup_seconds = max(0, cold_seconds - warm_seconds)
    peak_gigabytes = get_peak_memory_bytes() / 1e9
    prompt_token_count = sum(len(request.prompt) for request in requests)
    print_line(
        f"  cale-bench, {len(cells)} x {len(requests):,} rows with {prompt_token_count:,} prompt tokens: "
        f"{seconds:.2f} s, after a start-up of {startup_seconds:.2f} s; peak memory {peak_gigabytes:.2f} GB"
    )
    return EngineMeasurement(requests, cells, outputs, seconds)


def run_sections(sections: Mapping[str, Callable[[], object]]) -> list[str]:
    """Run every section, even after a failure, and return the titles of those that raised an exception."""
    failed_titles = []
    for title, run_section in sections.items():
        with time_section(title):
            try:
                run_section()
            except Exception:
                print_line(traceback.format_exc())
                failed_titles.append(title)
    return failed_titles
