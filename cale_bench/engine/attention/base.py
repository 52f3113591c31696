"""The interface of the attention backends: causal attention of packed tokens over a KV pool."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from cale_bench.engine.batch_planner import Span, Stage
from cale_bench.engine.devices.transfer import copy_to_device
from cale_bench.engine.kv_cache import KVPool


class AttentionParameters(NamedTuple):
    """The parameters with which a block converts query-key products to attention scores."""

    scale: float
    sliding_window: int | None
    softcap: float | None


class PackedAttention(ABC):
    """Attention for one chunk of packed rows. It is planned once, and called by each block of the stage."""

    def __init__(self, stage: Stage, chunk: range, pool: KVPool, batch_tokens: int) -> None:
        self.pool = pool
        self.first_block = stage.blocks.start
        self.batch_tokens = batch_tokens
        spans = list(_clip_spans(stage.spans, chunk))
        write_slots = np.concatenate([span.slots[:, span.position :] for span in spans], 1, dtype=np.int64)
        self.write_slots = self.copy_to_device(write_slots)  # [blocks, tokens]
        self.plan_batches(spans)

    def __call__(
        self,
        block: int,
        query: Tensor,  # [tokens, heads, head_dim]
        key: Tensor,  # [tokens, kv_heads, head_dim]
        value: Tensor,
        scale: float,
        sliding_window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """Write `key` and `value` to the pool, and return the [tokens, heads, head_dim] attention output."""
        block_offset = block - self.first_block
        self.pool.kv_buffer.index_copy_(0, self.write_slots[block_offset], torch.stack([key, value], 1))
        parameters = AttentionParameters(scale, sliding_window, softcap)
        return self.compute_attention(block_offset, query, parameters)

    @abstractmethod
    def plan_batches(self, spans: list[Span]) -> None:
        """Build the index tensors for `spans`, whose rows are relative to the start of the chunk."""

    @abstractmethod
    def compute_attention(self, block: int, query: Tensor, parameters: AttentionParameters) -> Tensor:
        """Attend over the pool, which already has the chunk's keys. `block` is relative to the stage."""

    def copy_to_device(self, array: np.ndarray) -> Tensor:
        return copy_to_device(array, self.pool.kv_buffer.device)


def round_up(number: int, multiple: int) -> int:
    return -(-number // multiple) * multiple


def concatenate_tensors(tensors: list[Tensor], dim: int = 0) -> Tensor:
    """Concatenate like `torch.cat`, but return a single tensor without copying it."""
    return tensors[0] if len(tensors) == 1 else torch.cat(tensors, dim)


def _clip_spans(spans: list[Span], chunk: range) -> Iterator[Span]:
    """Yield the parts of `spans` within `chunk`, with rows relative to `chunk.start`."""
    for span in spans:
        start = max(span.row, chunk.start)
        stop = min(span.row + span.length, chunk.stop)
        if start < stop:
            yield span.slice_tokens(start - span.row, stop - start, row=start - chunk.start)
