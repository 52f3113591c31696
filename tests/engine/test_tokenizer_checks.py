"""Tokenizers that corrupt text or do not match the embeddings, and unusual ones that are valid."""

import shutil
import string

import pytest
from sentencepiece import SentencePieceTrainer
from tokenizers import BertWordPieceTokenizer, SentencePieceBPETokenizer
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from cale_bench import evaluate
from cale_bench.models.files import ModelFiles
from cale_bench.models.tokenizer_class import has_mislabelled_tokenizer
from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component, create_tiny_hf_model
from tests.support.tiny_checkpoints import (
    CHAT_TEMPLATE,
    TOKENIZER_VOCABULARY_SIZE,
    load_checkpoint_directory,
    read_load_error,
    update_json_file,
)

TEXT = "The river is long"
ALPHABET = [*map(chr, range(33, 127)), "\n"]


@pytest.fixture
def directory(tiny_model_directory, tmp_path):
    """A writable copy of the tiny checkpoint, which `model=model` selects."""
    return shutil.copytree(tiny_model_directory, tmp_path / "model")


def read_corpus():
    contexts = [row.context for row in build_component("dataset", "demo").load_splits(None).test]
    return [*contexts, f"a{string.digits}{string.ascii_letters}"]


def delete_tokenizer(directory):
    for path in directory.glob("tokenizer*"):
        path.unlink()


def save_trained_tokenizer(backend, directory, alphabet=ALPHABET):
    backend.train_from_iterator(
        read_corpus(),
        vocab_size=TOKENIZER_VOCABULARY_SIZE - 10,
        initial_alphabet=alphabet,
        show_progress=False,
    )
    backend.save(str(directory / "tokenizer.json"))
    PreTrainedTokenizerFast(tokenizer_file=str(directory / "tokenizer.json")).save_pretrained(directory)


def round_trip_text(directory, **settings):
    _, tokenizer = load_checkpoint_directory(directory, **settings)
    return tokenizer.decode(list(tokenizer.encode_plain(TEXT)))


@pytest.mark.parametrize("architecture", ["llama3", "gemma2", "gpt2", "gpt_neox", "qwen2", "mistral"])
def test_missing_tokenizer_is_rejected_with_the_vocab_size(tmp_path, architecture):
    create_tiny_hf_model(architecture, vocab_size=TOKENIZER_VOCABULARY_SIZE).save_pretrained(tmp_path)
    message = read_load_error(tmp_path)
    assert "has no tokenizer" in message
    assert "vocab_size=600" in message


def test_malformed_tokenizer_file_is_rejected(directory):
    update_json_file(directory / "tokenizer.json", model={"type": "BPE"})
    assert "could not load the tokenizer" in read_load_error(directory)


@pytest.mark.parametrize(
    ("file_name", "changes"),
    [
        ("tokenizer_config.json", {"tokenizer_class": "GemmaTokenizer"}),
        ("tokenizer.json", {"decoder": None}),
        ("tokenizer.json", {"pre_tokenizer": {"type": "Whitespace"}}),
    ],
)
def test_tokenizer_that_corrupts_text_is_rejected(directory, file_name, changes):
    update_json_file(directory / file_name, **changes)
    assert "fails the encode-decode check" in read_load_error(directory)


def test_byte_level_class_over_a_sentencepiece_vocabulary_is_rejected(directory):
    save_trained_tokenizer(SentencePieceBPETokenizer(), directory, [*ALPHABET, "\u0120"])  # spaces round-trip
    update_json_file(directory / "tokenizer_config.json", tokenizer_class="GPT2Tokenizer")
    assert "is byte-level, but its tokenizer.json is not" in read_load_error(directory)


def test_byte_level_tokenizer_labelled_as_llama_preserves_text(directory):
    """transformers 5.21 and earlier fail this test."""
    update_json_file(directory / "tokenizer_config.json", tokenizer_class="LlamaTokenizerFast")
    assert round_trip_text(directory) == TEXT


@pytest.mark.parametrize(
    ("model_type", "class_name", "is_byte_level", "expected"),
    [
        ("llama", "LlamaTokenizerFast", True, True),
        ("qwen3", "LlamaTokenizer", True, True),
        ("qwen2", "LlamaTokenizerFast", True, False),
        ("llama", "LlamaTokenizerFast", False, False),
        ("llama", "GPT2Tokenizer", True, False),
    ],
)
def test_mislabelled_tokenizers_are_detected(directory, model_type, class_name, is_byte_level, expected):
    if not is_byte_level:
        save_trained_tokenizer(SentencePieceBPETokenizer(), directory)
    update_json_file(directory / "config.json", model_type=model_type)
    update_json_file(directory / "tokenizer_config.json", tokenizer_class=class_name)
    assert has_mislabelled_tokenizer(ModelFiles.from_path(str(directory), "main")) == expected


def test_lowercasing_tokenizer_without_byte_fallback_loads(directory):
    save_trained_tokenizer(BertWordPieceTokenizer(lowercase=True), directory)
    assert round_trip_text(directory) == TEXT.lower()


def test_sentencepiece_model_loads_without_tokenizer_config(directory):
    delete_tokenizer(directory)
    with (directory / "tokenizer.model").open("wb") as file:
        SentencePieceTrainer.train(
            sentence_iterator=iter(read_corpus()),
            model_writer=file,
            model_type="bpe",
            vocab_size=TOKENIZER_VOCABULARY_SIZE,
            byte_fallback=True,
        )
    assert round_trip_text(directory).strip() == TEXT


@pytest.mark.parametrize("vocab_size", [590, 5000])
def test_vocabulary_size_mismatch_is_rejected_with_both_sizes(directory, vocab_size):
    create_tiny_hf_model("llama3", vocab_size=vocab_size).save_pretrained(directory)
    assert f"has 600 tokens, but the model has vocab_size={vocab_size}" in read_load_error(directory)


def test_padded_embeddings_load(directory):
    create_tiny_hf_model("llama3", vocab_size=1024).save_pretrained(directory)
    assert round_trip_text(directory) == TEXT


@pytest.mark.parametrize("role", ["system", "user", "assistant"])
def test_template_token_without_an_embedding_is_rejected_only_in_chat(directory, role):
    template = CHAT_TEMPLATE.replace("<|end|>", "{% if m.role == '" + role + "' %}<|turn|>{% endif %}<|end|>")
    tokenizer = AutoTokenizer.from_pretrained(directory, chat_template=template)
    tokenizer.add_tokens(["<|turn|>"], special_tokens=True)
    tokenizer.save_pretrained(directory)
    assert "601 tokens, but the model has vocab_size=600, so '<|turn|>'" in read_load_error(directory)
    assert round_trip_text(directory, chat=False) == TEXT


def test_bos_token_without_an_embedding_is_rejected(directory):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.add_special_tokens({"bos_token": "<bos>"})
    tokenizer.add_bos_token = True
    tokenizer.save_pretrained(directory)
    assert "'<bos>' (id 600)" in read_load_error(directory)


@pytest.mark.slow
@pytest.mark.parametrize("chat", [False, True])
def test_special_tokens_that_no_prompt_can_contain_are_accepted(tiny_cli, directory, tmp_path, chat):
    tokenizer = AutoTokenizer.from_pretrained(directory, chat_template=CHAT_TEMPLATE)
    tokenizer.add_special_tokens({"pad_token": "[PAD]", "extra_special_tokens": ["<image_soft_token>"]})
    tokenizer.save_pretrained(directory)
    (tmp_path / "rows.csv").write_text("question,answer\nIs [PAD] an <image_soft_token>?,no\n")
    assert tiny_cli("model=model", f"model.chat={chat}", "dataset=./rows.csv").computed == 1


def test_preloaded_tokenizer_is_checked_before_any_row_is_stored(directory, tmp_path):
    tokenizer = AutoTokenizer.from_pretrained(directory)
    tokenizer.add_tokens(["Oslo"])
    hf_model = create_tiny_hf_model("llama3", vocab_size=TOKENIZER_VOCABULARY_SIZE)
    with pytest.raises(BenchError, match="601 tokens, but the model has vocab_size=600, so 'Oslo'"):
        evaluate(hf_model, "demo", tokenizer=tokenizer, out=tmp_path / "runs")
    assert not any(path.read_text() for path in tmp_path.rglob("samples.jsonl"))
