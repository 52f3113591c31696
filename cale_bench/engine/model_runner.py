"""The forward pass of one step, which computes all uncached tokens. Prefill and decode share this code."""

from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cale_bench.engine.activation_capture import ActivationRecorder, OutputBuffer
from cale_bench.engine.attention.base import PackedAttention, concatenate_tensors
from cale_bench.engine.batch_planner import Stage, plan_stage, split_into_stages
from cale_bench.engine.devices.transfer import copy_to_device, use_device
from cale_bench.engine.edits import Site
from cale_bench.engine.hooks import StageHooks
from cale_bench.engine.kv_cache import Indices, KVPool
from cale_bench.engine.model import Shard
from cale_bench.engine.sequence import SequenceState


class Kernels(NamedTuple):
    """The implementations that depend on the device."""

    run_block: Callable[..., Tensor]  # has the signature of `Model.run_block`
    attention_class: type[PackedAttention]


def run_forward_pass(
    pools: Mapping[Shard, KVPool],
    get_kernels: Callable[[Shard], Kernels],
    sequences: list[SequenceState],
    batch_tokens: int,
) -> None:
    """Compute the uncached tokens of `sequences`, which must all use one model, and set their `outputs`."""
    model = sequences[0].model
    for sequence in sequences:
        sequence.packed_rows = sequence.tokens[sequence.cached_length :]  # the rows of the embedding table
    recorder = ActivationRecorder(model, sequences)
    hidden: Tensor | None = None
    hooks: StageHooks | None = None
    final_hidden_states: list[Tensor] = []

    for shard in model.shards:
        pool = pools[shard]
        for levels in split_into_stages(sequences, shard):
            active_sequences = [sequence for sequence in sequences if sequence.end_level >= levels.stop]
            stage = plan_stage(active_sequences, levels, pool)
            hooks = StageHooks(stage, hooks, shard)
            recorder.enter_stage(levels)
            with use_device(shard.device):
                chunks = _run_stage(pool, get_kernels(shard), stage, hooks, recorder, hidden, batch_tokens)
                hidden = concatenate_tensors(list(chunks))

            ending_sequences = [sequence for sequence in sequences if sequence.end_level == levels.stop]
            if ending_sequences:
                rows = _assign_output_rows(ending_sequences, offset=sum(map(len, final_hidden_states)))
                indices = copy_to_device(rows, shard.device)
                final_hidden_states.append(hidden[indices].to(model.lm_head_device))

    buffer = OutputBuffer(torch.cat(final_hidden_states), model.compute_log_probabilities)
    for sequence in sequences:
        sequence.cached_length = len(sequence.tokens)
        sequence.outputs = [(buffer, sequence.packed_rows)]
    recorder.append_outputs()


def _assign_output_rows(sequences: list[SequenceState], offset: int) -> Indices:
    """Return the distinct packed rows at the output positions of `sequences`.

    Each sequence's `packed_rows` become indices into the output buffer, where those rows start at `offset`.
    """
    sequence_rows = [sequence.packed_rows[sequence.output_positions] for sequence in sequences]
    distinct_rows = np.unique(np.concatenate(sequence_rows))
    for sequence, rows in zip(sequences, sequence_rows, strict=True):
        sequence.packed_rows = offset + np.searchsorted(distinct_rows, rows)
    return distinct_rows


def _run_stage(
    pool: KVPool,
    kernels: Kernels,
    stage: Stage,
    hooks: StageHooks,
    recorder: ActivationRecorder,
    previous_hidden: Tensor | None,
    batch_tokens: int,
) -> Iterator[Tensor]:
    """Yield the stage's [rows, width] output in chunks of at most `batch_tokens` rows.

    `previous_hidden` is the output of the previous stage, or None in the first stage. A span is packed after
    the spans that it attends to, so their keys and values are already in the pool.
    """
    model = pool.model
    device = pool.shard.device
    if previous_hidden is not None:
        previous_hidden = previous_hidden.to(device)
    row_count = len(stage.source_rows)
    row_tensors = [
        copy_to_device(array, device) for array in (stage.source_rows, stage.positions, stage.uses_long_rope)
    ]
    for start in range(0, row_count, batch_tokens):
        chunk = range(start, min(start + batch_tokens, row_count))
        source_rows, positions, uses_long_rope = (tensor[chunk.start : chunk.stop] for tensor in row_tensors)
        if previous_hidden is None:
            hidden = model.embed_tokens(source_rows, positions)
        else:
            hidden = previous_hidden.index_select(0, source_rows)
        if stage.blocks:  # empty if the stage has only the level of a block's output
            attention = kernels.attention_class(stage, chunk, pool, batch_tokens)
            position_embeddings = model.rotary.compute_block_embeddings(hidden, positions, uses_long_rope)

        hooks.enter_chunk(chunk)
        for level in stage.levels:
            block, is_output_level = divmod(level - 1, 2)
            transforms = hooks.get_transforms(block)
            recorder.add_capture_hooks(transforms, block, level, chunk)
            transform_output = transforms.pop(Site.BLOCK_OUTPUT, None)
            if not is_output_level:
                hidden = kernels.run_block(
                    block, hidden, transforms, partial(attention, block), position_embeddings[block]
                )
            elif transform_output:
                hidden = transform_output(hidden)
        yield hidden
