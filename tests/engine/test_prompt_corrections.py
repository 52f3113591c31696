"""Corrections for open reasoning blocks and for trailing spaces in prompts, and their cache keys."""

import json
import shutil
from pathlib import Path

import pytest
from transformers import AutoTokenizer

from cale_bench.core.conversation import Conversation
from cale_bench.engine.checkpoint import inspect_checkpoint
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.models.settings import ModelSettings
from cale_bench.runner.model_key import compute_model_key
from cale_bench.utils.hashing import compute_digest
from tests.support.builders import build_component, read_stored_cells
from tests.support.scripted_models import save_scripted_model
from tests.support.tiny_checkpoints import update_json_file

TURNS_TEMPLATE = "{% for m in messages %}[{{ m.role }}]{{ m.content }}<|end|>{% endfor %}"
HYBRID_SUFFIX = "{% if enable_thinking is false %}{{ '<think>\\n\\n</think>\\n\\n' }}{% endif %}"
REASONING_SCRIPT = ["<think>\n", "Maybe Lima", "</think>\n\n", "Oslo"]


def build_template(suffix):
    return TURNS_TEMPLATE + "{% if add_generation_prompt %}[assistant]" + suffix + "{% endif %}"


def inspect_directory(directory):
    return inspect_checkpoint("model", ModelSettings(path=str(directory), dtype="float32"), "cpu")


def write_dataset():
    """Write a one-row dataset to the working directory, and return the arguments that evaluate it."""
    Path("rows.jsonl").write_text(json.dumps({"question": "Where?", "context": "Oslo.", "answer": "Oslo"}))
    return "dataset=rows.jsonl", "model.dtype=float32", "out=runs"


@pytest.mark.parametrize(
    ("suffix", "expected_block"),
    [
        ("{{ '<think>\\n' }}", "<think>\n\n</think>\n\n"),
        ("<think>", "<think>\n\n</think>\n\n"),
        ("[THINK]", "[THINK]\n\n[/THINK]\n\n"),
        (HYBRID_SUFFIX, "<think>\n\n</think>\n\n"),
        ("<think></think>", "<think></think>"),
        ("{# it removes reasoning up to </think> #}", "<think>\n\n</think>\n\n"),
        ("", ""),
    ],
)
def test_generation_prompt_ends_with_a_closed_reasoning_block(tiny_model_directory, suffix, expected_block):
    hf_tokenizer = AutoTokenizer.from_pretrained(tiny_model_directory, chat_template=build_template(suffix))
    tokenizer = Tokenizer(hf_tokenizer, chat=True, model_eos_ids=None)
    prompt = Conversation("Is <|end|> or <think> a tag? <think>", demos=(("a", "b"),))
    expected_text = f"[user]a<|end|>[assistant]b<|end|>[user]{prompt.user}<|end|>[assistant]{expected_block}"
    assert tokenizer.render_prompt(prompt) == hf_tokenizer.decode(tokenizer.encode(prompt)) == expected_text
    assert hf_tokenizer.convert_tokens_to_ids("<|end|>") in tokenizer.eos_ids
    ((text, token_ids),) = tokenizer.encode_continuations("Where?", ("Oslo",))
    assert text == hf_tokenizer.decode(token_ids) == "Oslo<|end|>"
    assert tokenizer.encode_answer_prefix("Where?", "Oslo") == token_ids[:1]


def test_template_with_a_block_only_in_assistant_messages_is_unchanged(tiny_model_directory):
    """Qwen3-Instruct-2507 has such a template, and does not reason."""
    template = build_template("").replace("]{{", "]{{ '<think></think>' if m.role == 'assistant' }}{{")
    hf_tokenizer = AutoTokenizer.from_pretrained(tiny_model_directory, chat_template=template)
    tokenizer = Tokenizer(hf_tokenizer, chat=True, model_eos_ids=None)
    assert tokenizer.render_prompt(Conversation("a")) == "[user]a<|end|>[assistant]"


def test_reasoning_model_answers_without_reasoning(cli, tiny_model_directory, tmp_path):
    template = build_template("{{ '<think>\\n' }}")
    directory = save_scripted_model(tmp_path / "reasoner", tiny_model_directory, REASONING_SCRIPT, template)
    cli(f"model={directory}", *write_dataset())
    record, (sample,) = read_stored_cells(Path("runs"))["none+greedy"]
    assert sample["output"] == "Oslo"
    assert record["metrics"]["em"] == 100


def test_model_that_generates_a_reasoning_tag_is_rejected(cli, tiny_model_directory, tmp_path):
    script = ["[assistant]", *REASONING_SCRIPT]
    directory = save_scripted_model(tmp_path / "reasoner", tiny_model_directory, script, build_template(""))
    assert "starts its output with <think>" in cli(f"model={directory}", *write_dataset(), status=2).err
    assert not any(path.read_text() for path in Path("runs").rglob("samples.jsonl"))


def test_mislabelled_tokenizer_changes_the_cache_key(tiny_model_directory, tmp_path):
    directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    for tokenizer_class, is_mislabelled in [("LlamaTokenizerFast", True), ("GPT2Tokenizer", False)]:
        update_json_file(directory / "tokenizer_config.json", tokenizer_class=tokenizer_class)
        checkpoint = inspect_directory(directory)
        release_key = compute_digest(2, checkpoint.files.version, "float32", False)
        assert (checkpoint.compute_key(is_completion=False) != release_key) == is_mislabelled


@pytest.mark.parametrize(("suffix", "is_corrected"), [("<think>", True), (HYBRID_SUFFIX, False), ("", False)])
def test_only_a_corrected_template_changes_the_cache_key(
    tiny_model_directory, tmp_path, suffix, is_corrected
):
    directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    update_json_file(directory / "tokenizer_config.json", chat_template=build_template(suffix))
    checkpoint = inspect_directory(directory)
    question_key = compute_model_key(checkpoint, build_component("dataset", "squad"))
    assert (question_key != checkpoint.compute_key(is_completion=False)) == is_corrected
    completion_key = compute_model_key(checkpoint, build_component("dataset", "demo"))
    assert completion_key == checkpoint.compute_key(is_completion=True)


@pytest.mark.parametrize("merges_spaces", [False, True])
def test_last_turn_is_tokenized_like_a_demonstration(tiny_model_directory, tmp_path, merges_spaces):
    hf_tokenizer = AutoTokenizer.from_pretrained(tiny_model_directory)
    if merges_spaces:
        hf_tokenizer.add_tokens(["  "])  # Gemma's tokenizer has this token
    tokenizer = Tokenizer(hf_tokenizer, chat=False, model_eos_ids=None)
    turn = "Question: who\nAnswer: "
    prompt = Conversation(turn, demos=((turn, "Ann"),))
    token_ids = tokenizer.encode(prompt)
    turn_ids = tokenizer.encode_plain(tokenizer.render_prompt(prompt).rpartition("\n\n")[2])
    assert token_ids[: len(turn_ids)] == turn_ids
    assert tokenizer.render_prompt(prompt).endswith("Answer:" if merges_spaces else "Answer: ")

    directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    hf_tokenizer.save_pretrained(directory)
    update_json_file(directory / "config.json", vocab_size=len(hf_tokenizer))
    checkpoint = inspect_directory(directory)
    tasks = (
        build_component("dataset", "nq_open"),
        build_component("dataset", "nq_open", shots=0),
        build_component("dataset", "triviaqa"),
    )
    uncorrected_key = checkpoint.compute_key(is_completion=False)
    changed_keys = [compute_model_key(checkpoint, task) != uncorrected_key for task in tasks]
    assert changed_keys == [merges_spaces, False, False]


def test_local_qwen_model_with_the_default_template_may_be_a_chat_model(tiny_model_directory, tmp_path):
    directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    update_json_file(directory / "config.json", model_type="qwen2")
    update_json_file(
        directory / "tokenizer_config.json", eos_token="<|endoftext|>", chat_template="<tool_call>"
    )
    checkpoint = inspect_directory(directory)
    assert checkpoint.may_be_chat_model
    assert not checkpoint.chat
