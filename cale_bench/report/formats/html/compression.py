"""Compresses samples into blocks. samples.js decompresses a run's blocks when one of its scores is opened."""

import zlib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import orjson

from cale_bench.store.run import Run

# These are usually equal in all runs on a dataset, so each distinct value is embedded once per report.
SHARED_FIELDS = ("id", "prompt", "prompt_no_context", "answers", "reference", "choices")
PER_RUN_FIELDS = ("output", "prediction", "logprobs", "stop", "truncated", "scores", "weights")
COMPRESSION_LEVEL = 2


@dataclass(frozen=True)
class CompressedRun:
    run_block: bytes  # the values of PER_RUN_FIELDS, and the indices of the values of SHARED_FIELDS
    shared_block: bytes  # the shared values that no earlier run has


class SharedValueTable:
    """Assigns indices to values in order of first appearance, and groups the values into blocks."""

    def __init__(self) -> None:
        self.indices: dict[str | bytes | None, int] = {}
        self.pending_values: list[Any] = []  # the values of the open block
        self.block_starts = [0]  # the first index of each block

    def intern_value(self, value: Any) -> int:
        """Return the index of `value`. If it is new, add it to the open block."""
        # Lists and dicts are unhashable. Their repr is encoded, so that it cannot collide with a string.
        key = value if value is None or isinstance(value, str) else repr(value).encode()
        index = self.indices.get(key)
        if index is None:
            index = len(self.indices)
            self.indices[key] = index
            self.pending_values.append(value)
        return index

    def find_block_indices(self, value_indices: list[int]) -> list[int]:
        """Return the sorted indices of the blocks that contain `value_indices`."""
        block_indices = np.searchsorted(self.block_starts, value_indices, side="right") - 1
        return list(map(int, np.unique(block_indices)))

    def close_block(self) -> dict[str, Any]:
        """Return the open block, and start the next one."""
        block = {"start": self.block_starts[-1], "values": self.pending_values}
        self.pending_values = []
        self.block_starts.append(len(self.indices))
        return block


def compress_runs(runs: Sequence[Run]) -> Iterator[CompressedRun]:
    """Yield the blocks of each run. The index of a shared block is the index of its run in `runs`."""
    shared_values = SharedValueTable()
    for run in runs:
        run_block = _compress_json(_build_run_block(run, shared_values))
        shared_block = _compress_json(shared_values.close_block())
        yield CompressedRun(run_block, shared_block)


def _build_run_block(run: Run, shared_values: SharedValueTable) -> dict[str, Any]:
    """Store the fields in row-major order, so that a prediction compresses against its adjacent output."""
    value_indices: list[int] = []
    per_run_values: list[Any] = []
    for sample in run.read_samples():  # streaming is much faster than loading all samples first
        value_indices += map(shared_values.intern_value, map(sample.get, SHARED_FIELDS))
        per_run_values += map(sample.get, PER_RUN_FIELDS)
    # Between consecutive rows a field's index usually increases by 0 or 1, so the deltas compress well.
    index_deltas = np.diff(np.reshape(value_indices, (-1, len(SHARED_FIELDS))), axis=0, prepend=0)
    return {
        "sharedBlockIndices": shared_values.find_block_indices(value_indices),
        "sharedFields": SHARED_FIELDS,
        "indexDeltas": index_deltas.ravel().tolist(),
        "perRunFields": PER_RUN_FIELDS,
        "perRunValues": per_run_values,
    }


def _compress_json(content: object) -> bytes:
    return zlib.compress(orjson.dumps(content), COMPRESSION_LEVEL)
