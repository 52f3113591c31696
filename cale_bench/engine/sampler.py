"""Selection of each job's next token and its score from the outputs of the forward pass."""

import math
from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cale_bench.engine.activation_capture import OutputBuffer
from cale_bench.engine.devices.transfer import copy_to_device
from cale_bench.engine.jobs import Job, ScoringFunction
from cale_bench.engine.sequence import SequenceState
from cale_bench.utils.errors import BenchError

# Rows per call of a scoring function on a CPU. Its temporaries then fit in the CPU cache and cause no
# page faults.
CPU_SCORING_CHUNK_SIZE = 4
NO_FORCED_TOKEN = -1


class ScoringRequest(NamedTuple):
    """One position of one job at which a token is selected or scored."""

    job: Job
    buffers: tuple[OutputBuffer, ...]  # one per argument of the job's scoring function
    rows: tuple[int, ...]  # one row of each buffer
    forced_token: int  # the continuation's token, or NO_FORCED_TOKEN to select the argmax


SelectedToken = tuple[Job, int, float]  # a job, its token and the token's score
# For each buffer, maps the distinct rows that a batch reads to their indices in the gathered tensor.
RowIndicesByBuffer = dict[OutputBuffer, dict[int, int]]


def select_next_tokens(running: dict[Job, list[SequenceState]], max_row_count: int) -> list[SelectedToken]:
    """Return one token for each generating job, and every token of each continuation, with their scores.

    No job is modified, so that a step can be retried after an out-of-memory error.
    """
    requests = _create_requests(running)
    device = requests[0].buffers[0].values.device  # a second model's LM head may be on another device
    ordered_requests: list[ScoringRequest] = []
    selections: list[Tensor] = []
    for batch, row_indices in _split_into_batches(requests, max_row_count):
        for group, selection in _select_batch_tokens(batch, row_indices, device):
            ordered_requests += group
            selections.append(selection)

    tokens_and_scores = torch.cat(selections).tolist()  # the only host-device synchronization in a step
    selected_tokens = []
    for request, (token, score) in zip(ordered_requests, tokens_and_scores, strict=True):
        if not math.isfinite(score):
            raise BenchError(
                f"the scores for {request.job.name} are NaN or infinite. "
                "Try model.dtype=float32, or weaker method and decoder settings."
            )
        selected_tokens.append((request.job, int(token), score))
    return selected_tokens


def _create_requests(running: dict[Job, list[SequenceState]]) -> list[ScoringRequest]:
    requests = []
    for job, sequences in running.items():
        outputs = [output for sequence in sequences for output in sequence.outputs]
        buffers, rows_by_buffer = zip(*outputs, strict=True)
        rows_by_position = zip(*(rows.tolist() for rows in rows_by_buffer), strict=True)
        forced_tokens = job.continuation or (NO_FORCED_TOKEN,)
        for rows, forced_token in zip(rows_by_position, forced_tokens, strict=True):
            requests.append(ScoringRequest(job, buffers, rows, forced_token))
    return requests


def _select_batch_tokens(
    batch: list[ScoringRequest], row_indices: RowIndicesByBuffer, device: torch.device
) -> Iterator[tuple[list[ScoringRequest], Tensor]]:
    """Yield the requests of each scoring function, in their order, with the result of `_select_tokens`."""
    gathered = {buffer: _gather_rows(buffer, list(rows)).to(device) for buffer, rows in row_indices.items()}
    groups: dict[tuple[ScoringFunction, tuple[OutputBuffer, ...]], list[ScoringRequest]] = defaultdict(list)
    for request in batch:
        groups[request.job.scoring_function, request.buffers].append(request)

    for (scoring_function, buffers), group in groups.items():
        index_table = []
        for request in group:
            indices = [row_indices[buffer][row] for buffer, row in zip(buffers, request.rows, strict=True)]
            index_table.append([*indices, request.forced_token])
        chunk_size = CPU_SCORING_CHUNK_SIZE if device.type == "cpu" else len(index_table)
        chunks = copy_to_device(np.array(index_table), device).split(chunk_size)
        inputs = [gathered[buffer] for buffer in buffers]
        yield group, torch.cat([_select_tokens(scoring_function, inputs, chunk) for chunk in chunks])


def _gather_rows(buffer: OutputBuffer, rows: list[int]) -> Tensor:
    values = buffer.values[copy_to_device(np.array(rows), buffer.values.device)]
    return buffer.view(values) if buffer.view else values


def _select_tokens(scoring_function: ScoringFunction, inputs: list[Tensor], index_table: Tensor) -> Tensor:
    """Return the token and its score for each request, as a float64 [requests, 2] tensor.

    `index_table` is [requests, len(inputs) + 1]: a row index into each of `inputs`, then the forced token.
    """
    *input_rows, forced_tokens = index_table.T
    arguments = [tensor.index_select(0, rows) for tensor, rows in zip(inputs, input_rows, strict=True)]
    # Normalization propagates a NaN to its whole row, so column 0 detects it even if the scores hide it.
    has_nan = torch.stack([argument.flatten(1)[:, 0].float() for argument in arguments]).isnan().any(0)
    scores = scoring_function(*arguments)
    # On a tie, argmax returns the lowest token id.
    tokens = torch.where(forced_tokens < 0, scores.argmax(-1), forced_tokens)
    token_scores = scores.gather(-1, tokens[:, None])[:, 0].masked_fill(has_nan, torch.nan)
    return torch.stack([tokens.double(), token_scores.double()], -1)


def _split_into_batches(
    requests: list[ScoringRequest], max_row_count: int
) -> Iterator[tuple[list[ScoringRequest], RowIndicesByBuffer]]:
    """Yield batches of bounded size, since a view expands each row to the size of the vocabulary."""
    batch: list[ScoringRequest] = []
    row_indices: RowIndicesByBuffer = defaultdict(dict)
    for request in requests:
        lm_head_row_count = len(row_indices.get(request.buffers[0], ()))
        view_row_count = sum(len(rows) for buffer, rows in row_indices.items() if buffer.view)
        if lm_head_row_count >= max_row_count or max(view_row_count, len(batch)) >= 4 * max_row_count:
            yield batch, row_indices
            batch = []
            row_indices = defaultdict(dict)
        batch.append(request)
        for buffer, row in zip(request.buffers, request.rows, strict=True):
            row_indices[buffer].setdefault(row, len(row_indices[buffer]))
    yield batch, row_indices
