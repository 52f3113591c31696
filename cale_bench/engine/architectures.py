"""The module paths and config keys of each supported architecture.

No other engine module depends on how transformers names a model's submodules.
"""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace

from cale_bench.engine.edits import Site
from cale_bench.utils.errors import BenchError


@dataclass(frozen=True)
class Shape:
    """The model dimensions from which methods and decoders derive their default settings."""

    depth: int  # number of blocks
    heads: int  # query heads per block
    tied: bool  # whether the LM head shares the embedding's weights
    has_input_norm: bool = True  # whether a block normalises its attention's input

    def resolve_head_count(self, key: str, head_count: int | None, default: int) -> int:
        """Validate the setting `key`, which selects `head_count` of the model's attention heads.

        If `head_count` is None, return `default`, limited to half of the heads so that a paper's value
        also suits a small model.
        """
        total_head_count = self.depth * self.heads
        if head_count is None:
            return min(default, total_head_count // 2)
        if not 0 <= head_count <= total_head_count:
            raise BenchError(f"{key}={head_count}, but this model has {total_head_count} heads.")
        return head_count


@dataclass(frozen=True)
class Architecture:
    """The layout of one family of transformers models. The defaults describe Llama."""

    # Module paths relative to the base model, or to the language model of a multimodal model.
    embedding: str = "embed_tokens"
    learned_positions: str | None = None
    rotary: str | None = "rotary_emb"
    blocks: str = "layers"
    final_norm: str = "norm"
    # Module paths relative to a block.
    input_norm: str | None = "input_layernorm"
    output_projection: str = "self_attn.o_proj"
    attention_post_norm: str | None = None
    down_projection: str = "mlp.down_proj"
    mlp_post_norm: str | None = None
    # Keys of config.json.
    depth_key: str = "num_hidden_layers"
    max_sequence_length_key: str = "max_position_embeddings"
    heads_key: str = "num_attention_heads"
    # The values that transformers assumes for keys that config.json omits.
    config_defaults: Mapping[str, int] = field(default_factory=dict)
    has_unit_offset_norm: bool = False  # whether the RMS norms multiply by 1 + weight
    has_rotary_per_layer_type: bool = False

    def locate_site(self, site: Site) -> tuple[str, bool]:
        """Return the path of the block's submodule for `site`, and whether `site` is its input."""
        path, is_input = {
            Site.ATTENTION_INPUT: (self.input_norm, False),
            Site.HEADS: (self.output_projection, True),
            Site.ATTENTION_OUTPUT: (self.output_projection, False),
            Site.ATTENTION_UPDATE: (self.attention_post_norm or self.output_projection, False),
            Site.MLP_NEURONS: (self.down_projection, True),
            Site.MLP_UPDATE: (self.mlp_post_norm or self.down_projection, False),
        }[site]
        if path is None:
            raise BenchError(f"this model's blocks have no input norm, so {site} cannot be hooked.")
        return path, is_input


TIED_EMBEDDING_DEFAULTS: dict[str, int] = {"tie_word_embeddings": True}
LLAMA = Architecture()
POST_NORM_ARCHITECTURE = Architecture(
    attention_post_norm="post_attention_layernorm", mlp_post_norm="post_feedforward_layernorm"
)
GEMMA2 = replace(POST_NORM_ARCHITECTURE, config_defaults=TIED_EMBEDDING_DEFAULTS, has_unit_offset_norm=True)
# A multimodal checkpoint stores only the settings of its language model that differ from these.
GEMMA3_DEFAULTS = TIED_EMBEDDING_DEFAULTS | {
    "num_hidden_layers": 26,
    "num_attention_heads": 8,
    "max_position_embeddings": 131_072,
    "vocab_size": 262_208,
}
GEMMA3 = replace(GEMMA2, config_defaults=GEMMA3_DEFAULTS, has_rotary_per_layer_type=True)
ARCHITECTURES = {
    "llama": LLAMA,
    "mistral": LLAMA,
    "qwen2": LLAMA,
    "qwen3": LLAMA,
    "phi3": LLAMA,
    "smollm3": replace(LLAMA, config_defaults=TIED_EMBEDDING_DEFAULTS),
    "olmo2": replace(POST_NORM_ARCHITECTURE, input_norm=None),
    "gemma2": GEMMA2,
    "gemma3": GEMMA3,
    "gemma3_text": GEMMA3,
    "gpt2": Architecture(
        embedding="wte",
        learned_positions="wpe",
        rotary=None,
        blocks="h",
        final_norm="ln_f",
        input_norm="ln_1",
        output_projection="attn.c_proj",
        down_projection="mlp.c_proj",
        depth_key="n_layer",
        max_sequence_length_key="n_positions",
        heads_key="n_head",
        config_defaults=TIED_EMBEDDING_DEFAULTS,
    ),
    "gpt_neox": Architecture(
        embedding="embed_in",
        final_norm="final_layer_norm",
        output_projection="attention.dense",
        down_projection="mlp.dense_4h_to_h",
    ),
}


def get_architecture(model_type: str | None) -> Architecture:
    if model_type not in ARCHITECTURES:
        raise BenchError(
            f"the architecture {model_type!r} is not supported. Use one of: {', '.join(ARCHITECTURES)}."
        )
    return ARCHITECTURES[model_type]
