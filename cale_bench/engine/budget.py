"""Default limits on the tokens in one call of a block, and on the size of the KV cache."""

from collections import Counter
from collections.abc import Sequence

import torch

from cale_bench.engine.devices.memory import get_free_bytes, get_free_gpu_bytes
from cale_bench.engine.kv_cache import get_slot_bytes
from cale_bench.engine.model import Model, Shard

CPU_BATCH_TOKENS = 1024
CPU_KV_BYTES = 768 * 2**20
MAX_CPU_RESERVE_BYTES = 4 * 2**30
MAX_RESERVE_FRACTION = 1 / 8  # of the host's free memory

MIN_GPU_BATCH_TOKENS = 64
MAX_GPU_BATCH_TOKENS = 8192
# Fractions of a GPU's free memory. The remainder allows for fragmentation in the allocator.
KV_MEMORY_FRACTION = 0.6
ACTIVATION_MEMORY_FRACTION = 0.3


def compute_default_batch_tokens(model: Model) -> int:
    """Return the number of tokens whose activations fit on the GPU with the least free memory."""
    free_bytes = [get_free_gpu_bytes(device) for device in model.devices if device.type == "cuda"]
    if not free_bytes:
        return CPU_BATCH_TOKENS
    # The LM head gets up to batch_tokens / 4 rows, and a decoder holds about six float32 copies of them.
    head_bytes_per_token = 6 * model.config.vocab_size
    # A block holds about four copies of the outputs of its linear layers.
    block_bytes_per_token = (
        4 * model.block_parameter_count // (model.depth * model.config.hidden_size) * model.dtype.itemsize
    )
    activation_bytes = int(ACTIVATION_MEMORY_FRACTION * min(free_bytes))
    token_count = activation_bytes // max(head_bytes_per_token, block_bytes_per_token)
    aligned_count = token_count // MIN_GPU_BATCH_TOKENS * MIN_GPU_BATCH_TOKENS
    return max(MIN_GPU_BATCH_TOKENS, min(MAX_GPU_BATCH_TOKENS, aligned_count))


def get_bytes_per_token(models: Sequence[Model]) -> dict[Shard, int]:
    """Return the KV bytes of one token in each shard. The shards divide the cache in these proportions."""
    return {shard: len(shard.blocks) * get_slot_bytes(model) for model in models for shard in model.shards}


def compute_default_kv_bytes(models: Sequence[Model]) -> int:
    """Return the largest total cache size for which every device can hold the pools of its shards."""
    bytes_per_token: Counter[torch.device] = Counter()
    for shard, shard_bytes in get_bytes_per_token(models).items():
        bytes_per_token[shard.device] += shard_bytes
    return min(
        _get_available_kv_bytes(device) * bytes_per_token.total() // device_bytes
        for device, device_bytes in bytes_per_token.items()
    )


def compute_default_reserve_bytes(model: Model) -> int:
    """Return the size of the additional cache for long outputs, or 0 unless the model is on the CPU.

    On a CPU, only the pages of the cache that are written use memory.
    """
    if any(device.type != "cpu" for device in model.devices):
        return 0
    free_bytes = get_free_bytes(model.lm_head_device) or 0
    return min(MAX_CPU_RESERVE_BYTES, int(MAX_RESERVE_FRACTION * free_bytes))


def _get_available_kv_bytes(device: torch.device) -> int:
    return int(KV_MEMORY_FRACTION * get_free_gpu_bytes(device)) if device.type == "cuda" else CPU_KV_BYTES
