"""The state of a running stream, and the length of the prefix that two sequences can share."""

from typing import TYPE_CHECKING

import numpy as np
from torch import Tensor

from cale_bench.engine.edits import Edit, Site, get_level
from cale_bench.engine.jobs import Job, Stream
from cale_bench.engine.kv_cache import Indices
from cale_bench.engine.model import Model, Shard
from cale_bench.utils.errors import BenchError

if TYPE_CHECKING:
    from cale_bench.engine.activation_capture import OutputBuffer

# Edits in application order, each with the non-negative position at which it starts.
PositionedEdits = tuple[tuple[Edit, int], ...]


def count_blocks(edits: tuple[Edit, ...], model_depth: int) -> tuple[int, int]:
    """Return the number of blocks that a stream with `edits` runs, and how many precede its first hook."""
    depth = min((edit.exit + 1 for edit in edits if edit.exit is not None), default=model_depth)
    unedited_depth = min([depth, *(edit.levels[0] // 2 for edit in edits if edit.hooks)])
    return depth, unedited_depth


class SequenceState:
    """The tokens, KV slots and outputs of one stream of a running job."""

    def __init__(self, stream: Stream, job: Job, default_model: Model) -> None:
        self.stream = stream
        self.model = stream.model or default_model
        self.depth, _ = count_blocks(stream.edits, self.model.depth)
        validate_edit_blocks(stream.edits, self.model.depth)
        prompt_length = len(stream.prompt)
        self.edits: PositionedEdits = tuple(
            (edit, edit.start if edit.start >= 0 else max(0, prompt_length + edit.start))
            for edit in stream.edits
            if edit.hooks
        )
        self.end_level = self._compute_end_level()  # the first level that is not run

        max_length = job.get_max_length(stream)
        # A preempted job already has generated tokens.
        tokens = stream.prompt + (job.continuation or tuple(job.tokens))
        self.tokens: Indices = np.array(tokens[:max_length], dtype=np.int32)
        # Sequences that differ in this share nothing.
        self.uses_long_rope = self.model.rotary.uses_long_rope_factors(len(self.tokens))
        self.cached_length = 0  # the number of leading positions whose keys and values are in the pool
        self.slots: Indices = np.empty((self.depth, max_length), dtype=np.int32)

        # The positions that go to the LM head. They exclude a last token that is run only for a summary.
        output_count = len(job.continuation) or 1
        runs_last_token = max_length == prompt_length + job.max_new_tokens
        self.output_positions = (
            slice(-output_count - 1, -1) if runs_last_token else slice(-output_count, None)
        )
        # During a step: the row of each uncached position in the packed tensor.
        self.packed_rows: Indices = self.tokens
        # After a step: the buffer and rows of each argument that it passes to the scoring function.
        self.outputs: list[tuple[OutputBuffer, Indices]] = []

        # The summary's input, as [positions, width] chunks that other sequences may share.
        self.summary_inputs: list[Tensor] = []
        self.summary_length = max_length if runs_last_token else prompt_length  # in positions
        self.summary: Tensor | None = None

    def _compute_end_level(self) -> int:
        """Return the first level that is not run. The last output level runs only if captured or edited."""
        output_level = get_level(Site.BLOCK_OUTPUT, self.depth - 1)
        captured_levels = [get_level(tap.site, tap.block) for tap in self.stream.taps]
        if self.stream.summary:
            captured_levels.append(get_level(Site.BLOCK_OUTPUT, self.stream.summary.block))
        if not all(0 <= level <= output_level for level in captured_levels):
            raise ValueError(f"a tap or summary reads a block outside its stream's range 0-{self.depth - 1}")
        if output_level in captured_levels or any(output_level in edit.levels for edit, _ in self.edits):
            return output_level + 1
        return output_level

    @property
    def has_stale_cache(self) -> bool:
        """Whether the sequence has crossed LongRoPE's length limit, which invalidates all its keys."""
        return self.model.rotary.uses_long_rope_factors(len(self.tokens)) != self.uses_long_rope

    def get_cached_slots(self, shard: Shard) -> Indices:
        """Return the [blocks, cached_length] slots in the pool of `shard`."""
        return self.slots[shard.blocks.start : shard.blocks.stop, : self.cached_length]

    def get_edits_below(self, level: int) -> PositionedEdits:
        """Return the edits whose first hook is below `level`."""
        return tuple((edit, start) for edit, start in self.edits if edit.levels[0] < level)

    def get_cached_prefix_length(self, source: "SequenceState") -> int:
        """Return the number of leading positions that this sequence can reuse from `source`.

        The last prompt token is excluded, because the LM head needs its hidden state.
        """
        if self.uses_long_rope != source.uses_long_rope:
            return 0
        length = get_shareable_prefix_length(self.tokens, self.edits, source.tokens, source.edits)
        if self.stream.summary:
            length = min(length, sum(map(len, source.summary_inputs)))
        return min(length, source.cached_length, len(self.stream.prompt) - 1)

    def reuse_prefix(self, source: "SequenceState", length: int) -> None:
        """Reference the KV slots and summary inputs of the first `length` positions of `source`."""
        self.cached_length = length
        self.slots[:, :length] = source.slots[:, :length]
        remaining_length = length
        for chunk in source.summary_inputs:
            if remaining_length > 0:
                self.summary_inputs.append(chunk[:remaining_length])
            remaining_length -= len(chunk)

    def append_token(self, token: int) -> None:
        self.tokens = np.append(self.tokens, np.int32(token))


def get_shareable_prefix_length(
    tokens: Indices, edits: PositionedEdits, other_tokens: Indices, other_edits: PositionedEdits
) -> int:
    """Return the number of leading positions with the same tokens and the same active edits."""
    length = min(len(tokens), len(other_tokens))
    if edits != other_edits:
        for _, position in edits + other_edits:
            if _get_active_edits(edits, position) != _get_active_edits(other_edits, position):
                length = min(length, position)
    return get_common_prefix_length(tokens[:length], other_tokens)


def get_common_prefix_length(tokens: Indices, other_tokens: Indices) -> int:
    length = min(len(tokens), len(other_tokens))
    mismatches = (tokens[:length] != other_tokens[:length]).nonzero()[0]
    return int(mismatches[0]) if len(mismatches) else length


def _get_active_edits(edits: PositionedEdits, position: int) -> list[Edit]:
    return [edit for edit, start in edits if start <= position]


def validate_edit_blocks(edits: tuple[Edit, ...], model_depth: int) -> None:
    """Raise BenchError if a hook or an exit refers to a block that the model does not have."""
    for edit in edits:
        are_hooks_valid = not edit.hooks or (edit.levels[0] >= 0 and edit.levels[-1] <= 2 * model_depth)
        if not are_hooks_valid or not 0 <= (edit.exit or 0) < model_depth:
            raise BenchError(
                f"an edit refers to a block outside this model's 0-{model_depth - 1}. "
                "Check the block indices in Edit.hooks and Edit.exit."
            )
