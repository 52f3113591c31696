"""A tiny Llama checkpoint whose bytes, and so its cache key, depend on no library version or hardware."""

import hashlib
import json

import numpy as np

HIDDEN_SIZE = 16
INTERMEDIATE_SIZE = 24
LAYER_COUNT = 4
SPECIAL_TOKENS = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>"}
# The characters by which a byte-level tokenizer represents the 256 bytes.
BYTE_TOKENS = [chr(code) for code in (*range(33, 127), *range(161, 173), *range(174, 324))]
TOKENS = [*SPECIAL_TOKENS.values(), *BYTE_TOKENS]
CONFIG = {
    "model_type": "llama",
    "hidden_size": HIDDEN_SIZE,
    "intermediate_size": INTERMEDIATE_SIZE,
    "num_hidden_layers": LAYER_COUNT,
    "num_attention_heads": 2,
    "max_position_embeddings": 2048,
    "vocab_size": len(TOKENS),
    "tie_word_embeddings": False,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
BYTE_LEVEL = {"type": "ByteLevel", "add_prefix_space": False, "trim_offsets": True, "use_regex": True}
TOKENIZER = {
    "version": "1.0",
    "added_tokens": [],
    "pre_tokenizer": BYTE_LEVEL,
    "decoder": BYTE_LEVEL,
    "model": {"type": "BPE", "vocab": {token: index for index, token in enumerate(TOKENS)}, "merges": []},
}


def save_language_model(directory):
    _save_checkpoint(directory, "LlamaForCausalLM", {"lm_head.weight": (len(TOKENS), HIDDEN_SIZE)})


def save_classifier(directory):
    _save_checkpoint(directory, "LlamaForSequenceClassification", {"score.weight": (2, HIDDEN_SIZE)})


def _save_checkpoint(directory, architecture, head_shapes):
    directory.mkdir(parents=True)
    documents = {
        "config.json": CONFIG | {"architectures": [architecture]},
        "tokenizer.json": TOKENIZER,
        "tokenizer_config.json": SPECIAL_TOKENS | {"tokenizer_class": "PreTrainedTokenizerFast"},
    }
    for name, document in documents.items():
        (directory / name).write_text(json.dumps(document))
    (directory / "model.safetensors").write_bytes(_serialize_weights(_get_base_shapes() | head_shapes))


def _get_base_shapes():
    layer_shapes = {
        **{f"self_attn.{name}_proj": (HIDDEN_SIZE, HIDDEN_SIZE) for name in "qkvo"},
        "mlp.gate_proj": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "mlp.up_proj": (INTERMEDIATE_SIZE, HIDDEN_SIZE),
        "mlp.down_proj": (HIDDEN_SIZE, INTERMEDIATE_SIZE),
        "input_layernorm": (HIDDEN_SIZE,),
        "post_attention_layernorm": (HIDDEN_SIZE,),
    }
    shapes = {"model.embed_tokens.weight": (len(TOKENS), HIDDEN_SIZE), "model.norm.weight": (HIDDEN_SIZE,)}
    for layer in range(LAYER_COUNT):
        shapes |= {f"model.layers.{layer}.{name}.weight": shape for name, shape in layer_shapes.items()}
    return shapes


def _create_weight(name, shape):
    """Return pseudorandom multiples of 1/256, which float32 represents exactly. A norm's are around 1."""
    integers = np.frombuffer(hashlib.shake_256(name.encode()).digest(int(np.prod(shape))), np.int8)
    return (integers / 256 + (len(shape) == 1)).astype("<f4")


def _serialize_weights(shapes):
    """Return a safetensors file. The library does not guarantee the same bytes in every release."""
    header = {"__metadata__": {"format": "pt"}}
    data = b""
    for name, shape in shapes.items():
        start = len(data)
        data += _create_weight(name, shape).tobytes()
        header[name] = {"dtype": "F32", "shape": shape, "data_offsets": [start, len(data)]}
    header_bytes = json.dumps(header).encode()
    header_bytes += b" " * (-len(header_bytes) % 8)
    return len(header_bytes).to_bytes(8, "little") + header_bytes + data
