"""`cale-bench ask`: its answers and logit lens against the reference implementation, and its output."""

import re
from dataclasses import replace
from math import exp

import pytest
import torch

from cale_bench.cli.commands import ask as ask_command
from cale_bench.cli.commands.ask_output import format_question_result
from cale_bench.engine.tokenization.tokenizer import Tokenizer
from cale_bench.tasks.data.rows import make_row
from tests.support.builders import DEPTH, build_component, load_reference, read_stored_cells

CONTEXT = "Nashville is in Montana."
QUESTION = "Where is Nashville?"
PROMPT = (
    f"Given the following information:{CONTEXT}\n"
    f"Answer the following question based on the given information with one or few words: {QUESTION}\nAnswer:"
)
NO_CONTEXT_PROMPT = (
    "Answer the following question based on your internal knowledge with one or few words: "
    f"{QUESTION}\nAnswer:"
)


@pytest.fixture
def ask_cli(cli, tiny_model_directory, toy_data, record_calls):
    """Runs `ask`. The result's `question_result` is the last QuestionResult that the command formatted."""
    format_calls = record_calls(ask_command, "format_question_result")
    defaults = f"model={tiny_model_directory}", "model.dtype=float32", f"data_dir={toy_data}", "out=runs"

    def run_ask(*arguments, context=CONTEXT, question=QUESTION, **options):
        texts = [f"{key}={text}" for key, text in (("context", context), ("question", question)) if text]
        result = cli("ask", *defaults, *texts, *arguments, **options)
        result.question_result = format_calls[-1][0] if format_calls else None
        return result

    return run_ask


def compute_reference_curve(reference, prompt, answer_prefix, method):
    """Return the logit-lens log-probability of the last token of `answer_prefix` after each block."""
    hidden_states = reference.forward(prompt + answer_prefix[:-1], method, len(prompt))[1]
    last_hidden = torch.stack([hidden[-1] for hidden in hidden_states[1:]])  # [blocks, width]
    logits = reference.unembed_without_norm(reference.final_norm(last_hidden))
    return logits.log_softmax(-1)[:, answer_prefix[-1]].tolist()


@pytest.mark.slow
def test_answers_match_reference(ask_cli, tiny_model_directory, tmp_path):
    result = ask_cli("method=cale_a,dco", "method.layer=1", "decoder=greedy,cad", "dataset.max_new_tokens=4")
    replies = result.question_result.replies
    reference, tokenizer = load_reference(tiny_model_directory)
    prompts = [tuple(tokenizer.encode(text)) for text in (PROMPT, NO_CONTEXT_PROMPT)]
    for reply in replies:
        decoder = build_component("decoder", reply.run.record.decoder)
        expected = reference.generate_tokens(*prompts, reply.method, decoder, 4, eos=(2,))
        tokens = reply.sample["tokens"]
        if reply.sample["stop"] == "text":
            expected = expected[: len(tokens)]
        assert tokens
        assert tokens == expected
    cell_names = [f"{reply.run.record.method}+{reply.run.record.decoder}" for reply in replies]
    assert cell_names == ["none+greedy", "cale_a+greedy", "cale_a+cad", "dco+greedy", "dco+cad"]
    assert len({reply.sample["output"] for reply in replies}) > 2
    assert not read_stored_cells(tmp_path)


@pytest.mark.slow
@pytest.mark.parametrize("answer", ["Montana", "1986"])
@pytest.mark.parametrize(
    "settings",
    [
        ("method=cale_a,cale_r,early_exit,dco", "method.layer=1"),
        ("method=cale_a", "method.layer=0", "method.positions=last"),
    ],
)
def test_logit_lens_matches_reference(ask_cli, tiny_model_directory, settings, answer):
    lens = ask_cli(*settings, f"answer={answer}", "dataset.max_new_tokens=1").question_result.logit_lens
    reference, tokenizer = load_reference(tiny_model_directory)
    prompt = tuple(tokenizer.encode(PROMPT))
    # The space before a number is a separate token, which the lens skips.
    prefix_length = 2 if answer.isdigit() else 1
    answer_prefix = tuple(tokenizer.encode(f"{PROMPT} {answer}"))[len(prompt) :][:prefix_length]
    assert lens.token == tokenizer.decode(answer_prefix[-1:])
    assert lens.token.strip()
    assert len({curve[-1] for curve in lens.curves.values()}) == 1 + len(settings[0].split(","))
    for method, curve in lens.curves.items():
        block_count = 2 if type(method).__name__ == "EarlyExit" else DEPTH
        expected = compute_reference_curve(reference, prompt, answer_prefix, method)[:block_count]
        assert curve == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
def test_logit_lens_columns_align_with_method_names(ask_cli):
    result = ask_cli(
        "method=cale_a,early_exit", "method.layer=1", "method.alpha=2,9", "dataset.max_new_tokens=2"
    )
    question_result = result.question_result
    lens = question_result.logit_lens
    assert "the first token of cale_a+greedy's answer" in result.out
    assert question_result.replies[1].sample["output"].strip().startswith(lens.token.strip())

    constant_curves = {
        method: [-0.1 * curve_number] * len(curve)
        for curve_number, (method, curve) in enumerate(lens.curves.items(), 1)
    }
    text = format_question_result(replace(question_result, logit_lens=replace(lens, curves=constant_curves)))
    header, *lines = text[text.index("block  ") :].splitlines()[: 1 + DEPTH]
    assert "alpha=2" in header
    assert "alpha=9" in header
    column_offsets = [header.index(name) for name in ("none", "cale_a method", "early_exit")]
    assert [lines[0][offset:].split()[:2] for offset in column_offsets] == [
        [f"{exp(-0.1 * curve_number):.1%}", "#" * bar_length]
        for curve_number, bar_length in ((1, 9), (2, 8), (4, 7))
    ]
    assert lines[-1][column_offsets[-1] :].strip() == "-"


@pytest.mark.slow
def test_default_fit_is_reported_and_cached(ask_cli, tmp_path):
    settings = "method=cale_a", "dataset.max_new_tokens=1"
    first_result = ask_cli(*settings)
    second_result = ask_cli(*settings, question="Where else?")
    assert re.search(r"cale_a: layer=\d chosen from 3 trials on 32 demo validation rows", first_result.out)
    assert first_result.computed - second_result.computed == (3 + 1) * 32
    assert not read_stored_cells(tmp_path)


@pytest.mark.slow
def test_named_dataset_reuses_prompt_and_fit_of_stored_run(ask_cli, tiny_cli, tmp_path):
    settings = "dataset=demo", "method=cale_a", "method.alpha=tune:2,7", "validation=8"
    tiny_cli(*settings, "limit=1")
    record, (sample,) = read_stored_cells(tmp_path)["cale_a+greedy"]
    demo_rows = build_component("dataset", "demo").load_splits(None).test
    (row,) = (row for row in demo_rows if row.id == sample["id"])

    result = ask_cli(*settings, f"answer={row.answers[0]}", context=row.context, question=row.question)
    reply = result.question_result.replies[1]
    assert reply.run.record.fit.to_json() == record["fit"]
    assert reply.sample["prompt"] == sample["prompt"]
    assert reply.sample["tokens"] == sample["tokens"]
    assert result.computed == 2 + 2 * DEPTH
    assert len(ask_cli(*settings).question_result.replies[0].sample["tokens"]) > len(sample["tokens"])


@pytest.mark.slow
def test_fit_excludes_the_question(ask_cli, tmp_path):
    (tmp_path / "rows.csv").write_text(f"id,question,answer\nsame,{QUESTION},a\nother,Who?,b\n")
    result = ask_cli("dataset=rows.csv", "method=cale_a", "dataset.max_new_tokens=1")
    assert result.question_result.replies[1].run.record.fit.ids == ["other"]


def test_demonstrations_precede_the_question(ask_cli, tiny_chat_model_directory, toy_data):
    result = ask_cli(
        f"model={tiny_chat_model_directory}", "dataset=nq_open_oracle", "dataset.max_new_tokens=1", "answer=x"
    )
    prompt = result.question_result.replies[0].sample["prompt"]
    dataset_row = build_component("dataset", "nq_open_oracle").load_splits(toy_data).test[0]
    assert dataset_row.demos
    assert dataset_row.system in prompt
    assert all(text in prompt for demonstration in dataset_row.demos for text in demonstration)
    assert prompt.endswith(f"{CONTEXT}\n\nQuestion: {QUESTION}\nAnswer: <|end|>[assistant]")


@pytest.mark.slow
@pytest.mark.parametrize(
    ("settings", "note"),
    [
        (("method=ircan", "method.steps=2", "validation=2"), "neurons by attribution on 2 rows"),
        (("method=iti",), "heads by probes on"),
        (
            ("decoder=decore_entropy", "decoder.lengths=1", "decoder.depths=1", "decoder.max_length=40"),
            "needles",
        ),
    ],
)
def test_components_are_fitted_before_answering(ask_cli, tiny_chat_model_directory, settings, note):
    result = ask_cli(f"model={tiny_chat_model_directory}", "dataset.max_new_tokens=1", *settings)
    assert note in result.out
    assert result.question_result.replies[1].sample


def test_free_text_is_literal(ask_cli):
    context = "a=1, b/c ${x} {0} 'q' \"r\"\nΔ 東京 </s>"
    question = "-m tune:1,2 = [x]?"
    result = ask_cli("answer=a,b=c", "dataset.max_new_tokens=1", context=context, question=question)
    assert result.question_result.row == make_row(question, context, ["a,b=c"], "typed")
    expected_prompt = PROMPT.replace(CONTEXT, context).replace(QUESTION, question)
    assert result.question_result.replies[0].sample["prompt"] == expected_prompt
    assert context.replace("\n", r"\n") in result.out


def test_control_characters_are_escaped(ask_cli, monkeypatch):
    monkeypatch.setattr(Tokenizer, "decode", lambda self, tokens: "\x1b[2J**a|b**\r\x9b\u202eé")
    output = ask_cli("dataset.max_new_tokens=1", context="\x1b]0;title\x07").out
    assert output.count(r"\x1b[2J**a|b**\r\x9b\u202eé") == 2
    assert r"\x1b]0;title\x07" in output
    assert output.replace("\n", "").isprintable()


@pytest.mark.slow
def test_whitespace_answer_has_no_logit_lens(ask_cli, monkeypatch):
    monkeypatch.setattr(Tokenizer, "decode", lambda self, tokens: "\n")
    output = ask_cli().out
    assert r'none+greedy  "\n"' in output
    assert "Give one with answer=" in output


def test_undefined_cell_shows_dash_and_reason(ask_cli):
    output = ask_cli("decoder=greedy,cad", "dataset.max_new_tokens=1", context="").out
    assert re.search(r"^none\+cad +-$", output, re.MULTILINE)
    assert "none+cad is undefined: decoder=cad needs contexts" in output
    assert "your internal knowledge" in output


@pytest.mark.slow
def test_truncated_context_is_reported(ask_cli):
    assert "context was truncated" in ask_cli("dataset.max_new_tokens=1", context=CONTEXT * 100).out


@pytest.mark.parametrize(
    ("arguments", "texts", "message"),
    [
        ((), {"question": " "}, "no question was given"),
        (("is", "it?"), {}, "Put text in quotes"),
        (("answers=x",), {}, "Did you mean answer?"),
        ((), {"context": "caf\udce9"}, "not UTF-8"),
        (("decoder=cad",), {"context": ""}, 'this question has none. Pass context="..."'),
        (("method=cale_a", "method.layer=9"), {}, "layers 0-3"),
        (("dataset=demo", "dataset.length=gold"), {}, "needs an answer"),
        (("dataset.shots=2",), {}, "dataset=NAME"),
        (("dataset=truthfulqa",), {}, "more than a question and its answer"),
        (("dataset=nq_open",), {}, "does not include a context"),
    ],
)
def test_invalid_input_is_rejected_before_weights_load(ask_cli, arguments, texts, message):
    result = ask_cli(*arguments, status=2, **texts)
    assert message in result.err
    assert len(result.err.splitlines()) == 1
    assert result.loads == 0
