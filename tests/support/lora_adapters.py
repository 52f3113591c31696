"""LoRA adapters with random weights."""

import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoModelForCausalLM


def save_adapter(base_directory, adapter_directory, seed=0, **lora_settings):
    """Save an adapter for the model in `base_directory`, and return the unmerged peft model."""
    config = LoraConfig(**{"r": 2, "target_modules": "all-linear", "task_type": "CAUSAL_LM"} | lora_settings)
    torch.manual_seed(seed)  # peft initialises the weights from the global generator
    peft_model = get_peft_model(AutoModelForCausalLM.from_pretrained(base_directory), config).eval()
    for parameter in peft_model.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn(parameter.shape)
    peft_model.save_pretrained(adapter_directory)
    return peft_model.requires_grad_(False)
