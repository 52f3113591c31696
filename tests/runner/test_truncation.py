"""Truncation of a context to the model's maximum sequence length."""

from bisect import bisect_right
from dataclasses import replace

import pytest
from transformers import AutoTokenizer

from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.runner.prompts import encode_prompt
from cale_bench.tasks.data.rows import make_row
from tests.support.builders import build_component

MAX_NEW_TOKENS = 32  # of the task below


@pytest.mark.slow
@pytest.mark.parametrize("separator", [" ", "", " \n "])
def test_truncation_matches_binary_search_and_encodes_only_a_prefix(
    tiny_model_directory, monkeypatch, separator
):
    task = build_component("dataset", "squad", length="free")
    tokenizer = Tokenizer(AutoTokenizer.from_pretrained(tiny_model_directory), False, None)
    demo_rows = build_component("dataset", "demo").load_splits(None).test
    words = " ".join(row.context for row in demo_rows).split()
    row = make_row("Who?", separator.join(words * 5), ["x"])
    original_encode = tokenizer.encode
    encoded_lengths = []

    def record_length_and_encode(conversation):
        encoded_lengths.append(len(conversation.user))
        return original_encode(conversation)

    def count_prompt_tokens(context_length):
        truncated_row = replace(row, context=row.context[:context_length])
        return len(original_encode(task.build_conversation(truncated_row)))

    monkeypatch.setattr(tokenizer, "encode", record_length_and_encode)
    for max_length in range(150, 400, 37):
        expected_length = bisect_right(
            range(1, len(row.context)), max_length - MAX_NEW_TOKENS, key=count_prompt_tokens
        )
        assert encode_prompt(task, row, tokenizer, max_length).row.context == row.context[:expected_length]
    assert max(encoded_lengths) < len(row.context) / 10
