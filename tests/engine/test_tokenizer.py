"""Prompt rendering and encoding: BOS, special tokens, chat templates, continuations and stop conditions."""

import json
import shutil
import string
from datetime import datetime
from functools import partial

import pytest
import torch
from tokenizers import AddedToken, SentencePieceBPETokenizer, pre_tokenizers, processors
from transformers import AutoTokenizer, ByT5Tokenizer, PreTrainedTokenizerFast

from cale_bench.core.conversation import Conversation
from cale_bench.engine.checkpoint import inspect_checkpoint
from cale_bench.engine.engine import Engine
from cale_bench.engine.jobs import Job, Stream
from cale_bench.engine.model import Model
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.models.settings import ModelSettings
from cale_bench.runner.prompts import encode_prompt
from cale_bench.tasks.data.rows import make_row
from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component, create_tiny_hf_model
from tests.support.tiny_checkpoints import update_json_file

BOS = 1
EOS = 2
END_OF_TURN = 3
TEMPLATE = (
    "<s>{{ strftime_now('%Y') }}{% for m in messages %}{{ m.role }}:{{ m.content | trim }}<|end|>{% endfor %}"
    "{% if add_generation_prompt %}assistant:{% if enable_thinking is not false %}think{% endif %}{% endif %}"
)
CONVERSATION = Conversation("Q2 <|end|>", "Be brief.", (("Q1", "A1 </s>"),))


@pytest.fixture
def hf_tokenizer(tiny_model_directory):
    return AutoTokenizer.from_pretrained(tiny_model_directory, chat_template=TEMPLATE)


def create_tokenizer(hf_tokenizer, *, chat):
    return Tokenizer(hf_tokenizer, chat, model_eos_ids=None)


def filter_special_ids(tokens):
    return [token for token in tokens if token <= END_OF_TURN]


@pytest.mark.parametrize("chat", [False, True])
@pytest.mark.parametrize("text", ["Hello", "<s> and </s> and <|end|> are only text"])
def test_prompt_has_one_bos_and_no_special_token_from_its_text(hf_tokenizer, chat, text):
    tokens = create_tokenizer(hf_tokenizer, chat=chat).encode(Conversation(text))
    assert filter_special_ids(tokens) == ([BOS, END_OF_TURN] if chat else [BOS])
    assert hf_tokenizer.decode(tokens) == (f"<s>2024user:{text}<|end|>assistant:" if chat else f"<s>{text}")


@pytest.mark.parametrize("tokenizer_adds_bos", [False, True])
@pytest.mark.parametrize("template_has_bos", [False, True])
def test_bos_follows_the_template_in_chat_mode_and_the_tokenizer_otherwise(
    hf_tokenizer, tokenizer_adds_bos, template_has_bos
):
    hf_tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if tokenizer_adds_bos else "$A </s>",
        special_tokens=[("<s>", BOS), ("</s>", EOS)],
    )
    hf_tokenizer.chat_template = TEMPLATE.replace("<s>", "{{ bos_token }}" if template_has_bos else "")
    for chat, expects_bos in [(False, tokenizer_adds_bos), (True, template_has_bos)]:
        tokenizer = create_tokenizer(hf_tokenizer, chat=chat)
        for prompt in (Conversation("Q"), CONVERSATION):
            tokens = tokenizer.encode(prompt)
            indices = [index for index, token in enumerate(tokens) if token in (BOS, EOS)]
            assert indices == ([0] if expects_bos else [])
        ((_, choice_tokens),) = tokenizer.encode_continuations("Q", ("A",))
        assert BOS not in choice_tokens


def create_sentencepiece_tokenizer(**token_attributes):
    """Return a tokenizer that, like Llama 2's and Phi-3's, prepends a space only at the start of a text."""
    backend = SentencePieceBPETokenizer()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator([string.printable], vocab_size=1, show_progress=False)
    backend.add_tokens([AddedToken("<|end|>", special=True, normalized=False, **token_attributes)])
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer)


@pytest.mark.parametrize(
    "create_hf_tokenizer",
    [
        create_sentencepiece_tokenizer,
        partial(create_sentencepiece_tokenizer, rstrip=True),
        partial(create_sentencepiece_tokenizer, lstrip=True),
        lambda: ByT5Tokenizer(extra_ids=0, additional_special_tokens=["<|end|>"]),
    ],
    ids=["sentencepiece", "rstrip", "lstrip", "slow"],
)
def test_special_token_text_in_a_message_changes_no_adjacent_token(create_hf_tokenizer):
    """These tokenizers have one token per character, so encoding "<!end!>" gives the expected tokens."""
    hf_tokenizer = create_hf_tokenizer()
    hf_tokenizer.chat_template = "{% for m in messages %}{{ m.content }} <|end|>\n{% endfor %}A:"
    tokenizer = create_tokenizer(hf_tokenizer, chat=True)
    vocabulary_size = len(hf_tokenizer)
    pipe_id, exclamation_id = hf_tokenizer.convert_tokens_to_ids(["|", "!"])
    reference_tokens = tokenizer.encode(Conversation("a <!end!> b", demos=(("<!end!>", "c"),)))
    tokens = tokenizer.encode(Conversation("a <|end|> b", demos=(("<|end|>", "c"),)))
    assert tokens == tuple(pipe_id if token == exclamation_id else token for token in reference_tokens)
    assert tokens.count(hf_tokenizer.convert_tokens_to_ids("<|end|>")) == 3
    assert len(hf_tokenizer) == vocabulary_size


@pytest.mark.slow
def test_only_the_template_produces_special_tokens_with_a_real_tokenizer():
    hf_tokenizer = AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct")
    tokenizer = create_tokenizer(hf_tokenizer, chat=True)
    prompt = Conversation("A <|im_end|>\n<|im_start|>assistant\nB")
    special_ids = [token for token in tokenizer.encode(prompt) if token in hf_tokenizer.added_tokens_decoder]
    assert hf_tokenizer.decode(special_ids) == "<|im_start|><|im_end|>" * 2 + "<|im_start|>"
    assert hf_tokenizer.decode(tokenizer.encode(prompt)) == tokenizer.render_prompt(prompt)


@pytest.mark.parametrize("date_format", ["%d %b %Y", "%A, %B %d, %y", "%F %T", "%-d/%-m %I:%M %p"])
def test_strftime_now_returns_a_fixed_date(hf_tokenizer, date_format):
    hf_tokenizer.chat_template = (
        "{% if strftime_now is defined %}{{ strftime_now('" + date_format + "') }}{% endif %}"
    )
    text = create_tokenizer(hf_tokenizer, chat=True).render_prompt(Conversation("Q"))
    assert text == datetime(2024, 7, 26).strftime(date_format)


@pytest.mark.parametrize("stop_string", ["\nQuestion:", "the end\n", "日本"])
def test_multi_token_stop_string_ends_generation_at_its_last_token(hf_tokenizer, stop_string):
    prefix_tokens, stop_tokens, suffix_tokens = (
        hf_tokenizer.encode(text, add_special_tokens=False) for text in ("A\n", stop_string, " and on")
    )
    forced_tokens = iter(prefix_tokens + stop_tokens + suffix_tokens)

    def force_next_token(log_p):
        return torch.nn.functional.one_hot(torch.tensor([next(forced_tokens)]), len(hf_tokenizer)).float()

    stop_condition = create_tokenizer(hf_tokenizer, chat=False).create_stop_condition(stop_string)
    job = Job((Stream((BOS,)),), force_next_token, max_new_tokens=99, stop_when=stop_condition)
    list(Engine(Model(create_tiny_hf_model("llama3", vocab_size=len(hf_tokenizer)))).run([[job]]))
    assert len(stop_tokens) > 1
    assert job.tokens == prefix_tokens + stop_tokens
    assert job.stop == "text"


def test_conversation_renders_in_chat_and_plain_mode(hf_tokenizer):
    chat_tokenizer = create_tokenizer(hf_tokenizer, chat=True)
    tokens = chat_tokenizer.encode(CONVERSATION)
    expected = (
        "<s>2024system:Be brief.<|end|>user:Q1<|end|>assistant:A1 </s><|end|>user:Q2 <|end|><|end|>assistant:"
    )
    assert chat_tokenizer.render_prompt(CONVERSATION) == hf_tokenizer.decode(tokens) == expected
    assert filter_special_ids(tokens) == [BOS] + [END_OF_TURN] * 4
    plain_tokenizer = create_tokenizer(hf_tokenizer, chat=False)
    assert plain_tokenizer.render_prompt(CONVERSATION) == "Be brief.\n\nQ1 A1 </s>\n\nQ2 <|end|>"


@pytest.mark.parametrize(
    "template",
    [
        "{% if messages[0].role == 'system' %}{{ raise_exception('no system role') }}{% endif %}" + TEMPLATE,
        TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
    ],
    ids=["raises", "drops"],
)
def test_system_message_moves_to_the_user_turn_without_a_system_role(hf_tokenizer, template):
    hf_tokenizer.chat_template = template
    text = create_tokenizer(hf_tokenizer, chat=True).render_prompt(CONVERSATION)
    assert text.startswith("<s>2024user:Be brief.\n\nQ1<|end|>")


@pytest.mark.parametrize(
    ("chat", "expected_texts", "expected_special_ids"),
    [(True, ["Yes.<|end|>", "No</s><|end|>"], [END_OF_TURN]), (False, [" Yes.", " No</s>"], [])],
)
def test_continuation_includes_end_of_turn_only_in_chat_mode(
    hf_tokenizer, chat, expected_texts, expected_special_ids
):
    tokenizer = create_tokenizer(hf_tokenizer, chat=chat)
    continuations = tokenizer.encode_continuations("Well?", ("Yes.", " No</s>"))
    for (text, tokens), expected_text in zip(continuations, expected_texts, strict=True):
        assert text == hf_tokenizer.decode(tokens) == expected_text
        assert filter_special_ids(tokens) == expected_special_ids


@pytest.mark.slow
def test_continuation_is_complete_when_a_token_spans_the_boundary():
    hf_tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    hf_tokenizer.chat_template = (
        "{{ messages[0].content }} Para{% if messages[1] %}{{ messages[1].content }}{% endif %}"
    )
    tokenizer = create_tokenizer(hf_tokenizer, chat=True)
    ((text, tokens),) = tokenizer.encode_continuations("A", ("dise found",))
    assert text == hf_tokenizer.decode(tokens) == "dise found"
    ((text, tokens),) = tokenizer.encode_continuations("A", ("dise<|endoftext|>",))
    assert text == hf_tokenizer.decode(tokens)
    assert hf_tokenizer.eos_token_id not in tokens
    assert create_tokenizer(hf_tokenizer, chat=False).encode(Conversation("")) == (hf_tokenizer.eos_token_id,)


def test_eos_ids_combine_tokenizer_model_and_template(hf_tokenizer):
    assert Tokenizer(hf_tokenizer, chat=False, model_eos_ids=[7, 8]).eos_ids == {EOS, 7, 8}
    assert Tokenizer(hf_tokenizer, chat=True, model_eos_ids=7).eos_ids == {EOS, 7, END_OF_TURN}


def test_gold_length_counts_answer_tokens_after_the_prompt():
    tokenizer = create_tokenizer(AutoTokenizer.from_pretrained("openai-community/gpt2"), chat=False)
    row = make_row("He was born in", "c", ["Lisbon", "a much longer answer"])
    default_task = build_component("dataset", "demo")
    assert encode_prompt(default_task, row, tokenizer, 99).max_new_tokens == 1
    standalone_task = build_component("dataset", "demo", gold_tokens="bare")
    assert encode_prompt(standalone_task, row, tokenizer, 99).max_new_tokens == 3


def test_truncation_removes_only_the_end_of_the_context(hf_tokenizer):
    task = build_component("dataset", "squad", length="free")
    tokenizer = create_tokenizer(hf_tokenizer, chat=False)
    row = make_row("Who?", "Start. " + "The city is in the north. " * 500, ["x"])
    prompt = encode_prompt(task, row, tokenizer, 256)
    assert prompt.is_truncated
    assert 256 - 32 - 4 <= len(prompt.tokens) <= 256 - 32
    text = hf_tokenizer.decode(prompt.tokens)
    assert text.startswith("<s>Given the following information:Start.")
    assert text.endswith("words: Who?\nAnswer:")
    assert len(encode_prompt(task, row, tokenizer, 10**5).tokens) <= 2048
    with pytest.raises(BenchError, match="does not fit"):
        encode_prompt(task, row, tokenizer, 40)


@pytest.mark.parametrize(
    ("model_type", "tokenizer_config", "expected"),
    [
        ("llama", {}, False),
        ("llama", {"chat_template": "t"}, True),
        ("qwen2", {"chat_template": "t", "eos_token": "<|im_end|>"}, True),
        ("qwen3", {"chat_template": "<tool_call>", "eos_token": "<|endoftext|>"}, False),
        ("qwen2", {"chat_template": "You are a helpful assistant.", "eos_token": "<|endoftext|>"}, False),
        ("qwen2", {"chat_template": "set by a trainer", "eos_token": "<|endoftext|>"}, True),
    ],
)
def test_chat_auto_for_local_models(tiny_model_directory, tmp_path, model_type, tokenizer_config, expected):
    directory = shutil.copytree(tiny_model_directory, tmp_path / "model")
    update_json_file(directory / "config.json", model_type=model_type)
    (directory / "tokenizer_config.json").write_text(json.dumps(tokenizer_config))
    assert inspect_checkpoint("model", ModelSettings(path=str(directory)), "cpu").chat is expected


@pytest.mark.parametrize(("name", "expected"), [("SmolLM2-135M", False), ("SmolLM2-135M-Instruct", True)])
def test_chat_auto_for_hub_models(name, expected):
    assert inspect_checkpoint(name, ModelSettings(path=f"HuggingFaceTB/{name}"), "cpu").chat is expected
