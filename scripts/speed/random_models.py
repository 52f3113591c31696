"""Models with the dimensions of published checkpoints and random weights, created on the target device."""

from collections.abc import Sequence
from itertools import cycle
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM

from cale_bench.engine.layers.optimized import install_optimized_layers
from cale_bench.engine.model import Model
from cale_bench.models.placeholders import read_paper_configs

ConfigValues = dict[str, Any]  # the keyword arguments of `AutoConfig.for_model`

LLAMA_CONFIG: ConfigValues = read_paper_configs()["meta-llama/Llama-3.1-8B"] | {
    "rms_norm_eps": 1e-5,
    "rope_parameters": {
        "rope_type": "llama3",
        "rope_theta": 500000.0,
        "factor": 8.0,
        "low_freq_factor": 1.0,
        "high_freq_factor": 4.0,
        "original_max_position_embeddings": 8192,
    },
}
GEMMA_CONFIG: ConfigValues = read_paper_configs()["google/gemma-2-9b"] | {
    "query_pre_attn_scalar": 256,
    "attn_logit_softcapping": 50.0,
    "final_logit_softcapping": 30.0,
    # A tied random head repeats the last token, so all cells would share more computation than is realistic.
    "tie_word_embeddings": False,
}
TINY_CONFIG: ConfigValues = GEMMA_CONFIG | {
    "vocab_size": 256,
    "hidden_size": 32,
    "intermediate_size": 48,
    "num_hidden_layers": 4,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "query_pre_attn_scalar": 16,
    "sliding_window": 48,
}
MODEL_CONFIGS = {"llama3.1-8b": LLAMA_CONFIG, "gemma2-9b": GEMMA_CONFIG, "tiny": TINY_CONFIG}


def create_random_hf_model(
    config: ConfigValues, device: str, dtype: torch.dtype, attn_implementation: str | None = "eager"
) -> Any:
    """Return a transformers model. Every call gives the same weights, so no copy has to stay in memory."""
    # This is transformers' 0.02 for an 8B model, and gives a tiny model activations of the same size.
    initializer_range = 1.25 / config["hidden_size"] ** 0.5
    hf_config = AutoConfig.for_model(**config, initializer_range=initializer_range)
    torch.manual_seed(0)
    with torch.device(device):
        hf_model = AutoModelForCausalLM.from_config(
            hf_config, dtype=dtype, attn_implementation=attn_implementation
        )
    hf_model.eval().requires_grad_(False)
    for parameter in hf_model.parameters():
        if parameter.ndim == 1:  # norm weights start as the identity, which would hide a missing gain
            parameter += 0.1 * torch.randn_like(parameter)
    return hf_model


def distribute_blocks(hf_model: Any, devices: Sequence[str]) -> None:
    """Move the blocks and the final norm to `devices` round-robin, to exercise every possible transfer.

    The LM head is not moved.
    """
    model = Model(hf_model)
    for module, device in zip([*model.blocks, model.final_norm], cycle(devices), strict=False):
        module.to(device)


def create_random_model(
    config: ConfigValues, device: str, dtype: torch.dtype, block_devices: Sequence[str] = ()
) -> Model:
    """Return the model of `create_random_hf_model` with the engine's optimized layers."""
    hf_model = create_random_hf_model(config, device, dtype)
    distribute_blocks(hf_model, block_devices)
    model = Model(hf_model)
    install_optimized_layers(model)
    return model
