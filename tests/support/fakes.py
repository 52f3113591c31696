"""Slow CPU implementations of CUDA graphs and fused kernels, so that their callers are tested everywhere."""

from contextlib import contextmanager
from itertools import pairwise

import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves


class FakeCudaGraph(TorchDispatchMode):
    """Like a CUDA graph, replays the captured operations on the same tensors and runs no Python code."""

    def __init__(self):
        super().__init__()
        self.operations = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        result = operation(*args, **kwargs)
        self.operations.append((operation, args, kwargs, result))
        return result

    def replay(self):
        for operation, args, kwargs, captured_result in self.operations:
            new_tensors = tree_leaves(operation(*args, **kwargs))
            for captured_tensor, new_tensor in zip(tree_leaves(captured_result), new_tensors, strict=True):
                if captured_tensor.data_ptr() != new_tensor.data_ptr():
                    captured_tensor.copy_(new_tensor)


class FakeGraphCapturer:
    @contextmanager
    def use_capture_stream(self):
        yield

    def begin_capture(self):
        self.graph = FakeCudaGraph().__enter__()

    def end_capture(self):
        self.graph.__exit__(None, None, None)
        return self.graph.replay


def fake_flash_attention(
    query, key, value, query_offsets, key_offsets, max_query_length, max_key_length, **options
):
    """Implement FlashAttention 2's variable-length kernel, and assert its preconditions."""
    assert query_offsets.dtype == key_offsets.dtype == torch.int32
    assert (query_offsets[-1], key_offsets[-1]) == (len(query), len(key))
    assert (query_offsets.diff().max(), key_offsets.diff().max()) == (max_query_length, max_key_length)
    assert options["is_causal"]
    outputs = []
    for query_range, key_range in zip(pairwise(query_offsets), pairwise(key_offsets), strict=True):
        q = query[slice(*query_range)]
        k = key[slice(*key_range)]
        v = value[slice(*key_range)]
        diagonal = len(k) - len(q)  # the last query is aligned with the last key
        is_visible = torch.ones(len(q), len(k), dtype=torch.bool).tril(diagonal)
        if options["window_size_left"] is not None:
            is_visible = is_visible.triu(diagonal - options["window_size_left"])
        q, k, v = (tensor.transpose(0, 1) for tensor in (q, k, v))
        output = torch.nn.functional.scaled_dot_product_attention(
            q, k, v, is_visible, scale=options["scale"], enable_gqa=True
        )
        outputs.append(output.transpose(0, 1))
    return [torch.cat(outputs)]


def fake_flex_attention(query, key, value, score_mod, block_mask, scale, enable_gqa, kernel_options):
    """Implement compiled flex attention, which skips unlisted key blocks. Eager mode reads them all."""
    query_indices = torch.arange(query.shape[2])[:, None]
    key_indices = torch.arange(key.shape[2])
    query_block_size, key_block_size = block_mask.BLOCK_SIZE
    listed_blocks = block_mask.to_dense()[0, 0].bool()
    is_listed = listed_blocks[query_indices // query_block_size, key_indices // key_block_size]
    is_visible = is_listed & block_mask.mask_mod(0, 0, query_indices, key_indices)
    group_size = query.shape[1] // key.shape[1]
    key = key.repeat_interleave(group_size, 1)
    value = value.repeat_interleave(group_size, 1)
    scores = score_mod(query @ key.mT * scale, 0, 0, query_indices, key_indices)
    return scores.masked_fill(~is_visible, -torch.inf).softmax(-1) @ value
