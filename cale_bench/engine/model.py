"""A wrapper that runs a transformers model one block at a time on packed tokens."""

from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager, nullcontext
from enum import StrEnum
from itertools import groupby
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.utils.hooks import RemovableHandle
from transformers import AttentionInterface
from transformers.pytorch_utils import Conv1D

from cale_bench.engine.architectures import Shape, get_architecture
from cale_bench.engine.edits import Site
from cale_bench.engine.layers.lm_head import LMHead
from cale_bench.engine.layers.rotary import PositionEmbeddings, RotaryEmbedding

ActivationTransform = Callable[[Tensor], Tensor]


class FastPath(StrEnum):
    """A CUDA code path that has a portable fallback. The values are stored in run.json."""

    FUSED_ATTENTION = "fused_attention"
    CUDA_GRAPHS = "cuda_graphs"
    FLOAT32_HEAD = "float32_head"


def delegate_attention(
    module: nn.Module,
    query: Tensor,  # [1, heads, tokens, head_dim]
    key: Tensor,  # [1, kv_heads, tokens, head_dim]
    value: Tensor,
    attention_mask: None,
    *,
    compute_attention: Callable[..., Tensor],
    transform_queries: ActivationTransform | None,
    scaling: float,
    sliding_window: int | None = None,
    softcap: float | None = None,
    **_: Any,
) -> tuple[Tensor, None]:
    """Implement transformers' attention interface with the functions that `Model.run_block` passes."""
    query, key, value = (tensor[0].transpose(0, 1) for tensor in (query, key, value))
    if transform_queries:
        query = transform_queries(query)
    return compute_attention(query, key, value, scaling, sliding_window, softcap)[None], None


AttentionInterface.register("cale_bench", delegate_attention)


def get_linear_weight(layer: Any) -> Tensor:
    """Return the weight of a linear, Conv1D or prepacked layer as a dense [outputs, inputs] tensor."""
    weight: Tensor = layer.weight.detach()
    return weight.T if isinstance(layer, Conv1D) else weight.to_dense()


def get_module_device(module: nn.Module) -> torch.device:
    return next(module.parameters()).device


class Shard(NamedTuple):
    """Consecutive blocks on one device. Each shard has a separate KV pool and separate kernels."""

    model: "Model"
    device: torch.device
    blocks: range

    def count_overlapping_blocks(self, start: int, stop: int) -> int:
        """Return the number of this shard's blocks in `range(start, stop)`."""
        return max(0, min(stop, self.blocks.stop) - max(start, self.blocks.start))


class Model:
    """A causal language model from transformers, with the same interface for every architecture."""

    def __init__(self, hf_model: Any) -> None:
        self.hf_model = hf_model
        self.config = config = hf_model.config.get_text_config()
        self.architecture = get_architecture(config.model_type)

        self.blocks: list[nn.Module] = list(self._get_submodule(self.architecture.blocks))
        self.depth = len(self.blocks)
        self.block_parameter_count = sum(
            parameter.numel() for block in self.blocks for parameter in block.parameters()
        )
        self.heads: int = config.num_attention_heads
        self.kv_heads: int = getattr(config, "num_key_value_heads", self.heads)
        self.head_dim: int = getattr(config, "head_dim", None) or config.hidden_size // self.heads
        self.dtype: torch.dtype = hf_model.dtype
        self.shape = Shape(
            depth=self.depth,
            heads=self.heads,
            tied=bool(config.tie_word_embeddings),
            has_input_norm=bool(self.architecture.input_norm),
        )

        self.final_norm: nn.Module = self._get_submodule(self.architecture.final_norm)
        self.uses_layer_norm = isinstance(self.final_norm, nn.LayerNorm)  # all norms have the same type
        rotary = self._get_submodule(self.architecture.rotary) if self.architecture.rotary else None
        self.rotary = RotaryEmbedding(rotary, config, self.architecture.has_rotary_per_layer_type)
        self.lm_head = LMHead(hf_model.get_output_embeddings().weight)

        self.device = get_module_device(self._get_submodule(self.architecture.embedding))
        self._block_devices = [get_module_device(block) for block in self.blocks]
        block_groups = [list(group) for _, group in groupby(range(self.depth), self.device_of)]
        self._shard_block_ranges = [range(group[0], group[-1] + 1) for group in block_groups]
        self.lm_head_device = self.lm_head.weight.device  # also holds the inputs of scoring functions
        self.hook_fallback_device = self.device if len(self.devices) > 1 else None

        self.fallbacks: dict[FastPath, str] = {}  # each disabled fast path, with the reason
        self._projection_weights: dict[int, Tensor] = {}

    def device_of(self, block: int) -> torch.device:
        """Return the device on which the hooks of `block` run. Block -1, the embedding, uses block 0's."""
        return self._block_devices[max(0, block)]

    @property
    def devices(self) -> set[torch.device]:
        return {self.device, *self._block_devices, self.lm_head_device}

    @property
    def shards(self) -> list[Shard]:
        """The shards in block order. Caching them would create a reference cycle that retains the weights."""
        return [Shard(self, self.device_of(blocks.start), blocks) for blocks in self._shard_block_ranges]

    def _get_submodule(self, path: str) -> Any:
        base_model = self.hf_model.base_model
        return getattr(base_model, "language_model", base_model).get_submodule(path)

    def get_projection_weight(self, block: int) -> Tensor:
        """Return the weight of the attention output projection, [width, heads * head_dim]."""
        if block not in self._projection_weights:
            layer = self.blocks[block].get_submodule(self.architecture.output_projection)
            self._projection_weights[block] = get_linear_weight(layer).contiguous()
        return self._projection_weights[block]

    @contextmanager
    def use_attention_implementation(self, name: str) -> Iterator[None]:
        previous_name = self.config._attn_implementation
        self.config._attn_implementation = name
        try:
            yield
        finally:
            self.config._attn_implementation = previous_name

    @contextmanager
    def use_engine_attention(self, *, inference_mode: bool = True) -> Iterator[None]:
        """Make the blocks call `delegate_attention` within the context, as `run_block` requires."""
        with (
            self.use_attention_implementation("cale_bench"),
            torch.inference_mode() if inference_mode else nullcontext(),
        ):
            yield

    def embed_tokens(self, tokens: Tensor, positions: Tensor) -> Tensor:
        """Return the [tokens, width] input of the first block, on that block's device."""
        hidden = _call_module(self._get_submodule(self.architecture.embedding), tokens).to(self.device_of(0))
        if self.architecture.learned_positions:
            position_embedding = self._get_submodule(self.architecture.learned_positions)
            hidden = hidden + _call_module(position_embedding, positions).to(hidden.device)
        return hidden

    def run_block(
        self,
        index: int,
        hidden: Tensor,
        transforms: Mapping[Site, ActivationTransform],
        compute_attention: Callable[..., Tensor],
        position_embeddings: PositionEmbeddings,
    ) -> Tensor:
        """Run `hidden`, [tokens, width], through block `index`, with `transforms` applied for this call."""
        block = self.blocks[index]
        kwargs: dict[str, Any] = {
            "compute_attention": compute_attention,
            "transform_queries": transforms.get(Site.QUERIES),
        }
        if position_embeddings:
            kwargs["position_embeddings"] = tuple(tensor[None] for tensor in position_embeddings)
        with ExitStack() as handles:
            for site, transform in transforms.items():
                if site is not Site.QUERIES:
                    handles.enter_context(self.register_hook(index, site, transform))
            output: Tensor = block(hidden[None], **kwargs)
        return output[0]

    def register_hook(self, block: int, site: Site, transform: ActivationTransform) -> RemovableHandle:
        """Apply `transform` at `site` of `block`. It gets the batch and token dimensions flattened."""

        def apply_transform(activation: Tensor) -> Tensor:
            packed = activation.flatten(0, 1)
            if site is Site.HEADS:
                packed = packed.unflatten(-1, (self.heads, self.head_dim))
            return transform(packed).reshape(activation.shape)

        if site is Site.BLOCK_OUTPUT:
            path = ""
            is_input = block < 0  # the output of the embedding is the input of block 0
        else:
            path, is_input = self.architecture.locate_site(site)
        module = self.blocks[max(0, block)].get_submodule(path)
        if is_input:
            return module.register_forward_pre_hook(lambda _, args: (apply_transform(args[0]), *args[1:]))
        return module.register_forward_hook(lambda _, args, output: apply_transform(output))

    def unembed(self, hidden: Tensor) -> Tensor:
        """Map [rows, width] to [rows, vocabulary] in the model's dtype, with no final norm or soft-cap."""
        return self.lm_head.compute_logits(hidden)

    def compute_log_probabilities(self, hidden: Tensor) -> Tensor:
        """Map [rows, width] to float32 log-probabilities. For an inner block this is the logit lens."""
        normalized = _call_module(self.final_norm, hidden).to(self.lm_head_device)
        logits = self.lm_head.compute_float32_logits(normalized)
        # The soft-cap would hide an infinite logit, and log_softmax a negative one. 0 * inf makes it NaN.
        logits[..., 0] += 0 * logits.detach().sum(-1)
        softcap = getattr(self.config, "final_logit_softcapping", None)
        if softcap:
            logits = softcap * logits.div_(softcap).tanh_()
        return logits.log_softmax(-1)


def _call_module(module: nn.Module, inputs: Tensor) -> Tensor:
    """Call `module` with `inputs` moved to its device."""
    outputs: Tensor = module(inputs.to(get_module_device(module)))
    return outputs
