"""Faster replacements for transformers' layers. The prepacked layers and the LM heads have no gradients."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn
from transformers.activations import NewGELUActivation
from transformers.pytorch_utils import Conv1D

from cale_bench.engine.layers.lm_head import LMHead
from cale_bench.engine.model import Model, get_linear_weight

ROW_ALIGNMENT = 8


class PackedLinear(nn.Module):
    """A linear layer with its weight in oneDNN's blocked layout, which nn.Linear rebuilds on every call."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.weight = _pack_weight(get_linear_weight(layer))
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:  # [..., tokens, width]
        return _apply_packed_linear(inputs, self.weight, self.bias)

    def to_linear(self) -> nn.Linear:
        linear = nn.Linear(1, 1, device="meta")
        linear.weight = nn.Parameter(get_linear_weight(self), requires_grad=False)
        linear.bias = self.bias
        return linear


class UpcastLinear(nn.Module):
    """A linear layer that stores its weight in bfloat16 and multiplies in float32."""

    def __init__(self, layer: nn.Linear | Conv1D) -> None:
        super().__init__()
        self.weight = nn.Parameter(get_linear_weight(layer).contiguous(), requires_grad=False)
        self.bias = layer.bias

    def forward(self, inputs: Tensor) -> Tensor:
        # For few tokens the upcast takes longer than the product. Autograd would retain every upcast weight.
        if inputs.shape[-2] <= ROW_ALIGNMENT or inputs.requires_grad:
            return nn.functional.linear(inputs, self.weight, self.bias)
        bias = None if self.bias is None else self.bias.float()
        return nn.functional.linear(inputs.float(), self.weight.float(), bias).to(inputs.dtype)


class PackedLMHead(LMHead):
    """An LM head with its weight in oneDNN's blocked layout."""

    def __init__(self, weight: Tensor) -> None:
        super().__init__(_pack_weight(weight))

    def compute_logits(self, hidden: Tensor) -> Tensor:
        return _apply_packed_linear(hidden, self.weight, None)

    def compute_rounding_error(self, hidden: Tensor, logits: Tensor) -> Tensor:
        error: Tensor = torch.ops.mkldnn._linear_pointwise.binary(
            _pad_rows(hidden), _pad_rows(logits), self.weight, None, "sub"
        )
        return error[: len(hidden)]


class CudaLMHead(LMHead):
    """An LM head that computes float32 logits from bfloat16 inputs in one matrix product."""

    def compute_float32_logits(self, hidden: Tensor) -> Tensor:
        return torch.mm(hidden, self.weight.T, out_dtype=torch.float32)


class FusedRMSNorm(nn.Module):
    """An RMS norm in one kernel, instead of the eight that transformers launches."""

    def __init__(self, hf_norm: Any, model: Model) -> None:
        super().__init__()
        self.weight = hf_norm.weight
        self.epsilon = model.config.rms_norm_eps
        self.has_unit_offset = model.architecture.has_unit_offset_norm

    def forward(self, hidden: Tensor) -> Tensor:
        if not self.has_unit_offset:
            return nn.functional.rms_norm(hidden, self.weight.shape, self.weight, self.epsilon)
        normalized = nn.functional.rms_norm(hidden, self.weight.shape, eps=self.epsilon)
        return normalized.addcmul(normalized, self.weight)  # avoids rounding 1 + weight


def install_optimized_layers(model: Model) -> None:
    """Replace the model's layers in place with the fastest ones for its devices and dtype."""
    # nn.GELU computes the same formula in one kernel.
    _replace_layers(model, NewGELUActivation, lambda _: nn.GELU(approximate="tanh"))
    if not model.uses_layer_norm:
        _replace_layers(model, type(model.final_norm), lambda hf_norm: FusedRMSNorm(hf_norm, model))
    if all(can_pack_weights(device, model.dtype) for device in model.devices):
        _replace_layers(model, nn.Linear | Conv1D, PackedLinear)
        # Weights are views of the memory-mapped checkpoint, which stays resident while any view exists.
        for parameter in model.hf_model.parameters():
            parameter.data = parameter.data.clone()
        model.lm_head = PackedLMHead(model.lm_head.weight)
    elif model.dtype == torch.bfloat16 and _supports_bfloat16(model.lm_head_device):
        model.lm_head = CudaLMHead(model.lm_head.weight)
    elif needs_upcast(model.lm_head_device, model.dtype):
        _replace_layers(model, nn.Linear | Conv1D, UpcastLinear)


@contextmanager
def use_differentiable_layers(model: Model) -> Iterator[None]:
    """Make `model` differentiable within the context.

    The layers are converted one at a time, so that there is never a second copy of all the weights.
    """
    previous_head = model.lm_head
    model.lm_head = LMHead(model.hf_model.get_output_embeddings().weight)
    was_packed = _replace_layers(model, PackedLinear, PackedLinear.to_linear)
    try:
        yield
    finally:
        model.lm_head = previous_head
        if was_packed:
            _replace_layers(model, nn.Linear, PackedLinear)


def _replace_layers(model: Model, layer_type: Any, create_replacement: Callable[[Any], nn.Module]) -> bool:
    """Replace every instance of `layer_type` in the model's blocks, and return whether there was any."""
    has_replaced = False
    for block in model.blocks:
        for path, layer in list(block.named_modules()):
            if isinstance(layer, layer_type):
                block.set_submodule(path, create_replacement(layer))
                has_replaced = True
    return has_replaced


def can_pack_weights(device: torch.device, dtype: torch.dtype) -> bool:
    if device.type != "cpu" or not torch.backends.mkldnn.is_available():
        return False
    return dtype == torch.float32 or bool(torch.ops.mkldnn._is_mkldnn_bf16_supported())


def needs_upcast(device: torch.device, dtype: torch.dtype) -> bool:
    """Return True for bfloat16 on a CPU without bfloat16 instructions, where matmul is nine times slower."""
    return device.type == "cpu" and dtype == torch.bfloat16 and not can_pack_weights(device, dtype)


def _supports_bfloat16(device: torch.device) -> bool:
    return device.type == "cuda" and torch.cuda.get_device_capability(device) >= (8, 0)


def _pack_weight(weight: Tensor) -> Tensor:
    packed_weight: Tensor = torch.ops.mkldnn._reorder_linear_weight(weight.detach().contiguous(), 256)
    return packed_weight


def _apply_packed_linear(inputs: Tensor, packed_weight: Tensor, bias: Tensor | None) -> Tensor:
    outputs: Tensor = torch.ops.mkldnn._linear_pointwise(
        _pad_rows(inputs), packed_weight, bias, "none", [], ""
    )
    return outputs[..., : inputs.shape[-2], :]


def _pad_rows(inputs: Tensor) -> Tensor:
    """Pad the token dimension to a multiple of ROW_ALIGNMENT, since oneDNN compiles a kernel per shape."""
    token_count = inputs.shape[-2]
    padding = -token_count % ROW_ALIGNMENT if token_count > ROW_ALIGNMENT else 0
    return nn.functional.pad(inputs, (0, 0, 0, padding)) if padding else inputs
