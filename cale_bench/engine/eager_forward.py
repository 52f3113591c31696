"""A forward pass over one sequence with explicit attention weights, for fits that need them or gradients.

The einsum subscripts are q for queries, t for keys, k for KV heads, g for the query heads that share a
KV head, and d for head_dim.
"""

from collections.abc import Mapping
from functools import partial

import torch
from torch import Tensor

from cale_bench.engine.edits import Site
from cale_bench.engine.jobs import Tokens
from cale_bench.engine.layers.rotary import PositionEmbeddings
from cale_bench.engine.model import ActivationTransform, Model

QUERY_CHUNK_SIZE = 128


class ForwardTrace:
    """Runs `tokens` through the model, and records lists with one element per block.

    `top_attended_positions` and `neuron_activations` are on `model.device`. The other tensors are on the
    devices of their blocks.
    """

    def __init__(self, model: Model, tokens: Tokens) -> None:
        self.model = model
        self.uses_long_rope = model.rotary.uses_long_rope_factors(len(tokens))
        self.kv_cache: list[tuple[Tensor, Tensor]] = []  # keys and values, each [tokens, kv_heads, head_dim]
        # [heads, tokens]: the position that has the largest attention weight, for each query.
        self.top_attended_positions: list[Tensor] = []
        self.block_inputs: list[Tensor] = []  # [width], at the last position
        self.neuron_activations: list[Tensor] = []  # [mlp_width], at the last position

        positions = torch.arange(len(tokens), device=model.device)
        with model.use_engine_attention(inference_mode=False), torch.no_grad():
            hidden = model.embed_tokens(torch.tensor(tokens, device=model.device), positions)
            for shard in model.shards:
                hidden = hidden.to(shard.device)
                position_embeddings = self._compute_position_embeddings(hidden, positions.to(shard.device))
                for block in shard.blocks:
                    self.block_inputs.append(hidden[-1].clone())
                    transforms = {Site.MLP_NEURONS: self._record_neuron_activations}
                    hidden = model.run_block(
                        block, hidden, transforms, self._compute_attention, position_embeddings[block]
                    )

    def run_alternatives(
        self, block: int, hidden: Tensor, transforms: Mapping[Site, ActivationTransform]
    ) -> Tensor:
        """Run `hidden`, [alternatives, width], through `block`. Each row replaces the last position."""
        keys, _ = self.kv_cache[block]
        positions = torch.full((len(hidden),), len(keys) - 1, device=hidden.device)
        position_embeddings = self._compute_position_embeddings(hidden, positions)[block]
        with self.model.use_engine_attention(inference_mode=False):
            compute_attention = partial(self._compute_last_position_attention, block)
            return self.model.run_block(block, hidden, transforms, compute_attention, position_embeddings)

    def _compute_position_embeddings(self, hidden: Tensor, positions: Tensor) -> list[PositionEmbeddings]:
        uses_long_rope = torch.full_like(positions, self.uses_long_rope, dtype=torch.bool)
        return self.model.rotary.compute_block_embeddings(hidden, positions, uses_long_rope)

    def _record_neuron_activations(self, neurons: Tensor) -> Tensor:
        self.neuron_activations.append(neurons[-1].to(self.model.device, copy=True))
        return neurons

    def _compute_attention(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        sliding_window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """Compute causal attention, and append to `kv_cache` and `top_attended_positions`."""
        self.kv_cache.append((key, value))
        outputs = []
        top_positions = []
        for start in range(0, len(query), QUERY_CHUNK_SIZE):
            end = min(start + QUERY_CHUNK_SIZE, len(query))
            scores = torch.einsum("qkgd,tkd->kgqt", _group_query_heads(query[start:end], key), key[:end])
            positions = torch.arange(end, device=query.device)
            distance = positions[start:, None] - positions
            weights = _compute_attention_weights(scores, distance, scale, sliding_window, softcap)
            top_positions.append(weights.argmax(-1).flatten(0, 1))
            outputs.append(torch.einsum("kgqt,tkd->qkgd", weights, value[:end]).flatten(1, 2))
        self.top_attended_positions.append(torch.cat(top_positions, 1).to(self.model.device))
        return torch.cat(outputs)

    def _compute_last_position_attention(
        self,
        block: int,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        scale: float,
        sliding_window: int | None,
        softcap: float | None,
    ) -> Tensor:
        """Compute attention in which each row attends to itself and to the cached earlier positions."""
        past_keys, past_values = (tensor[:-1] for tensor in self.kv_cache[block])
        query = _group_query_heads(query, key)
        self_scores = torch.einsum("qkgd,qkd->kgq", query, key)[..., None]
        scores = torch.cat([torch.einsum("qkgd,tkd->kgqt", query, past_keys), self_scores], -1)
        distance = torch.arange(len(past_keys), -1, -1, device=query.device)
        weights = _compute_attention_weights(scores, distance, scale, sliding_window, softcap)
        past_output = torch.einsum("kgqt,tkd->qkgd", weights[..., :-1], past_values)
        self_output = torch.einsum("kgq,qkd->qkgd", weights[..., -1], value)
        return (past_output + self_output).flatten(1, 2)


def _group_query_heads(query: Tensor, key: Tensor) -> Tensor:
    """Reshape `query` from [queries, heads, head_dim] to [queries, kv_heads, group_size, head_dim]."""
    return torch.unflatten(query, 1, (key.shape[1], -1))


def _compute_attention_weights(
    scores: Tensor, distance: Tensor, scale: float, sliding_window: int | None, softcap: float | None
) -> Tensor:
    """Return the masked softmax of `scores`. `distance` is the query's position minus the key's."""
    logits = scores.float() * scale
    if softcap:
        logits = softcap * (logits / softcap).tanh()
    is_masked = distance < 0
    if sliding_window:
        is_masked = is_masked | (distance >= sliding_window)
    return logits.masked_fill(is_masked, -torch.inf).softmax(-1).to(scores.dtype)
