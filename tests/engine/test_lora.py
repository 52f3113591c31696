"""Loads a LoRA adapter's directory as `model=`. The reference is peft's unmerged forward pass."""

import json
import shutil
import sys

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoTokenizer

from cale_bench.metrics.encoders import fetch_encoder
from cale_bench.utils.errors import BenchError
from tests.support.builders import (
    compute_next_token_log_probs,
    create_prompt_pairs,
    create_tiny_hf_model,
    read_stored_cells,
)
from tests.support.lora_adapters import save_adapter
from tests.support.tiny_checkpoints import (
    CHAT_TEMPLATE,
    TOKENIZER_VOCABULARY_SIZE,
    load_checkpoint_directory,
    read_load_error,
    save_checkpoint_with_tokenizer,
    update_json_file,
)

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning:peft")
WEIGHTS_FILE = "adapter_model.safetensors"
CONFIG_FILE = "adapter_config.json"


@pytest.fixture
def adapter_directory(tiny_model_directory, tmp_path):
    """An adapter in ./adapter, whose base model is a writable copy of the tiny checkpoint in ./base."""
    save_adapter(shutil.copytree(tiny_model_directory, tmp_path / "base"), tmp_path / "adapter")
    return tmp_path / "adapter"


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "settings"),
    [
        ("llama3", {}),
        ("gpt2", {}),
        ("phi3", {"use_dora": True}),
        ("llama3", {"target_modules": ["lm_head"]}),
        ("gemma3", {"target_modules": ["embed_tokens"]}),
        ("llama3", {"target_modules": ["embed_tokens"], "ensure_weight_tying": True}),
        ("llama3", {"modules_to_save": ["lm_head"]}),
        ("llama3", {"trainable_token_indices": [3, 4, 5]}),
    ],
)
def test_merged_model_matches_peft(tiny_model_directory, tmp_path, architecture, settings):
    base_model = create_tiny_hf_model(
        architecture, vocab_size=TOKENIZER_VOCABULARY_SIZE, tie_word_embeddings=True
    )
    base_directory = save_checkpoint_with_tokenizer(base_model, tiny_model_directory, tmp_path / "base")
    peft_model = save_adapter(base_directory, tmp_path / "adapter", **settings)
    original_weights = (base_directory / "model.safetensors").read_bytes()
    model, _ = load_checkpoint_directory(tmp_path / "adapter")
    input_ids = torch.tensor([create_prompt_pairs()[0][0]])
    expected = peft_model(input_ids).logits[0, -1].log_softmax(-1)
    base_log_p = base_model(input_ids).logits[0, -1].log_softmax(-1)
    torch.testing.assert_close(compute_next_token_log_probs(model), expected, atol=1e-3, rtol=0)
    assert (expected - base_log_p).abs().max() > 0.1
    assert (base_directory / "model.safetensors").read_bytes() == original_weights


@pytest.mark.slow
def test_changed_adapter_or_base_weights_create_a_new_run(tiny_cli, adapter_directory, tmp_path):
    def count_computed_rows():
        return tiny_cli("model=adapter", "limit=2").computed

    assert count_computed_rows() == 2
    assert count_computed_rows() == 0
    save_adapter(tmp_path / "base", adapter_directory, seed=1)
    assert count_computed_rows() == 2
    create_tiny_hf_model("mistral", vocab_size=TOKENIZER_VOCABULARY_SIZE).save_pretrained(tmp_path / "base")
    assert count_computed_rows() == 2
    assert len({json.loads(path.read_text())["id"] for path in tmp_path.rglob("run.json")}) == 3


@pytest.mark.slow
def test_chat_template_of_the_adapter_is_used(tiny_cli, adapter_directory, tiny_model_directory, tmp_path):
    AutoTokenizer.from_pretrained(tiny_model_directory, chat_template=CHAT_TEMPLATE).save_pretrained(
        adapter_directory
    )
    tiny_cli("model=adapter", "model.chat=true", "limit=1")
    _, samples = read_stored_cells(tmp_path / "runs")["none+greedy"]
    assert samples[0]["prompt"].endswith("[assistant]")


def read_adapter_weights(directory):
    return {key: tensor.clone() for key, tensor in load_file(directory / WEIGHTS_FILE).items()}


def convert_to_pickle(directory):
    torch.save(read_adapter_weights(directory), directory / "adapter_model.bin")
    (directory / WEIGHTS_FILE).unlink()


def remove_first_tensor(directory):
    weights = read_adapter_weights(directory)
    del weights[next(iter(weights))]
    save_file(weights, directory / WEIGHTS_FILE)


def copy_base_model(directory):
    shutil.copytree(directory.parent / "base", directory, dirs_exist_ok=True)


def create_config_update(**changes):
    return lambda directory: update_json_file(directory / CONFIG_FILE, **changes)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("corrupt_adapter", "message"),
    [
        (convert_to_pickle, "Pickled"),
        (remove_first_tensor, "missing adapter keys"),
        (create_config_update(r=3), "could not merge"),
        (create_config_update(target_modules=["absent"]), "could not merge"),
        (create_config_update(peft_type="PREFIX_TUNING"), "not a plain LoRA"),
        (create_config_update(layer_replication=[[0, 4], [2, 4]]), "not a plain LoRA"),
        (create_config_update(base_model_name_or_path=None), "specifies no base model"),
        (create_config_update(base_model_name_or_path="./missing"), "base_model_name_or_path in"),
        (create_config_update(base_model_name_or_path="./adapter"), "contains an adapter"),
        (copy_base_model, "contains both"),
    ],
)
def test_invalid_adapter_is_rejected(tiny_cli, adapter_directory, corrupt_adapter, message):
    corrupt_adapter(adapter_directory)
    assert message in tiny_cli("model=adapter", "limit=1", status=2).err


@pytest.mark.slow
@pytest.mark.parametrize(
    "key",
    [
        "base_model.model.model.layers.9.self_attn.q_proj.lora_A.weight",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_magnitude_vector",
        "base_model.model.model.layers.0.self_attn.q_proj.lora_B.bias",
        "base_model.model.model.layers.0.self_attn.q_proj.base_layer.bias",
        "base_model.model.score.weight",
    ],
)
def test_adapter_weight_that_matches_no_layer_is_rejected(adapter_directory, key):
    save_file(
        read_adapter_weights(adapter_directory) | {key: torch.ones(2, 32)}, adapter_directory / WEIGHTS_FILE
    )
    assert "matches no layer" in read_load_error(adapter_directory)


def test_adapter_with_integer_weights_is_rejected(adapter_directory):
    weights = {
        name: tensor.to(torch.int8) for name, tensor in load_file(adapter_directory / WEIGHTS_FILE).items()
    }
    save_file(weights, adapter_directory / WEIGHTS_FILE)
    assert "has dtype I8" in read_load_error(adapter_directory)


def test_larger_adapter_tokenizer_is_rejected_with_both_sizes(adapter_directory, tiny_model_directory):
    tokenizer = AutoTokenizer.from_pretrained(tiny_model_directory)
    tokenizer.add_tokens(["Oslo"])
    tokenizer.save_pretrained(adapter_directory)
    assert "601 tokens, but the model has vocab_size=600" in read_load_error(adapter_directory)


def test_resized_adapter_embeddings_are_rejected_with_both_sizes(tiny_model_directory, tmp_path):
    resized_model = create_tiny_hf_model("llama3", vocab_size=608)
    base_directory = save_checkpoint_with_tokenizer(resized_model, tiny_model_directory, tmp_path / "base")
    save_adapter(base_directory, tmp_path / "adapter", modules_to_save=["embed_tokens"])
    create_tiny_hf_model("llama3", vocab_size=TOKENIZER_VOCABULARY_SIZE).save_pretrained(base_directory)
    assert "[608, 32] in the adapter, but [600, 32] in the model" in read_load_error(tmp_path / "adapter")


def test_merge_keeps_a_stored_lm_head_despite_tie_word_embeddings(adapter_directory, tmp_path):
    expected = compute_next_token_log_probs(load_checkpoint_directory(adapter_directory)[0])
    update_json_file(tmp_path / "base" / "config.json", tie_word_embeddings=True)
    torch.testing.assert_close(
        compute_next_token_log_probs(load_checkpoint_directory(adapter_directory)[0]), expected
    )


def test_missing_peft_reports_the_install_command(tiny_cli, adapter_directory, monkeypatch):
    monkeypatch.setitem(sys.modules, "peft", None)
    assert "pip install peft" in tiny_cli("model=adapter", "limit=1", status=2).err


def test_adapter_is_rejected_as_a_scorer(adapter_directory):
    with pytest.raises(BenchError, match="is a LoRA adapter"):
        fetch_encoder(str(adapter_directory))
