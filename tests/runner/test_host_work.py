"""Work outside the engine is not repeated, and each optimization matches a straightforward reference."""

import json
import random
import re
import tracemalloc
from itertools import product

import pandas as pd
import pytest
from tokenizers import AddedToken, SentencePieceBPETokenizer, pre_tokenizers
from transformers import AutoTokenizer, PreTrainedTokenizerFast

from cale_bench.core.conversation import Conversation
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.models.files import ModelFiles
from cale_bench.report.comparison import SampleScores
from cale_bench.report.formats.csv_format import render_csv
from cale_bench.runner import inference, splits
from cale_bench.runner.fitting import measurement_cache
from cale_bench.store.cell_writer import CellWriter
from cale_bench.store.run import SampleKeys
from cale_bench.tasks.dco.protocol import BLANK_LINE_AFTER_TEXT
from cale_bench.utils.files import write_atomically
from tests.support.run_records import build_run_record
from tests.support.tiny_checkpoints import CHAT_TEMPLATE


@pytest.fixture(scope="module")
def gpt2_tokenizer():
    return Tokenizer(AutoTokenizer.from_pretrained("openai-community/gpt2"), False, None)


@pytest.mark.slow
@pytest.mark.parametrize("pattern", ["\n", BLANK_LINE_AFTER_TEXT, r"\S.*\n", r"\.|\n", r"\n\S", "€"])
def test_stop_condition_matches_a_search_of_the_full_text(gpt2_tokenizer, pattern):
    random_generator = random.Random(0)
    stop_condition = gpt2_tokenizer.create_stop_condition(pattern)
    vocabulary = [
        *gpt2_tokenizer.encode_plain("a b. €\n\n c\n \t日本"),
        *gpt2_tokenizer.encode_plain("\n\n"),
        *gpt2_tokenizer.eos_ids,
    ]
    for _ in range(200):
        tokens = random_generator.choices(vocabulary, k=20)
        prefixes = [tokens[:end] for end in range(1, 21)]
        matches = (prefix for prefix in prefixes if re.search(pattern, gpt2_tokenizer.decode(prefix)))
        assert next(filter(stop_condition, prefixes), None) == next(matches, None)


def test_long_line_is_not_decoded_at_every_step(gpt2_tokenizer, record_calls):
    tokens = list(gpt2_tokenizer.encode_plain(" one two" * 200))
    stop_condition = gpt2_tokenizer.create_stop_condition(BLANK_LINE_AFTER_TEXT)
    decode_calls = record_calls(gpt2_tokenizer, "decode")
    assert not any(stop_condition(tokens[:end]) for end in range(1, len(tokens)))
    assert len(decode_calls) == 2


def create_metaspace_tokenizer(*added_tokens):
    """Return a tokenizer that, like Llama 2's and Mistral's, prepends a space only to a text's first word."""
    backend = SentencePieceBPETokenizer()
    backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first")
    backend.train_from_iterator(["[user] [assistant] [system] Q A 0123\n"], show_progress=False)
    backend.add_tokens(list(added_tokens))
    return PreTrainedTokenizerFast(tokenizer_object=backend._tokenizer, chat_template=CHAT_TEMPLATE)


def create_end_token(**options):
    return AddedToken("<|end|>", special=True, normalized=False, **options)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("create_hf_tokenizer", "encodes_turns_separately"),
    [
        (lambda: AutoTokenizer.from_pretrained("HuggingFaceTB/SmolLM2-135M-Instruct"), True),
        (lambda: create_metaspace_tokenizer(create_end_token()), True),
        (lambda: create_metaspace_tokenizer(create_end_token(rstrip=True)), True),
        (lambda: create_metaspace_tokenizer(create_end_token(lstrip=True)), False),
        (lambda: create_metaspace_tokenizer(create_end_token(single_word=True)), False),
        (lambda: create_metaspace_tokenizer(create_end_token(), AddedToken("A<", normalized=False)), False),
    ],
)
def test_per_turn_encoding_matches_encoding_the_full_chat(
    create_hf_tokenizer, encodes_turns_separately, record_calls
):
    tokenizer = Tokenizer(create_hf_tokenizer(), True, None)
    encode_calls = record_calls(tokenizer, "_encode_text")
    for user_turn, reply in product(["Q", " Q \n", "", "Q " * 3000], [None, "A", " A "]):
        conversation = Conversation(user_turn, "A A", (("Q 0123 ", "A"), (" Q 1", "\nA\n")))
        expected_tokens = tokenizer.hf_tokenizer.encode(
            tokenizer.render_prompt(conversation, reply), add_special_tokens=False
        )
        assert tokenizer.encode(conversation, reply) == tuple(expected_tokens)
    assert sum("0123" in text for (text,) in encode_calls) == (1 if encodes_turns_separately else 12)


@pytest.mark.slow
def test_render_and_encode_counts_do_not_depend_on_the_cell_count(chat_cli, record_calls):
    render_calls = record_calls(Tokenizer, "_render_messages")
    encode_calls = record_calls(Tokenizer, "_encode_text")

    def count_calls(decoders):
        render_calls.clear()
        encode_calls.clear()
        chat_cli("dataset=demo", "model.chat=true", "limit=6", f"decoder={decoders}", f"out={decoders}")
        return len(render_calls), len(encode_calls)

    assert count_calls("cad") == count_calls("cad,cd,adacad")


@pytest.mark.slow
def test_token_passes_of_many_rows_are_estimated_from_a_sample(tiny_cli, monkeypatch):
    def parse_token_passes(qualifier, result):
        return int(re.search(rf"{qualifier} ([\d,]+) token passes", result.err)[1].replace(",", ""))

    exact_passes = parse_token_passes("at most", tiny_cli("limit=40"))
    monkeypatch.setattr(inference, "COST_SAMPLE_ROW_COUNT", 10)
    estimated_passes = parse_token_passes("up to about", tiny_cli("limit=40", "out=other"))
    assert 1 <= estimated_passes / exact_passes < 1.1


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_status"),
    [
        ("limit=1", "1 output for 1 row,"),
        ("limit=1 decoder=cad", "2 outputs for 1 row,"),
        ("limit=2", "2 outputs for 2 rows,"),
    ],
)
def test_status_line_uses_the_singular_for_one_item(tiny_cli, arguments, expected_status):
    assert f"Testing on demo: {expected_status}" in tiny_cli(*arguments.split()).err


@pytest.mark.slow
def test_cached_table_reads_its_model_dataset_and_measurements_once(tiny_cli, record_calls, tmp_path):
    (tmp_path / "custom.yaml").write_text(
        "rows: [{label: A, method: cale_a}, {label: R, method: cale_r}]\n"
        "columns: [{label: All, metric: em}, {label: New, metric: em, dataset.subset: unknown}]\n"
        "dataset: demo\n"
    )
    arguments = "table=custom.yaml", "limit=4", "validation=3"
    expected_output = tiny_cli(*arguments).out
    measurement_cache._read_measurements_by_row.cache_clear()
    model_calls = record_calls(ModelFiles, "from_path")
    dataset_calls = record_calls(splits, "load_splits")
    measurement_calls = record_calls(measurement_cache, "read_records")
    assert tiny_cli(*arguments).out == expected_output
    assert (len(model_calls), len(dataset_calls), len(measurement_calls)) == (1, 1, 1)


def test_cell_is_finalized_and_read_without_keeping_samples_in_memory(tmp_path):
    row_keys = [f"{index:03}" for index in range(400)]
    keys = SampleKeys(["variant"] * len(row_keys), row_keys)
    record = build_run_record(n=len(row_keys))
    tracemalloc.start()
    writer = CellWriter(tmp_path, record, keys)
    for key in reversed(list(keys)):
        writer.append_if_missing(
            {"key": key, "id": key, "group": key, "prompt": "a" * 40_000, "scores": {"em": 1}}
        )
    writer.run.save_as_complete(writer.get_ordered_samples())
    sample_scores = SampleScores.from_run(writer.run)
    _, peak_bytes = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert [sample["key"] for sample in writer.run.read_samples()] == sample_scores.cluster_ids == list(keys)
    assert peak_bytes < writer.run.samples_path.stat().st_size / 4


def test_failed_atomic_write_keeps_the_old_file_and_leaves_no_temp_file(tmp_path):
    write_atomically(tmp_path / "file", "old")
    with pytest.raises(ValueError):
        write_atomically(tmp_path / "file", map(json.loads, ['"new"', "{"]))
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


def test_csv_matches_pandas():
    records = [
        {"model": 'a,"b"\nc', "n": 2_000_000, "value": 100 / 3, "p": 1e-9, "best": True, "note": None},
        {"model": "é", "n": 1, "value": 21, "p": None, "extra": 50.0},
    ]
    expected_csv = pd.DataFrame(records).to_csv(index=False, float_format="%.6g", lineterminator="\n")
    assert render_csv(records) == expected_csv
