"""Rotary position embeddings (RoPE) for packed tokens, computed by the transformers model's rotary module."""

from typing import Any

import torch
from torch import Tensor, nn

# The cosines and the sines, each [tokens, rotary_dim]. Empty for a model with learned position embeddings.
PositionEmbeddings = tuple[Tensor, ...]


class RotaryEmbedding:
    """Wraps the rotary `module`, which is None for a model with learned position embeddings."""

    def __init__(self, module: nn.Module | None, config: Any, is_per_layer_type: bool) -> None:
        self.module = module
        depth = config.num_hidden_layers
        rope_parameters = getattr(config, "rope_parameters", None) or {}
        self.layer_type_arguments: list[tuple[str, ...]]  # the module's extra arguments for each block
        if is_per_layer_type:
            self.layer_type_arguments = [(layer_type,) for layer_type in config.layer_types[:depth]]
            parameter_sets = list(rope_parameters.values())
        else:
            self.layer_type_arguments = [()] * depth
            parameter_sets = [rope_parameters]
        # LongRoPE uses different frequencies at all positions of a sequence that is longer than this.
        self.original_max_length: int | None = None
        for parameters in parameter_sets:
            if isinstance(parameters, dict) and parameters.get("rope_type") == "longrope":
                self.original_max_length = parameters["original_max_position_embeddings"]

    def uses_long_rope_factors(self, length: int) -> bool:
        """Return whether a sequence of `length` tokens uses LongRoPE's long factors."""
        return self.original_max_length is not None and length > self.original_max_length

    def compute_block_embeddings(
        self, hidden: Tensor, positions: Tensor, uses_long_rope: Tensor
    ) -> list[PositionEmbeddings]:
        """Return the embeddings of `positions` for each block, with the dtype and device of `hidden`.

        `uses_long_rope` is a boolean [tokens] tensor: whether each token's sequence uses the long factors.
        """
        embeddings = {
            arguments: self._compute_embeddings(hidden, positions, uses_long_rope, arguments)
            for arguments in set(self.layer_type_arguments)
        }
        return [embeddings[arguments] for arguments in self.layer_type_arguments]

    def _compute_embeddings(
        self, hidden: Tensor, positions: Tensor, uses_long_rope: Tensor, arguments: tuple[str, ...]
    ) -> PositionEmbeddings:
        module = self.module
        if module is None:
            return ()

        def call_module(position_ids: Tensor) -> PositionEmbeddings:
            module_device = next(module.buffers()).device
            # The module reads only the dtype and device of its first argument.
            cos_and_sin = module(
                hidden[:0].to(module_device), position_ids[None].to(module_device), *arguments
            )
            return tuple(tensor[0, : len(positions)].to(hidden.device) for tensor in cos_and_sin)

        if self.original_max_length is None:
            return call_module(positions)
        # The module selects its factors by the largest position, which may belong to another sequence.
        # Force each set of factors in turn, and then select per token.
        short_embeddings = call_module(positions.clamp(max=self.original_max_length - 1))
        long_embeddings = call_module(
            torch.cat([positions, positions.new_full((1,), self.original_max_length)])
        )
        return tuple(
            torch.where(uses_long_rope[:, None], long_tensor, short_tensor)
            for long_tensor, short_tensor in zip(long_embeddings, short_embeddings, strict=True)
        )
