"""The CUDA attention backend for bfloat16, which concatenates the keys of many spans for one fused kernel.

The kernel is torch's variable-length flash attention. Flex attention is used for soft-capped scores, which
the flash kernel does not support.
"""

from collections.abc import Callable, Iterator
from functools import cache, cached_property, partial

import numpy as np
import torch
from torch import Tensor
from torch.nn.attention.flex_attention import BlockMask, flex_attention

from cale_bench.engine.attention.base import (
    AttentionParameters,
    PackedAttention,
    concatenate_tensors,
    round_up,
)
from cale_bench.engine.batch_planner import Span
from cale_bench.engine.devices.transfer import copy_to_device
from cale_bench.engine.model import Model

KEYS_PER_BATCH_TOKEN = 8  # limits the keys that are copied from the pool for one kernel call
# The block size of flex attention's block-sparse mask.
QUERY_BLOCK_SIZE = 32
KEY_BLOCK_SIZE = 64


def is_supported(model: Model, device: torch.device) -> bool:
    """Return whether `model` and `device` meet the requirements of the flash kernel."""
    return (
        device.type == "cuda"
        and model.dtype == torch.bfloat16
        and model.head_dim <= 256
        and model.head_dim % 8 == 0
        and torch.backends.cuda.is_flash_attention_available()
        and torch.cuda.get_device_capability(device) >= (8, 0)
    )


class VarlenAttention(PackedAttention):
    def plan_batches(self, spans: list[Span]) -> None:
        # Passing self.copy_to_device would create a reference cycle, which would keep a released pool
        # alive until the next garbage collection.
        copy_array = partial(copy_to_device, device=self.pool.kv_buffer.device)
        self.batches = [
            VarlenBatch(batch_spans, copy_array)
            for batch_spans in _split_into_batches(spans, KEYS_PER_BATCH_TOKEN * self.batch_tokens)
        ]

    def compute_attention(self, block: int, query: Tensor, parameters: AttentionParameters) -> Tensor:
        outputs = []
        for batch in self.batches:
            run_kernel = batch.run_flex_attention if parameters.softcap else batch.run_flash_attention
            # The gathered keys and values stay a temporary, so that only one batch's are in memory.
            outputs.append(
                run_kernel(
                    query[batch.rows], self.pool.kv_buffer.index_select(0, batch.slots[block]), parameters
                )
            )
        return concatenate_tensors(outputs)


class VarlenBatch:
    """Consecutive spans that are computed in one kernel call.

    The kernels take `query`, [tokens, heads, head_dim], and `kv`, [keys, 2, kv_heads, head_dim], which holds
    the contents of `slots` for one block.
    """

    def __init__(self, spans: list[Span], copy_array: Callable[[np.ndarray], Tensor]) -> None:
        self.copy_to_device = copy_array
        self.rows = slice(spans[0].row, spans[-1].row + spans[-1].length)
        lengths = np.array([(span.length, span.position + span.length) for span in spans], dtype=np.int32).T
        self.query_lengths, self.key_lengths = lengths
        self.max_query_length, self.max_key_length = lengths.max(1).tolist()
        # [2, spans + 1]: flash attention's cu_seqlens for the queries and for the keys.
        self.cumulative_lengths = np.ascontiguousarray(
            np.pad(lengths.cumsum(1, dtype=np.int32), ((0, 0), (1, 0)))
        )
        self.key_count = int(self.cumulative_lengths[1, -1])
        # Padding repeats a written slot, since an unwritten slot could hold NaN.
        padding = spans[0].slots[:, :1].repeat(_get_padding_length(self.key_count, KEY_BLOCK_SIZE), 1)
        self.slots = copy_array(np.concatenate([*(span.slots for span in spans), padding], 1))
        self._flex_indices: dict[int | None, list[Tensor]] = {}  # by sliding window

    @cached_property
    def device_cumulative_lengths(self) -> tuple[Tensor, ...]:
        return self.copy_to_device(self.cumulative_lengths).unbind()

    def run_flash_attention(self, query: Tensor, kv: Tensor, parameters: AttentionParameters) -> Tensor:
        keys, values = kv[: self.key_count].unbind(1)
        cumulative_query_lengths, cumulative_key_lengths = self.device_cumulative_lengths
        # Pass the sliding window only if a sequence exceeds it, since it disables the faster decode kernel.
        window_size_left = window_size_right = None
        if parameters.sliding_window and self.max_key_length > parameters.sliding_window:
            window_size_left = parameters.sliding_window - 1
            window_size_right = 0
        # `varlen_attn` wraps this operator, but supports grouped queries only in the latest torch releases.
        output: Tensor = torch.ops.aten._flash_attention_forward(
            query,
            keys,
            values,
            cumulative_query_lengths,
            cumulative_key_lengths,
            self.max_query_length,
            self.max_key_length,
            dropout_p=0.0,
            is_causal=True,  # a span's last query is aligned with its last key
            return_debug_mask=False,
            scale=parameters.scale,
            window_size_left=window_size_left,
            window_size_right=window_size_right,
        )[0]
        return output

    def run_flex_attention(self, query: Tensor, kv: Tensor, parameters: AttentionParameters) -> Tensor:
        sliding_window = parameters.sliding_window
        if sliding_window not in self._flex_indices:
            arrays = self._build_flex_indices(sliding_window)
            self._flex_indices[sliding_window] = [self.copy_to_device(array) for array in arrays]
        query_rows, unpad_indices, *mask_tensors = self._flex_indices[sliding_window]
        inputs = query.index_select(0, query_rows), kv, *mask_tensors
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        torch._dynamo.maybe_mark_dynamic(inputs[-1], 1)  # key_block_indices has two dynamic dimensions
        padded_output = _compile_softcapped_attention()(*inputs, parameters.scale, parameters.softcap)
        return padded_output.index_select(0, unpad_indices)

    def _build_flex_indices(self, sliding_window: int | None) -> list[np.ndarray]:
        """Pad each span to a multiple of QUERY_BLOCK_SIZE, so that all spans run in parallel on the GPU.

        Return these int32 arrays:
            query_rows, [padded queries]: the packed row of each padded query.
            unpad_indices, [tokens]: the padded query of each packed row.
            first_keys, last_keys, [padded queries]: the inclusive range of keys that each query attends to.
            key_block_counts, [query blocks]: the number of key blocks that each query block reads.
            key_block_indices, [query blocks, key blocks]: the indices of those key blocks.
        """
        query_offsets, key_offsets = self.cumulative_lengths
        padded_lengths = -(-self.query_lengths // QUERY_BLOCK_SIZE) * QUERY_BLOCK_SIZE
        padded_lengths[-1] += _get_padding_length(int(padded_lengths.sum()), QUERY_BLOCK_SIZE)
        span_indices = np.repeat(np.arange(len(padded_lengths)), padded_lengths)
        padded_starts = padded_lengths.cumsum() - padded_lengths
        padded_offsets = np.arange(len(span_indices)) - padded_starts[span_indices]
        offsets = np.minimum(padded_offsets, self.query_lengths[span_indices] - 1)  # repeats the last query
        query_rows = query_offsets[span_indices] + offsets
        unpad_indices = np.flatnonzero(padded_offsets == offsets)

        last_keys = (key_offsets[1:] - self.query_lengths)[span_indices] + offsets
        first_keys: np.ndarray = key_offsets[span_indices]
        if sliding_window:
            first_keys = np.maximum(first_keys, last_keys - sliding_window + 1)

        first_blocks = first_keys[::QUERY_BLOCK_SIZE] // KEY_BLOCK_SIZE
        last_blocks = last_keys[QUERY_BLOCK_SIZE - 1 :: QUERY_BLOCK_SIZE] // KEY_BLOCK_SIZE
        key_block_counts = last_blocks - first_blocks + 1
        block_offsets = np.arange(self.slots.shape[1] // KEY_BLOCK_SIZE)
        key_block_indices = np.minimum(first_blocks[:, None] + block_offsets, last_blocks[:, None])
        arrays = query_rows, unpad_indices, first_keys, last_keys, key_block_counts, key_block_indices
        return [array.astype(np.int32) for array in arrays]


def _compute_softcapped_attention(
    query: Tensor,
    kv: Tensor,
    first_keys: Tensor,
    last_keys: Tensor,
    key_block_counts: Tensor,
    key_block_indices: Tensor,
    scale: float,
    softcap: float,
) -> Tensor:
    """Run flex attention on padded queries. `VarlenBatch._build_flex_indices` describes the index tensors."""
    block_mask = BlockMask.from_kv_blocks(
        key_block_counts[None, None],
        key_block_indices[None, None],
        BLOCK_SIZE=(QUERY_BLOCK_SIZE, KEY_BLOCK_SIZE),
        mask_mod=lambda batch, head, row, key: (first_keys[row] <= key) & (key <= last_keys[row]),
        seq_lengths=(query.shape[0], kv.shape[0]),
        compute_q_blocks=False,  # only the backward pass needs them
    )
    output = flex_attention(
        query.transpose(0, 1)[None],
        kv[:, 0].transpose(0, 1)[None],
        kv[:, 1].transpose(0, 1)[None],
        score_mod=lambda score, batch, head, row, key: softcap * (score / softcap).tanh(),
        block_mask=block_mask,
        scale=scale,
        enable_gqa=True,
        kernel_options={
            "BLOCK_M": QUERY_BLOCK_SIZE,
            "BLOCK_N": KEY_BLOCK_SIZE,
            "num_stages": 1,
            "BACKEND": "TRITON",
        },
    )
    return output[0].transpose(0, 1)


@cache
def _compile_softcapped_attention() -> Callable[..., Tensor]:
    """Compile one kernel for all batch sizes. The caller marks the dimensions that vary as dynamic."""
    # Each GPU needs a separate compilation, and exceeding recompile_limit is an error with fullgraph=True.
    torch._dynamo.config.recompile_limit *= max(1, torch.cuda.device_count())
    return torch.compile(_compute_softcapped_attention, fullgraph=True, dynamic=False)


def _get_padding_length(length: int, block_size: int) -> int:
    """Return the padding that extends `length` to a multiple of `block_size`, and to at least two blocks.

    torch.compile would compile a separate kernel for a dimension of size 1.
    """
    return max(2 * block_size, round_up(length, block_size)) - length


def _split_into_batches(spans: list[Span], max_key_count: int) -> Iterator[list[Span]]:
    """Yield consecutive spans with at most `max_key_count` keys in total, or one span that has more.

    The trailing single-token spans start a new batch, since flash attention has a faster kernel for them.
    """
    decode_start = max((index + 1 for index, span in enumerate(spans) if span.length > 1), default=0)
    batch_start = 0
    batch_key_count = 0
    for index, span in enumerate(spans):
        span_key_count = max(span.position + span.length, KEY_BLOCK_SIZE)
        if index > 0 and (index == decode_start or batch_key_count + span_key_count > max_key_count):
            yield spans[batch_start:index]
            batch_start = index
            batch_key_count = 0
        batch_key_count += span_key_count
    yield spans[batch_start:]
