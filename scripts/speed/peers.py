"""Finds a peer's fastest batch size, times it within a budget, and compares it with cale-bench."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import partial
from math import inf
from typing import Any

import numpy as np
import torch

from speed.cells import BenchmarkCell
from speed.hf_loops import BatchLoop
from speed.timing import EngineMeasurement, free_memory, print_line, time_call
from speed.token_requests import Request, RequestOutputs

Batch = Sequence[Request]
MAX_SLOWDOWN = 1.2  # the search stops at the first batch size that takes this many times the best time


def create_sorted_batches(requests: Sequence[Request], batch_size: int) -> list[Batch]:
    """Batch `requests` by prompt length. The longest come first, so that an OOM error occurs early."""
    sorted_requests = sorted(requests, key=lambda request: len(request.prompt))
    starts = range(0, len(sorted_requests), batch_size)
    return [sorted_requests[start : start + batch_size] for start in reversed(starts)]


@dataclass(frozen=True)
class Peer:
    """An implementation that cale-bench is compared with."""

    name: str
    # The last argument is the batch size, for a peer that forms its own batches.
    run_batch: Callable[[Batch, BenchmarkCell, int], Sequence[Any]]
    batch_sizes: Sequence[int]  # in ascending order
    create_batches: Callable[[Sequence[Request], int], list[Batch]] = create_sorted_batches


def create_loop_peer(loop: BatchLoop, hf_model: Any, batch_sizes: Sequence[int]) -> Peer:
    name = f"{loop.__name__.replace('_', ' ')} ({hf_model.config._attn_implementation})"
    return Peer(name, lambda batch, cell, batch_size: loop(hf_model, batch, cell), batch_sizes)


@dataclass(frozen=True)
class PeerTiming:
    outputs: RequestOutputs  # of the batches that ran
    measured_seconds: float  # for the batches that ran
    estimated_seconds: float  # extrapolated to all batches


def count_sequences(batch: Batch) -> int:
    return sum(len(request.choices) or 1 for request in batch)


def count_padded_tokens(batch: Batch) -> int:
    return count_sequences(batch) * max(len(request.prompt) + request.max_new_tokens for request in batch)


def select_representative_batches(batches: list[Batch], group_count: int) -> list[tuple[Batch, float]]:
    """Split `batches` into `group_count` consecutive groups, and return the most typical batch of each.

    Each comes with the ratio of its group's padded tokens to its own. Batches are sampled instead of rows,
    because batches formed from a sample of the rows would have more padding.
    """
    representatives = []
    for index in range(group_count):
        group = batches[index * len(batches) // group_count : (index + 1) * len(batches) // group_count]
        token_counts = np.array([count_padded_tokens(batch) for batch in group])
        step_counts = np.array([max(request.max_new_tokens for request in batch) for batch in group])
        deviations = abs(token_counts / token_counts.mean() - 1) + abs(step_counts / step_counts.mean() - 1)
        nearest_index = int(deviations.argmin())
        representatives.append(
            (group[nearest_index], float(token_counts.sum() / token_counts[nearest_index]))
        )
    return representatives


def time_batches(
    peer: Peer, requests: Sequence[Request], cell: BenchmarkCell, *, batch_size: int, batch_count: int
) -> PeerTiming:
    """Run `batch_count` representative batches, and extrapolate their time to all `requests`."""
    outputs: RequestOutputs = {}
    measured_seconds = 0.0
    estimated_seconds = 0.0
    for batch, factor in select_representative_batches(
        peer.create_batches(requests, batch_size), batch_count
    ):
        batch_outputs, seconds = time_call(partial(peer.run_batch, batch, cell, batch_size))
        outputs |= {(request, cell): output for request, output in zip(batch, batch_outputs, strict=True)}
        measured_seconds += seconds
        estimated_seconds += factor * seconds
    return PeerTiming(outputs, measured_seconds, estimated_seconds)


def warm_up_peer(peer: Peer, requests: Sequence[Request], cell: BenchmarkCell) -> None:
    shortest = min(requests, key=lambda request: len(request.prompt))
    peer.run_batch([replace(shortest, max_new_tokens=2, choices=shortest.choices[:1])], cell, 1)


def rank_batch_sizes(peer: Peer, requests: Sequence[Request], cell: BenchmarkCell) -> dict[int, PeerTiming]:
    """Time one representative batch at each batch size, and return the timings by size, fastest first."""
    sequence_count = count_sequences(requests)
    timings: dict[int, PeerTiming] = {}
    best_seconds = inf
    for batch_size in dict.fromkeys(min(size, sequence_count) for size in peer.batch_sizes):
        try:
            timing = time_batches(peer, requests, cell, batch_size=batch_size, batch_count=1)
        except torch.OutOfMemoryError:
            if not timings:
                raise
            print_line(f"    batch {batch_size} runs out of memory")
            break
        timings[batch_size] = timing
        if timing.estimated_seconds > MAX_SLOWDOWN * best_seconds:
            break
        best_seconds = min(best_seconds, timing.estimated_seconds)
    ranked_sizes = sorted(timings, key=lambda size: timings[size].estimated_seconds)
    if len(timings) > 1:
        estimates = ", ".join(
            f"{timing.estimated_seconds:.1f} s at batch {size}" for size, timing in timings.items()
        )
        print_line(f"    {peer.name}, extrapolated from one batch: {estimates}")
        if ranked_sizes[0] == peer.batch_sizes[-1] < sequence_count:
            print_line("    the largest batch size tried is the fastest, so a larger one may be faster still")
    return {size: timings[size] for size in ranked_sizes}


def time_cells(
    peer: Peer, requests: Sequence[Request], cells: list[BenchmarkCell], seconds_per_cell: float
) -> tuple[int, list[PeerTiming]]:
    """Return the fastest batch size for `cells[0]` that fits in memory, and each cell's timing at that size.

    Each cell runs as many batches as take about `seconds_per_cell`, and at least one.
    """
    for batch_size, first_timing in rank_batch_sizes(peer, requests, cells[0]).items():
        total_batch_count = len(peer.create_batches(requests, batch_size))
        batch_count = max(1, int(min(seconds_per_cell / first_timing.measured_seconds, total_batch_count)))
        timings = [first_timing] if batch_count == 1 else []
        try:
            for cell in cells[len(timings) :]:
                timings.append(
                    time_batches(peer, requests, cell, batch_size=batch_size, batch_count=batch_count)
                )
            return batch_size, timings
        except torch.OutOfMemoryError:
            print_line(f"    batch {batch_size} runs out of memory on the longest rows")
        free_memory()
    raise torch.OutOfMemoryError(f"{peer.name} runs out of memory at every batch size")


def compare_with_peer(
    peer: Peer, measurement: EngineMeasurement, *, budget_seconds: float, cell_stride: int = 1
) -> float:
    """Run `peer` on the workload of `measurement`. Print and return the ratio of its time to cale-bench's.

    The peer runs every `cell_stride`-th cell, for about `budget_seconds` in total. The rest is extrapolated.
    """
    cells = measurement.cells
    timed_cells = cells[cell_stride // 2 :: cell_stride]
    seconds_per_cell = budget_seconds / len(timed_cells)
    warm_up_peer(peer, measurement.requests, cells[0])
    batch_sizes = []
    timings = []
    for reads_no_context in False, True:  # a second forward pass may change the best batch size
        cell_group = [
            (method, decoder)
            for method, decoder in timed_cells
            if decoder.reads_no_context == reads_no_context
        ]
        if cell_group:
            batch_size, group_timings = time_cells(peer, measurement.requests, cell_group, seconds_per_cell)
            batch_sizes.append(str(batch_size))
            timings += group_timings

    seconds = sum(timing.estimated_seconds for timing in timings) * len(cells) / len(timed_cells)
    time_ratio = seconds / measurement.seconds
    matches = [
        output == measurement.outputs[key] for timing in timings for key, output in timing.outputs.items()
    ]
    batch_size_label = " and ".join(dict.fromkeys(batch_sizes))
    extrapolation_note = ""
    if len(matches) < len(measurement.outputs):
        sample_size = f"{len(matches):,} of {len(measurement.outputs):,} outputs"
        if len(cells) > 1:
            sample_size += f", in {len(timed_cells)} of {len(cells)} cells"
        extrapolation_note = f" (extrapolated from {sample_size})"
    print_line(
        f"  {peer.name}, batch {batch_size_label}: {seconds:.2f} s{extrapolation_note}"
        f" = {time_ratio:.2f}x cale-bench's time; {sum(matches) / len(matches):.1%} identical"
    )
    return time_ratio
