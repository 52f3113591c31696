"""Measures the matrix multiplication limit: the time that a workload's linear layers alone would take."""

from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from cale_bench.engine.layers.optimized import PackedLinear, can_pack_weights
from speed.hf_loops import find_blocks_attribute
from speed.timing import EngineMeasurement, measure_seconds, print_line
from speed.token_requests import count_shared_prefix_tokens

CHUNK_SIZES = {"cpu": (512, 1024, 2048), "cuda": (4096, 8192, 16384)}  # in tokens
ROUND_COUNTS = {"cpu": 1, "cuda": 3}  # a GPU runs the first round at a clock rate that it cannot sustain


def list_block_linear_layers(hf_model: Any) -> list[Any]:
    blocks = getattr(hf_model.base_model, find_blocks_attribute(hf_model))
    return [module for module in blocks.modules() if isinstance(module, nn.Linear | Conv1D)]


def _run_linear_layers(
    layers_with_widths: list[tuple[nn.Module, int]], inputs_by_width: dict[int, Tensor], round_count: int
) -> None:
    for _ in range(round_count):
        for layer, width in layers_with_widths:
            layer(inputs_by_width[width])


@torch.inference_mode()
def measure_linear_throughput(hf_model: Any) -> float:
    """Return the tokens per second through only the blocks' linear layers, at the fastest chunk size."""
    device = hf_model.device
    dtype = hf_model.dtype
    use_packed_weights = can_pack_weights(device, dtype)
    layers_with_widths = []
    for layer in list_block_linear_layers(hf_model):
        input_width = layer.nx if isinstance(layer, Conv1D) else layer.in_features
        layers_with_widths.append((PackedLinear(layer) if use_packed_weights else layer, input_width))
    widths = {width for _, width in layers_with_widths}
    round_count = ROUND_COUNTS[device.type]
    throughputs = []
    for chunk_size in CHUNK_SIZES[device.type]:
        inputs_by_width = {
            width: torch.randn(1, chunk_size, width, dtype=dtype, device=device) for width in widths
        }
        _run_linear_layers(layers_with_widths, inputs_by_width, round_count=1)  # warm-up
        seconds = measure_seconds(
            partial(_run_linear_layers, layers_with_widths, inputs_by_width, round_count)
        )
        throughputs.append(round_count * chunk_size / seconds)
    return max(throughputs)


def print_matmul_limit(hf_model: Any, measurement: EngineMeasurement, new_token_count: int) -> None:
    """Print the limit for the requests of `measurement`, and the fraction of it that cale-bench reached.

    The LM head runs on `new_token_count` positions, and is assumed to reach the same FLOP/s as the blocks.
    """
    block_weight_count = sum(layer.weight.numel() for layer in list_block_linear_layers(hf_model))
    tokens_per_second = measure_linear_throughput(hf_model)
    head_weight_count = hf_model.get_output_embeddings().weight.numel()
    head_cost_in_tokens = new_token_count * head_weight_count / block_weight_count
    block_token_count = sum(len(request.prompt) - 1 for request in measurement.requests) + new_token_count
    unshared_seconds = (block_token_count + head_cost_in_tokens) / tokens_per_second
    limit_seconds = unshared_seconds - count_shared_prefix_tokens(measurement.requests) / tokens_per_second
    teraflops = 2 * block_weight_count * tokens_per_second / 1e12
    print_line(
        f"  matrix multiplications alone, at {teraflops:.3g} TFLOP/s: {limit_seconds:.2f} s, "
        f"so cale-bench reaches {limit_seconds / measurement.seconds:.1%} of the limit "
        f"({unshared_seconds / measurement.seconds:.1%} if shared prefixes count every time)"
    )
