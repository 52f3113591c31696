"""Capture of the activations that streams request as taps and summaries.

Capturing changes no value, so it does not prevent streams from sharing computation.
"""

from collections import defaultdict
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial

import numpy as np
import torch
from torch import Tensor

from cale_bench.engine.devices.transfer import copy_to_device
from cale_bench.engine.edits import Site, get_level
from cale_bench.engine.jobs import ViewFunction
from cale_bench.engine.kv_cache import Indices
from cale_bench.engine.model import ActivationTransform, Model
from cale_bench.engine.sequence import SequenceState

HookPoint = tuple[Site, int]  # a site and a block index


@dataclass(frozen=True, eq=False)
class OutputBuffer:
    """The [rows, ...] output of a forward pass, from which scoring functions get their arguments.

    `view` is applied to one batch of rows at a time, because its result can be [rows, vocabulary].
    """

    values: Tensor
    view: Callable[[Tensor], Tensor] | None = None


class ActivationRecorder:
    """Captures the taps and summaries of one forward pass of one model."""

    def __init__(self, model: Model, sequences: list[SequenceState]) -> None:
        self.model = model
        self.sequences = [
            sequence for sequence in sequences if sequence.stream.taps or sequence.stream.summary
        ]
        # A sequence's packed rows in the stage that contains the hook point.
        self.sequence_rows: dict[tuple[SequenceState, HookPoint], Indices] = {}
        self.requested_rows: dict[HookPoint, Indices] = {}  # distinct packed rows, in ascending order
        self.captured_chunks: dict[HookPoint, list[Tensor]] = defaultdict(list)  # one tensor per chunk

    def enter_stage(self, levels: range) -> None:
        """Select the rows to capture in `levels`. Call this after `plan_stage` has set `packed_rows`."""
        rows_by_point = defaultdict(list)
        for sequence in self.sequences:
            for point, needs_all_positions in self._list_capture_points(sequence):
                if get_level(*point) in levels:
                    rows = self.sequence_rows[sequence, point] = sequence.packed_rows
                    if not needs_all_positions:
                        rows = rows[sequence.output_positions]
                    rows_by_point[point].append(rows)
        for point, row_arrays in rows_by_point.items():
            self.requested_rows[point] = np.unique(np.concatenate(row_arrays))

    def add_capture_hooks(
        self, transforms: dict[Site, ActivationTransform], block: int, level: int, chunk: range
    ) -> None:
        """Wrap the entries of `transforms` in place, so that activations are captured after all edits."""
        if not self.requested_rows:
            return
        for site in Site:
            if (site, block) in self.requested_rows and get_level(site, block) == level:
                transforms[site] = partial(self._capture_rows, (site, block), chunk, transforms.get(site))

    def append_outputs(self) -> None:
        """Append each sequence's taps, and then its summary, to its `outputs`."""
        activations = {point: torch.cat(chunks) for point, chunks in self.captured_chunks.items()}
        self._append_taps(activations)
        self._append_summaries(activations)

    def _append_taps(self, activations: dict[HookPoint, Tensor]) -> None:
        """Put taps with the same site and view in one buffer, so that the view is one matrix product."""
        offsets: dict[tuple[Site, ViewFunction | None], dict[int, int]] = defaultdict(dict)
        for tap in dict.fromkeys(tap for sequence in self.sequences for tap in sequence.stream.taps):
            block_offsets = offsets[tap.site, tap.view]
            block_offsets[tap.block] = sum(len(activations[tap.site, block]) for block in block_offsets)

        buffers = {}
        for (site, view), block_offsets in offsets.items():
            values = torch.cat([activations[site, block] for block in block_offsets])
            buffers[site, view] = OutputBuffer(values, partial(view, self.model) if view else None)

        for sequence in self.sequences:
            for tap in sequence.stream.taps:
                indices = self._get_capture_indices(sequence, (tap.site, tap.block))
                rows = offsets[tap.site, tap.view][tap.block] + indices[sequence.output_positions]
                sequence.outputs.append((buffers[tap.site, tap.view], rows))

    def _append_summaries(self, activations: dict[HookPoint, Tensor]) -> None:
        sequences = [sequence for sequence in self.sequences if sequence.stream.summary]
        for row, sequence in enumerate(sequences):
            summary = self._compute_summary(sequence, activations)
            if row == 0:
                buffer = OutputBuffer(summary.new_empty(len(sequences), *summary.shape))
            # The sequence keeps a view of the buffer, so that its summary is stored only once.
            sequence.summary = buffer.values[row].copy_(summary)
            _, output_rows = sequence.outputs[0]
            sequence.outputs.append((buffer, np.full_like(output_rows, row)))

    def _list_capture_points(self, sequence: SequenceState) -> list[tuple[HookPoint, bool]]:
        """Return each hook point, and whether it needs all positions or only the output positions."""
        points = [((tap.site, tap.block), False) for tap in sequence.stream.taps]
        if sequence.stream.summary and sequence.summary is None:
            points.append(((Site.BLOCK_OUTPUT, sequence.stream.summary.block), True))
        return points

    def _capture_rows(
        self, point: HookPoint, chunk: range, transform: ActivationTransform | None, activation: Tensor
    ) -> Tensor:
        if transform:
            activation = transform(activation)
        start, stop = np.searchsorted(self.requested_rows[point], (chunk.start, chunk.stop))
        rows = copy_to_device(self.requested_rows[point][start:stop] - chunk.start, activation.device)
        self.captured_chunks[point].append(activation[rows].to(self.model.lm_head_device))
        return activation

    def _compute_summary(self, sequence: SequenceState, activations: dict[HookPoint, Tensor]) -> Tensor:
        """Return the sequence's summary, which is computed in its first step and reused afterwards."""
        assert sequence.stream.summary
        if sequence.summary is None:
            point = Site.BLOCK_OUTPUT, sequence.stream.summary.block
            indices = copy_to_device(self._get_capture_indices(sequence, point), self.model.lm_head_device)
            sequence.summary_inputs.append(activations[point][indices])
            hidden = torch.cat(sequence.summary_inputs)[: sequence.summary_length]
            sequence.summary = sequence.stream.summary.make(self.model, hidden)
        return sequence.summary

    def _get_capture_indices(self, sequence: SequenceState, point: HookPoint) -> Indices:
        """Map the sequence's packed rows to indices into the activations captured at `point`."""
        return np.searchsorted(self.requested_rows[point], self.sequence_rows[sequence, point])
