"""Checkpoints whose weights would be ignored or altered on load, and ones with harmless extra tensors."""

import json

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from cale_bench.engine.loading.preloaded import PreloadedModel
from cale_bench.engine.model import Model
from cale_bench.utils.errors import BenchError
from tests.support.builders import (
    TINY_ARCHITECTURES,
    compute_next_token_log_probs,
    create_random_hf_model,
    create_tiny_hf_model,
)
from tests.support.tiny_checkpoints import (
    TOKENIZER_VOCABULARY_SIZE,
    load_checkpoint_directory,
    read_load_error,
    save_checkpoint_with_tokenizer,
    update_json_file,
)

UP_PROJECTION = "model.layers.2.mlp.up_proj"


@pytest.fixture
def checkpoint_factory(tiny_model_directory, tmp_path):
    """A function that saves a tiny checkpoint to ./model and returns that directory."""

    def save_checkpoint(architecture="llama3", **overrides):
        hf_model = create_tiny_hf_model(architecture, **{"vocab_size": TOKENIZER_VOCABULARY_SIZE} | overrides)
        return save_checkpoint_with_tokenizer(hf_model, tiny_model_directory, tmp_path / "model")

    return save_checkpoint


def read_weights(directory):
    return {key: tensor.clone() for key, tensor in load_file(directory / "model.safetensors").items()}


def write_weights(directory, weights):
    save_file(weights, directory / "model.safetensors", {"format": "pt"})


def write_shards(directory, *shards):
    (directory / "model.safetensors").unlink()
    weight_map = {}
    for index, shard in enumerate(shards):
        save_file(shard, directory / f"shard-{index}.safetensors", {"format": "pt"})
        weight_map |= dict.fromkeys(shard, f"shard-{index}.safetensors")
    index_text = json.dumps({"metadata": {}, "weight_map": weight_map})
    (directory / "model.safetensors.index.json").write_text(index_text)


def compute_log_probabilities(directory):
    return compute_next_token_log_probs(load_checkpoint_directory(directory)[0])


@pytest.mark.parametrize(
    ("dtype", "dtype_name", "scale_name"),
    [
        (torch.int8, "I8", "SCB"),
        (torch.uint8, "U8", None),
        (torch.float8_e4m3fn, "F8_E4M3", "weight_scale"),
        (torch.float8_e5m2, "F8_E5M2", None),
    ],
)
def test_quantised_weight_in_a_later_shard_is_rejected(checkpoint_factory, dtype, dtype_name, scale_name):
    directory = checkpoint_factory()
    weights = read_weights(directory)
    quantised_shard = {f"{UP_PROJECTION}.weight": weights.pop(f"{UP_PROJECTION}.weight").to(dtype)}
    if scale_name:
        quantised_shard[f"{UP_PROJECTION}.{scale_name}"] = torch.ones(1)
    write_shards(directory, weights, quantised_shard)
    message = read_load_error(directory)
    assert f"{UP_PROJECTION}.weight has dtype {dtype_name}" in message
    assert (f"{scale_name} would be unused" in message) == bool(scale_name)


def test_dry_run_rejects_invalid_weights(checkpoint_factory, cli):
    directory = checkpoint_factory()
    arguments = f"model={directory}", "dataset=demo", "dry_run=true"
    update_json_file(directory / "config.json", num_hidden_layers=3)
    assert "unused weights: model.layers.3." in cli(*arguments, status=2).err
    weights = read_weights(directory)
    write_weights(directory, weights | {f"{UP_PROJECTION}.weight": torch.ones(2, dtype=torch.int8)})
    assert "has dtype I8" in cli(*arguments, status=2).err


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_blocks_beyond_the_configured_depth_are_rejected(checkpoint_factory, architecture):
    directory = checkpoint_factory(architecture)
    config = create_tiny_hf_model(
        architecture, vocab_size=TOKENIZER_VOCABULARY_SIZE, num_hidden_layers=3
    ).config
    config.save_pretrained(directory)
    message = read_load_error(directory)
    assert "has unused weights" in message
    assert ".3." in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "changes", "expected"),
    [
        ("llama2", {"attention_bias": False}, "unused weights: model.layers.0.self_attn.k_proj.bias"),
        ("gpt_neox", {"attention_bias": False}, "unused weights: gpt_neox.layers.0.attention.dense.bias"),
        ("qwen3", {"model_type": "llama"}, "unused weights: model.layers.0.self_attn.k_norm.weight"),
        ("llama3", {"model_type": "qwen2"}, "no weights for model.layers.0.self_attn.k_proj.bias"),
        ("llama3", {"intermediate_size": 40}, "shape [32, 48], but its config.json implies [32, 40]"),
        ("gpt2", {"n_positions": 128}, "shape [256, 32], but its config.json implies [128, 32]"),
        ("qwen2", {"num_hidden_layers": 3}, "num_hidden_layers"),
        ("llama3", {"pad_token_id": 600}, "pad_token_id=600, which is out of range for vocab_size=600"),
    ],
)
def test_config_that_contradicts_the_weights_is_rejected(checkpoint_factory, architecture, changes, expected):
    directory = checkpoint_factory(architecture)
    update_json_file(directory / "config.json", **changes)
    assert expected in read_load_error(directory)


@pytest.mark.parametrize("architecture", ["llama3", "gpt2", "gpt_neox"])
@pytest.mark.parametrize("is_tied", [False, True])
def test_stale_vocab_size_is_rejected_with_both_sizes(checkpoint_factory, architecture, is_tied):
    directory = checkpoint_factory(architecture, vocab_size=608, tie_word_embeddings=is_tied)
    update_json_file(directory / "config.json", vocab_size=600)
    assert "shape [608, 32], but its config.json has vocab_size=600" in read_load_error(directory)


def test_stored_tied_head_with_a_stale_vocab_size_is_rejected(checkpoint_factory):
    directory = checkpoint_factory(vocab_size=608)
    update_json_file(directory / "config.json", vocab_size=600, tie_word_embeddings=True)
    assert "shape [608, 32], but its config.json has vocab_size=600" in read_load_error(directory)


def test_weight_in_two_shards_is_rejected(checkpoint_factory):
    directory = checkpoint_factory()
    write_shards(directory, read_weights(directory), {"model.norm.weight": torch.ones(32)})
    assert "stores a weight twice" in read_load_error(directory)


def test_outdated_single_file_next_to_shards_is_rejected(checkpoint_factory):
    directory = checkpoint_factory()
    hf_model = create_tiny_hf_model("mistral", vocab_size=TOKENIZER_VOCABULARY_SIZE)
    hf_model.save_pretrained(directory, max_shard_size="100KB")
    assert "the shards would be unused" in read_load_error(directory)
    (directory / "model.safetensors").unlink()
    expected = compute_next_token_log_probs(Model(hf_model))
    torch.testing.assert_close(compute_log_probabilities(directory), expected, atol=1e-3, rtol=0)


def test_classifier_with_tied_embeddings_is_rejected(checkpoint_factory):
    directory = checkpoint_factory(tie_word_embeddings=True)
    write_weights(directory, read_weights(directory) | {"score.weight": torch.ones(1, 32)})
    assert "unused weights: score.weight" in read_load_error(directory)


def test_unknown_key_prefix_is_reported(checkpoint_factory):
    directory = checkpoint_factory()
    write_weights(directory, {f"student.{key}": tensor for key, tensor in read_weights(directory).items()})
    assert "student.lm_head.weight" in read_load_error(directory)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "prefix"),
    [("llama3", "_orig_mod."), ("gpt2", "module."), ("gpt_neox", "module._orig_mod.")],
)
def test_wrapper_prefixes_are_removed(checkpoint_factory, architecture, prefix):
    directory = checkpoint_factory(architecture)
    expected = compute_log_probabilities(directory)
    write_weights(directory, {prefix + key: tensor for key, tensor in read_weights(directory).items()})
    torch.testing.assert_close(compute_log_probabilities(directory), expected)


def test_multimodal_checkpoint_loads_with_and_without_a_wrapper_prefix(tiny_model_directory, tmp_path):
    text_config = create_tiny_hf_model("gemma3", vocab_size=TOKENIZER_VOCABULARY_SIZE).config.to_dict()
    vision_config = {
        "hidden_size": 8,
        "intermediate_size": 8,
        "num_hidden_layers": 1,
        "num_attention_heads": 1,
    }
    config = AutoConfig.for_model("gemma3", text_config=text_config, vision_config=vision_config)
    hf_model = create_random_hf_model(config)
    directory = save_checkpoint_with_tokenizer(hf_model, tiny_model_directory, tmp_path / "model")
    expected = compute_log_probabilities(directory)
    write_weights(directory, {f"_orig_mod.{key}": tensor for key, tensor in read_weights(directory).items()})
    torch.testing.assert_close(compute_log_probabilities(directory), expected)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "key", "dtype"),
    [
        ("gpt2", "transformer.h.0.attn.bias", torch.uint8),
        ("gpt2", "transformer.h.0.attn.masked_bias", torch.float32),
        ("gpt_neox", "gpt_neox.layers.0.attention.bias", torch.bool),
        ("llama3", "model.layers.0.self_attn.rotary_emb.inv_freq", torch.float32),
        ("llama3", "v_head.summary.weight", torch.float32),
        ("llama3", "medusa_head.0.1.weight", torch.float32),
        ("gemma3", "vision_tower.vision_model.post_layernorm.weight", torch.float32),
    ],
)
def test_tensors_that_cannot_affect_the_logits_are_accepted(checkpoint_factory, architecture, key, dtype):
    directory = checkpoint_factory(architecture)
    expected = compute_log_probabilities(directory)
    write_weights(directory, read_weights(directory) | {key: torch.ones(4, dtype=dtype)})
    torch.testing.assert_close(compute_log_probabilities(directory), expected)


@pytest.mark.parametrize("architecture", ["llama3", "gpt2", "gpt_neox", "gemma2"])
def test_stored_lm_head_is_used_despite_tie_word_embeddings(checkpoint_factory, architecture):
    directory = checkpoint_factory(architecture, tie_word_embeddings=False)
    update_json_file(directory / "config.json", tie_word_embeddings=True)
    hf_model = create_tiny_hf_model(
        architecture, vocab_size=TOKENIZER_VOCABULARY_SIZE, tie_word_embeddings=False
    )
    expected = compute_next_token_log_probs(Model(hf_model))
    torch.testing.assert_close(compute_log_probabilities(directory), expected, atol=1e-3, rtol=0)


def test_stored_head_that_equals_the_embeddings_is_tied(checkpoint_factory):
    directory = checkpoint_factory(tie_word_embeddings=True)
    weights = read_weights(directory)
    write_weights(directory, weights | {"lm_head.weight": weights["model.embed_tokens.weight"].clone()})
    hf_model = load_checkpoint_directory(directory)[0].hf_model
    assert hf_model.get_output_embeddings().weight is hf_model.get_input_embeddings().weight


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({"num_hidden_layers": 3}, "4 blocks, but config.num_hidden_layers=3"),
        ({"vocab_size": 90}, "97 rows, but config.vocab_size=90"),
    ],
)
def test_preloaded_model_with_a_stale_config_is_rejected(changes, expected):
    hf_model = create_tiny_hf_model("llama3")
    hf_model.config.update(changes)
    with pytest.raises(BenchError, match=expected):
        PreloadedModel.from_hf_model(hf_model)


def test_preloaded_model_without_its_int8_scales_is_rejected():
    hf_model = create_tiny_hf_model("llama3")
    weight = hf_model.model.layers[1].mlp.down_proj.weight
    weight.copy_((weight / weight.abs().max() * 127).round())
    with pytest.raises(BenchError, match=r"down_proj\.weight of block 1 holds only integers"):
        PreloadedModel.from_hf_model(hf_model)


def test_invalid_amateur_is_rejected_before_any_row_is_stored(tiny_cli, checkpoint_factory, tmp_path):
    update_json_file(checkpoint_factory() / "config.json", num_hidden_layers=3)
    result = tiny_cli("decoder=greedy,cd_amateur", "decoder.amateur=./model", "limit=2", status=2)
    assert "has unused weights" in result.err
    assert not any(path.read_text() for path in tmp_path.rglob("samples.jsonl"))
