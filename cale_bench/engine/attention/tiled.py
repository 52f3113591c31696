"""The portable attention backend: batched matrix products over padded tiles of queries.

It runs on any device and in any dtype.
"""

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from cale_bench.engine.attention.base import (
    AttentionParameters,
    PackedAttention,
    concatenate_tensors,
    round_up,
)
from cale_bench.engine.batch_planner import Span
from cale_bench.engine.kv_cache import Indices
from cale_bench.engine.layers.optimized import needs_upcast
from cale_bench.engine.sequence import get_common_prefix_length

# oneDNN compiles a kernel for each shape, so query and key counts are padded to multiples of these.
QUERY_ALIGNMENT = 16
KEY_ALIGNMENT = 32
# Limits the keys and scores of a bucket. At the CPU's default batch_tokens that is 8 MB, which fits in cache.
BYTES_PER_BATCH_TOKEN = 8192
# A shared prefix is gathered once for all its tiles if it has this many keys and that saves this many bytes.
MIN_SHARED_PREFIX_LENGTH = 64
MIN_SAVED_BYTES = 2**21


@dataclass
class TileBucket:
    """Tiles of similar shape, which are computed in one batched matrix product."""

    query_rows: Tensor  # [tiles, queries]
    query_positions: Tensor  # [tiles, queries]
    slots: list[Tensor]  # [blocks, 1, keys] for the shared prefix, if any, then [blocks, tiles, keys]
    _masks: dict[int | None, list[Tensor]] = field(default_factory=dict)  # by sliding window

    def get_masks(self, sliding_window: int | None, group_size: int, dtype: torch.dtype) -> list[Tensor]:
        """Return an additive [tiles, group_size * queries, keys] mask for each element of `slots`.

        Padding keys come after every query position, so the causal mask covers them too.
        """
        if sliding_window not in self._masks:
            key_counts = [slots.shape[-1] for slots in self.slots]
            key_positions = torch.arange(sum(key_counts), device=self.query_rows.device)
            query_positions = self.query_positions.repeat(1, group_size)[..., None]
            is_masked = key_positions > query_positions
            if sliding_window is not None:
                is_masked |= key_positions <= query_positions - sliding_window
            mask = torch.zeros_like(is_masked, dtype=dtype).masked_fill_(is_masked, -torch.inf)
            self._masks[sliding_window] = list(mask.split(key_counts, -1))
        return self._masks[sliding_window]


class TiledAttention(PackedAttention):
    def plan_batches(self, spans: list[Span]) -> None:
        tile_size = max(1, self.batch_tokens // 8)  # small, so that early queries skip the later keys
        tiles = [
            span.slice_tokens(offset, min(tile_size, span.length - offset), row=span.row + offset)
            for span in spans
            for offset in range(0, span.length, tile_size)
        ]
        self.buckets = []
        # For each packed row, its index among the padded queries of all buckets.
        unpad_indices = np.empty(sum(span.length for span in spans), dtype=np.int64)
        padded_row = 0
        for prefix_length, prefix_tiles in self._group_by_shared_prefix(tiles):
            for bucket_tiles in self._group_by_shape(prefix_tiles, prefix_length):
                bucket = self._build_bucket(bucket_tiles, prefix_length)
                self.buckets.append(bucket)
                for tile in bucket_tiles:
                    padded_rows = np.arange(padded_row, padded_row + tile.length)
                    unpad_indices[tile.row : tile.row + tile.length] = padded_rows
                    padded_row += bucket.query_rows.shape[1]
        self.unpad_indices = self.copy_to_device(unpad_indices)

    def compute_attention(self, block: int, query: Tensor, parameters: AttentionParameters) -> Tensor:
        _, heads, head_dim = query.shape
        kv_heads = self.pool.kv_buffer.shape[2]
        group_size = heads // kv_heads
        bucket_sizes = [bucket.query_rows.numel() for bucket in self.buckets]
        padded_output = query.new_empty(sum(bucket_sizes), heads, head_dim)
        if needs_upcast(query.device, query.dtype):
            query = query.float()
        for bucket, bucket_output in zip(self.buckets, padded_output.split(bucket_sizes), strict=True):
            tile_count, query_count = bucket.query_rows.shape
            # The query heads of a group become additional queries, so that their keys are not repeated.
            shape = tile_count, query_count, kv_heads, group_size, head_dim
            permutation = 2, 0, 3, 1, 4  # to [kv_heads, tiles, group_size, queries, head_dim]
            grouped_query = (
                query.index_select(0, bucket.query_rows.flatten()).view(shape).permute(permutation)
            )
            output = _compute_tile_attention(
                grouped_query.contiguous().flatten(2, 3),
                [self._gather_keys_and_values(slots[block]).to(query.dtype) for slots in bucket.slots],
                bucket.get_masks(parameters.sliding_window, group_size, query.dtype),
                parameters,
            )
            bucket_output.view(shape).permute(permutation).copy_(output.view(grouped_query.shape))
        return padded_output.index_select(0, self.unpad_indices)

    def _gather_keys_and_values(self, slots: Tensor) -> Tensor:
        """Return the keys and values in `slots`, [tiles, keys], as [2, kv_heads * tiles, keys, head_dim]."""
        _, _, kv_heads, head_dim = self.pool.kv_buffer.shape
        # Gather each head's vector separately. Gathering entire slots would need a second copy to permute.
        offsets = torch.arange(2 * kv_heads, device=slots.device)[:, None]
        vector_indices = offsets.add(slots.flatten(), alpha=len(offsets)).flatten()
        vectors = self.pool.kv_buffer.view(-1, head_dim).index_select(0, vector_indices)
        return vectors.view(2, -1, slots.shape[1], head_dim)

    def _group_by_shared_prefix(self, tiles: list[Span]) -> Iterator[tuple[int, list[Span]]]:
        """Yield (prefix length, tiles) for each shared prefix, such as few-shot examples.

        The last group has prefix length 0, and holds all other tiles.
        """
        candidate_groups: dict[int, list[Span]] = defaultdict(list)
        other_tiles: list[Span] = []
        for tile in tiles:
            if tile.position < MIN_SHARED_PREFIX_LENGTH:
                other_tiles.append(tile)
            else:
                # Tiles that share a slot also have the same keys at earlier positions and in lower blocks.
                candidate_groups[int(tile.slots[-1, MIN_SHARED_PREFIX_LENGTH - 1])].append(tile)
        for group in candidate_groups.values():
            prefix_slots: Indices = group[0].slots[-1, : group[0].position]
            for tile in group[1:]:
                common_length = get_common_prefix_length(prefix_slots, tile.slots[-1, : tile.position])
                prefix_slots = prefix_slots[:common_length]
            prefix_length = len(prefix_slots) // KEY_ALIGNMENT * KEY_ALIGNMENT
            saved_bytes = prefix_length * (len(group) - 1) * self.pool.slot_bytes
            if saved_bytes > MIN_SAVED_BYTES:
                yield prefix_length, group
            else:
                other_tiles += group
        yield 0, other_tiles

    def _group_by_shape(self, tiles: list[Span], prefix_length: int) -> Iterator[list[Span]]:
        """Yield groups of tiles that need little padding. Each is in ascending order of key count."""
        bytes_per_score = self.pool.model.heads * self.pool.kv_buffer.element_size()
        group: list[Span] = []
        for tile in sorted(tiles, key=_get_padded_shape):
            query_count, key_count = _get_padded_shape(tile)
            if group:
                group_query_count, min_key_count = _get_padded_shape(group[0])
                kv_bytes = (key_count - prefix_length) * self.pool.slot_bytes
                tile_bytes = kv_bytes + query_count * key_count * bytes_per_score
                if (
                    query_count != group_query_count
                    or key_count > 1.25 * min_key_count + KEY_ALIGNMENT
                    or tile_bytes * (len(group) + 1) > BYTES_PER_BATCH_TOKEN * self.batch_tokens
                ):
                    yield group
                    group = []
            group.append(tile)
        if group:
            yield group

    def _build_bucket(self, tiles: list[Span], prefix_length: int) -> TileBucket:
        query_count, key_count = _get_padded_shape(tiles[-1])
        block_count = len(tiles[0].slots)
        suffix_slots = np.empty((block_count, len(tiles), key_count - prefix_length), dtype=np.int32)
        for index, tile in enumerate(tiles):
            suffix_length = tile.slots.shape[1] - prefix_length
            suffix_slots[:, index, :suffix_length] = tile.slots[:, prefix_length:]
            # Padding repeats a written slot, since an unwritten slot could hold NaN.
            suffix_slots[:, index, suffix_length:] = tile.slots[:, :1]
        slot_arrays: list[Indices] = [suffix_slots]
        if prefix_length:
            slot_arrays.insert(0, tiles[0].slots[:, None, :prefix_length].copy())

        tile_fields = np.array([(tile.row, tile.position, tile.length) for tile in tiles])
        rows, positions, lengths = tile_fields.T[:, :, None]  # each [tiles, 1]
        offsets = np.minimum(np.arange(query_count), lengths - 1)  # padding repeats a tile's last query
        return TileBucket(
            query_rows=self.copy_to_device(rows + offsets),
            query_positions=self.copy_to_device(positions + offsets),
            slots=[self.copy_to_device(slots) for slots in slot_arrays],
        )


def _get_padded_shape(tile: Span) -> tuple[int, int]:
    """Return the query count and the key count of `tile` after padding."""
    query_count = 1 if tile.length == 1 else round_up(tile.length, QUERY_ALIGNMENT)
    return query_count, round_up(tile.position + tile.length, KEY_ALIGNMENT)


def _compute_tile_attention(
    query: Tensor, kv_segments: list[Tensor], masks: list[Tensor], parameters: AttentionParameters
) -> Tensor:
    """Return the attention output for `query`. Both are [kv_heads, tiles, queries, head_dim].

    `kv_segments` has the keys and values of the shared prefix, if any, and then those of each tile, as
    `_gather_keys_and_values` returns them. `masks` has one mask per segment.
    """
    scale, _, softcap = parameters

    def match_batch_size(tensor: Tensor, operand: Tensor) -> Tensor:
        """Reshape `tensor` for a product with `operand`. For a shared prefix, this merges all tiles."""
        return tensor.reshape(len(operand), -1, tensor.shape[-1])

    def compute_segment_scores(keys: Tensor, mask: Tensor, offset: Tensor) -> Tensor:
        scores = mask - offset
        if softcap is None:
            match_batch_size(scores, keys).baddbmm_(match_batch_size(query, keys), keys.mT, alpha=scale)
            return scores
        products = (match_batch_size(query, keys).float() @ keys.float().mT).view(scores.shape)
        return products.mul_(scale / softcap).tanh_().mul_(softcap).add_(scores)

    def compute_scores(offset: Tensor) -> Tensor:
        """Return the masked scores for all segments, minus `offset`."""
        segment_scores = [
            compute_segment_scores(segment[0], mask, offset)
            for segment, mask in zip(kv_segments, masks, strict=True)
        ]
        return concatenate_tensors(segment_scores, -1)

    scores = compute_scores(query.new_zeros(*query.shape[:-1], 1))
    if scores.dtype != torch.float32:
        # baddbmm rounds only after its addition. With each row's maximum subtracted, the scores that have
        # significant weight are near zero, where bfloat16 has enough resolution.
        scores = compute_scores(scores.amax(-1, keepdim=True))
    weights = scores.softmax(-1).to(query.dtype).split([mask.shape[-1] for mask in masks], -1)
    first_values = kv_segments[0][1]
    output = match_batch_size(weights[0], first_values) @ first_values
    for segment_weights, (_, values) in zip(weights[1:], kv_segments[1:], strict=True):
        match_batch_size(output, values).baddbmm_(match_batch_size(segment_weights, values), values)
    return output.view(query.shape)
