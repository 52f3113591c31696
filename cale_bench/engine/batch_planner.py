"""Deduplication of the work in one step.

All sharing is planned here: the blocks below an edit, common prefixes, and identical streams.
"""

from collections import defaultdict
from dataclasses import dataclass
from graphlib import TopologicalSorter
from itertools import pairwise

import numpy as np
from numpy.typing import NDArray

from cale_bench.engine.edits import Edit
from cale_bench.engine.kv_cache import Indices, KVPool
from cale_bench.engine.model import Shard
from cale_bench.engine.sequence import PositionedEdits, SequenceState, get_shareable_prefix_length

# The cached length, the edits and the token ids. Sequences with equal keys have equal activations.
SequenceKey = tuple[int, PositionedEdits, bytes]


@dataclass(frozen=True, slots=True)
class Span:
    """Consecutive tokens that are computed once for all sequences that share them."""

    row: int  # index of the first token in the packed tensor
    position: int  # position of the first token in the sequence
    length: int
    slots: Indices  # [blocks, position + length]: the KV slots that the tokens attend to

    def slice_tokens(self, offset: int, length: int, row: int) -> "Span":
        """Return the span of `length` tokens that starts `offset` tokens into this one, packed at `row`."""
        position = self.position + offset
        return Span(row, position, length, self.slots[:, : position + length])


@dataclass(frozen=True)
class Stage:
    """A range of levels on one shard within which no sequence forks or ends, and its packed tokens."""

    levels: range  # see `edits.get_level`
    spans: list[Span]
    # These three arrays have one element per packed row.
    source_rows: Indices  # the row in the previous stage, or the token id in the first stage
    positions: Indices
    uses_long_rope: NDArray[np.bool_]
    edited_rows: dict[Edit, Indices]  # ascending packed rows, with the edits in application order

    @property
    def blocks(self) -> range:
        return get_block_range(self.levels)


def get_block_range(levels: range) -> range:
    return range(levels.start // 2, levels.stop // 2)


def split_into_stages(sequences: list[SequenceState], shard: Shard) -> list[range]:
    """Split the levels of `shard` wherever an edit starts or a sequence ends.

    A shard's levels include its last block's output. The first shard's also include the embedding.
    """
    end_levels = {sequence.end_level for sequence in sequences}
    fork_levels = {
        edit.levels[0]
        for sequence in sequences
        for edit, _ in sequence.edits
        if edit.levels[0] < sequence.end_level
    }
    start_level = 2 * shard.blocks.start + 1 if shard.blocks.start else 0
    stop_level = min(2 * shard.blocks.stop + 1, max(end_levels))
    candidates = {start_level, stop_level} | end_levels | fork_levels
    boundaries = sorted(level for level in candidates if start_level <= level <= stop_level)
    return [range(start, stop) for start, stop in pairwise(boundaries)]


def plan_stage(sequences: list[SequenceState], levels: range, pool: KVPool) -> Stage:
    """Return the tokens to compute in `levels`, and set each sequence's `slots` and `packed_rows`.

    Identical sequences are merged. The others are sorted, which makes each adjacent to the sequence with
    which it shares the longest prefix. Only the tokens after that prefix become a span.
    """
    block_range = get_block_range(levels)
    blocks = slice(block_range.start, block_range.stop)
    block_count = len(block_range)
    spans: list[Span] = []
    span_source_rows: list[Indices] = []
    span_positions: list[Indices] = []
    span_uses_long_rope: list[bool] = []
    rows_by_edit: dict[Edit, list[Indices]] = defaultdict(list)
    previous: SequenceState | None = None
    previous_edits: PositionedEdits = ()
    row_count = 0

    for edits, group in _group_identical_sequences(sequences, levels.stop):
        sequence = group[0]
        cached_length = sequence.cached_length
        end = len(sequence.tokens)

        # The positions from `cached_length` to `start` are shared with the previous sequence.
        start = cached_length
        shared_rows = sequence.packed_rows[:0]
        if (
            previous is not None
            and previous.cached_length == cached_length
            and previous.uses_long_rope == sequence.uses_long_rope
        ):
            prefix_length = get_shareable_prefix_length(
                sequence.tokens, edits, previous.tokens, previous_edits
            )
            start = max(cached_length, prefix_length)
            shared_rows = previous.packed_rows[: start - cached_length]
            sequence.slots[blocks, cached_length:start] = previous.slots[blocks, cached_length:start]

        # The positions from `start` to `end` are computed.
        length = end - start
        new_rows = np.arange(row_count, row_count + length)
        if length:
            new_slots = pool.allocate_slots(block_count * length)
            sequence.slots[blocks, start:end] = new_slots.reshape(block_count, length)
            spans.append(Span(row_count, start, length, sequence.slots[blocks, :end]))
            span_source_rows.append(sequence.packed_rows[start - cached_length :])
            span_positions.append(np.arange(start, end))
            span_uses_long_rope.append(sequence.uses_long_rope)
            for edit, edit_start in edits:
                rows_by_edit[edit].append(new_rows[max(0, edit_start - start) :])
        sequence.packed_rows = np.concatenate([shared_rows, new_rows])

        for duplicate in group[1:]:
            duplicate.packed_rows = sequence.packed_rows
            duplicate.slots[blocks, cached_length:end] = sequence.slots[blocks, cached_length:end]
        previous = sequence
        previous_edits = edits
        row_count += length

    edit_order = _sort_edits_topologically(sequences)
    return Stage(
        levels=levels,
        spans=spans,
        source_rows=np.concatenate(span_source_rows),
        positions=np.concatenate(span_positions),
        uses_long_rope=np.repeat(span_uses_long_rope, [span.length for span in spans]),
        edited_rows={edit: np.concatenate(rows_by_edit[edit]) for edit in edit_order if edit in rows_by_edit},
    )


def _group_identical_sequences(
    sequences: list[SequenceState], stop_level: int
) -> list[tuple[PositionedEdits, list[SequenceState]]]:
    """Group the sequences that are identical below `stop_level`. Groups with common prefixes are adjacent."""
    groups: dict[SequenceKey, list[SequenceState]] = defaultdict(list)
    for sequence in sequences:
        edits = sequence.get_edits_below(stop_level)
        groups[sequence.cached_length, edits, sequence.tokens.tobytes()].append(sequence)
    edit_ranks: dict[PositionedEdits, int] = {}

    def get_sort_key(key: SequenceKey) -> tuple[int, bool, int, bytes]:
        cached_length, edits, tokens = key
        # An edit that starts after position 0 is ignored, since unedited sequences can share its prefix.
        initial_edits = tuple((edit, start) for edit, start in edits if start == 0)
        edit_rank = edit_ranks.setdefault(initial_edits, len(edit_ranks))
        return cached_length, groups[key][0].uses_long_rope, edit_rank, tokens

    return [(key[1], groups[key]) for key in sorted(groups, key=get_sort_key)]


def _sort_edits_topologically(sequences: list[SequenceState]) -> list[Edit]:
    """Return all edits in an order that is consistent with the order in every stream."""
    sorter: TopologicalSorter[Edit] = TopologicalSorter()
    for edits in dict.fromkeys(sequence.stream.edits for sequence in sequences):
        for index, edit in enumerate(edits):
            sorter.add(edit, *edits[:index])
    return list(sorter.static_order())
