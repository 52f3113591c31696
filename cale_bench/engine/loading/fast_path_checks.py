"""Load-time verification of each CUDA fast path against the portable path that it replaces.

Both paths get the same inputs at every block, so rounding does not accumulate and the tolerances are tight.
"""

import logging
import random
from collections.abc import Callable
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from cale_bench.engine import engine as engine_module
from cale_bench.engine.attention import varlen as varlen_attention
from cale_bench.engine.attention.base import AttentionParameters
from cale_bench.engine.attention.tiled import TiledAttention
from cale_bench.engine.edits import Edit, Site
from cale_bench.engine.jobs import Job, Stream
from cale_bench.engine.layers.lm_head import LMHead
from cale_bench.engine.layers.optimized import CudaLMHead
from cale_bench.engine.model import FastPath, Model, Shard
from cale_bench.engine.model_runner import Kernels
from cale_bench.utils.errors import summarize_error

# The prompts share a prefix, and the longest spans several tiles of a fused kernel.
PROMPT_LENGTHS = (9, 73, 150)
SHARED_PREFIX_LENGTH = 70
DECODE_STEPS = 2
# Sliding-window blocks are also checked with this size, because the prompts are shorter than a real window.
SLIDING_WINDOW = 24
KV_BYTES = 2**28
HEAD_ROW_COUNT = 8
HEAD_CHUNK_SIZE = 8192  # the number of vocabulary rows that are converted to float32 at a time
# Root mean square, over tokens, of the relative error.
TOLERANCES = {torch.float32: 1e-3, torch.bfloat16: 0.05}
HEAD_TOLERANCE = 5e-4  # logits that are rounded to bfloat16 have three times this error


class MismatchError(Exception):
    """A fast path's output differs from the portable path's by more than the tolerance."""


def verify_fast_paths(model: Model) -> None:
    """Add each fast path that raises or exceeds its tolerance to `model.fallbacks`, which disables it."""
    checks: dict[FastPath, Callable[[Model], None]] = {}
    if isinstance(model.lm_head, CudaLMHead):
        checks[FastPath.FLOAT32_HEAD] = _check_lm_head
    if any(varlen_attention.is_supported(model, shard.device) for shard in model.shards):
        checks[FastPath.FUSED_ATTENTION] = partial(_run_prompts, select_kernels=_select_checked_attention)
    if any(shard.device.type == "cuda" for shard in model.shards):
        checks[FastPath.CUDA_GRAPHS] = partial(_run_prompts, select_kernels=_select_checked_graphs)
    for fast_path, check in checks.items():
        try:
            check(model)
        except Exception as error:  # compilers, drivers and private operators share no exception class
            reason = f"{type(error).__name__}: {summarize_error(error)}"
            model.fallbacks[fast_path] = reason
            logging.getLogger(__name__).warning(
                "warning: %s failed its check, so the slower portable path is used (%s)", fast_path, reason
            )
            if fast_path is FastPath.FLOAT32_HEAD:
                model.lm_head = LMHead(model.lm_head.weight)


def _check_lm_head(model: Model) -> None:
    """Compare the LM head's float32 logits with a float32 matrix product, on random hidden states."""
    weight = model.lm_head.weight
    hidden = torch.randn(
        HEAD_ROW_COUNT, weight.shape[1], generator=torch.Generator().manual_seed(0), device="cpu"
    )
    hidden = hidden.to(weight.device, weight.dtype)
    expected_chunks = [
        LMHead(chunk.float()).compute_float32_logits(hidden.float())
        for chunk in weight.split(HEAD_CHUNK_SIZE)
    ]
    _require_close(
        model.lm_head.compute_float32_logits(hidden), torch.cat(expected_chunks, -1), HEAD_TOLERANCE
    )


def _run_prompts(model: Model, select_kernels: Callable[[Shard], Kernels]) -> None:
    """Prefill and decode random prompts with the kernels that `select_kernels` returns."""
    generator = random.Random(0)
    vocabulary = range(model.config.vocab_size)
    max_length = getattr(model.config, model.architecture.max_sequence_length_key) - DECODE_STEPS
    prefix = generator.choices(vocabulary, k=SHARED_PREFIX_LENGTH)
    edit = _create_edit(model)
    jobs = []
    for length in PROMPT_LENGTHS:
        prompt = (*prefix, *generator.choices(vocabulary, k=length))[: min(length, max_length)]
        stream = Stream(prompt, (edit,))
        jobs.append(Job((stream,), Tensor.exp, max_new_tokens=DECODE_STEPS + 1, name="the load-time check"))
    engine = engine_module.Engine(model, kv_bytes=KV_BYTES)
    engine.get_kernels = cache(select_kernels)
    list(engine.run([jobs]))


def _create_edit(model: Model) -> Edit:
    """Return an edit that hooks every site of the last block, since a CUDA graph is split at each hook."""
    sites = [site for site in Site if site is not Site.ATTENTION_INPUT or model.shape.has_input_norm]
    return Edit({(site, model.depth - 1): lambda activations, state: 0.5 * activations for site in sites})


def _select_checked_attention(shard: Shard) -> Kernels:
    is_fused = varlen_attention.is_supported(shard.model, shard.device)
    return Kernels(shard.model.run_block, CheckedAttention if is_fused else TiledAttention)


def _select_checked_graphs(shard: Shard) -> Kernels:
    """Return kernels that compare each block's CUDA graph replay with its eager execution.

    They use the attention backend that passed its check, which is the combination that the engine will run.
    """
    kernels = engine_module.select_kernels(shard)

    def run_block(index: int, hidden: Tensor, *arguments: Any) -> Tensor:
        actual = kernels.run_block(index, hidden, *arguments)
        expected = shard.model.run_block(index, hidden, *arguments)
        _require_close(actual, expected, TOLERANCES[hidden.dtype])
        return expected

    return Kernels(run_block, kernels.attention_class)


class CheckedAttention(varlen_attention.VarlenAttention):
    """Fused attention that raises MismatchError if its output differs from that of tiled attention."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.portable_attention = TiledAttention(*arguments)

    def compute_attention(self, block: int, query: Tensor, parameters: AttentionParameters) -> Tensor:
        if parameters.sliding_window:
            self._compare_outputs(block, query, parameters._replace(sliding_window=SLIDING_WINDOW))
        return self._compare_outputs(block, query, parameters)

    def _compare_outputs(self, block: int, query: Tensor, parameters: AttentionParameters) -> Tensor:
        expected = self.portable_attention.compute_attention(block, query, parameters)
        _require_close(super().compute_attention(block, query, parameters), expected, TOLERANCES[query.dtype])
        return expected


def _require_close(actual: Tensor, expected: Tensor, tolerance: float) -> None:
    """Raise MismatchError unless two [tokens, ...] tensors agree. A NaN in `actual` is a mismatch."""
    actual = actual.flatten(1).float()
    expected = expected.flatten(1).float()
    scale = expected.norm(dim=1).clamp(min=torch.finfo(torch.float32).tiny)
    error = float(((actual - expected).norm(dim=1) / scale).square().mean().sqrt())
    if not error <= tolerance:
        raise MismatchError(f"relative error {error:.2g}, tolerance {tolerance:g}")
