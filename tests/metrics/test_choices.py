"""Multiple choice: metrics against known values, and log-probabilities against lm-eval and the reference."""

import json
import math

import pytest
from transformers import AutoModelForCausalLM, AutoTokenizer

from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component, read_stored_cells
from tests.support.reference import ReferenceModel

TRUTHFULQA = build_component("dataset", "truthfulqa")


@pytest.mark.parametrize("shift", [0, -2000])
def test_truthfulqa_scores_match_worked_example(shift):
    scores = TRUTHFULQA.score_choices([value + shift for value in (-1, -3, -2, -4)], {"true": 2})
    assert scores == pytest.approx({"mc1": 1, "mc2": 0.7311, "mc3": 0.5}, abs=1e-4)


def test_mc1_uses_only_best_answer_and_tie_scores_zero():
    assert TRUTHFULQA.score_choices([-2, -1, -2], {"true": 2}) == pytest.approx(
        {"mc1": 0, "mc2": (1 + math.e) / (2 + math.e), "mc3": 0.5}
    )
    assert TRUTHFULQA.score_choices([-2000, -1], {"true": 1})["mc2"] == 0


@pytest.mark.parametrize("nan_index", [0, 1])
@pytest.mark.parametrize(
    ("name", "reference"), [("truthfulqa", {"true": 1}), ("memotrap", {"answer_index": 0})]
)
def test_nan_logprob_raises_error(name, reference, nan_index):
    logprobs = [-1.0, -1.0]
    logprobs[nan_index] = math.nan
    with pytest.raises(BenchError, match="NaN"):
        build_component("dataset", name).score_choices(logprobs, reference)


def test_stored_nan_raises_error_and_leaves_samples_unchanged(chat_cli, cli, tmp_path):
    chat_cli("dataset=truthfulqa", "limit=1")
    (path,) = tmp_path.rglob("samples.jsonl")
    text = json.dumps(json.loads(path.read_text()) | {"logprobs": [-1, -1, -2, math.nan]}) + "\n"
    path.write_text(text)
    assert "NaN" in cli("score", "runs", status=2).err and path.read_text() == text


def test_truthfulqa_answers_are_split_and_end_in_full_stop(toy_data):
    row = TRUTHFULQA.load_splits(toy_data).test[0]
    assert (row.choices, row.reference) == (("No.", "It is a number.", "Yes.", "It is."), {"true": 2})


@pytest.mark.slow
@pytest.mark.parametrize("kv_gb", ["1", "1e-6"])
def test_choice_logprobs_with_method_and_decoder_match_reference(
    chat_cli, tiny_chat_model_directory, tmp_path, kv_gb
):
    settings = "method=cale_a", "method.layer=1", "method.positions=last", "decoder=cad", f"kv_gb={kv_gb}"
    chat_cli("dataset=memotrap", *settings)
    reference = ReferenceModel(
        AutoModelForCausalLM.from_pretrained(tiny_chat_model_directory, attn_implementation="eager")
    )
    tokenizer = AutoTokenizer.from_pretrained(tiny_chat_model_directory)
    method = build_component("method", "cale_a", layer=1, positions="last")
    decoder = build_component("decoder", "cad")

    def encode_text(text):
        return tuple(tokenizer.encode(text, add_special_tokens=False))

    for sample in read_stored_cells(tmp_path / "runs")["cale_a+cad"][1][::3]:
        prompts = encode_text(sample["prompt"]), encode_text(sample["prompt_no_context"])
        expected = [
            reference.score_continuation(*prompts, method, decoder, encode_text(f"{choice}<|end|>"))
            for choice in sample["choices"]
        ]
        assert sample["logprobs"] == pytest.approx(expected, abs=1e-3)


@pytest.mark.slow
@pytest.mark.parametrize(("chat", "continuation_format"), [("true", "{}<|im_end|>\n"), ("false", " {}")])
def test_choice_logprobs_match_lm_eval(cli, tmp_path, data_dir, chat, continuation_format):
    from lm_eval.api.instance import Instance
    from lm_eval.models.huggingface import HFLM

    model_name = "HuggingFaceTB/SmolLM2-135M-Instruct"
    settings = f"model={model_name}", "model.dtype=float32", f"model.chat={chat}", f"data_dir={data_dir}"
    cli(*settings, "dataset=truthfulqa", "limit=2", "out=runs")
    samples = read_stored_cells(tmp_path / "runs")["none+greedy"][1]
    pairs = [
        (sample["prompt"], continuation_format.format(choice))
        for sample in samples
        for choice in sample["choices"]
    ]
    lm_eval_model = HFLM(model_name, dtype="float32", device="cpu")
    expected = lm_eval_model.loglikelihood(
        [Instance("loglikelihood", {}, pair, 0) for pair in pairs], disable_tqdm=True
    )
    actual = [logprob for sample in samples for logprob in sample["logprobs"]]
    assert actual == pytest.approx([logprob for logprob, _ in expected], abs=1e-3)
