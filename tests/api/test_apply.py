"""`apply` on Hugging Face models, compared with the reference implementation."""

import json

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer, pipeline

from cale_bench import BenchError, Edit, Method, Site, apply
from tests.support.builders import (
    TINY_ARCHITECTURES,
    build_component,
    create_fitted_ircan,
    create_fitted_iti,
    create_prompt_pairs,
    create_tiny_hf_model,
    get_tiny_model,
    load_reference,
)
from tests.support.reference import ReferenceModel

NEW_TOKEN_COUNT = 4
PROMPTS = [create_prompt_pairs()[index][0] for index in (0, 4)]
GREEDY = build_component("decoder", "greedy")
AMPLIFY = build_component("method", "cale_a", layer=1)


def generate_with_hf(hf_model, prompts=PROMPTS, **options):
    """Return the tokens that `hf_model.generate` appends to each prompt, in one left-padded batch."""
    # Phi-3's Hugging Face implementation selects its RoPE factors by the longest row of the batch.
    if hf_model.config.model_type == "phi3" and len(prompts) > 1:
        return [generate_with_hf(hf_model, [prompt], **options)[0] for prompt in prompts]
    padded_length = max(map(len, prompts))
    input_ids = torch.tensor([(0,) * (padded_length - len(prompt)) + prompt for prompt in prompts])
    output_ids = hf_model.generate(
        input_ids,
        attention_mask=(input_ids > 0).long(),
        max_new_tokens=NEW_TOKEN_COUNT,
        do_sample=False,
        eos_token_id=None,
        pad_token_id=0,
        **options,
    )
    return output_ids[:, padded_length:].tolist()


def list_module_states(hf_model):
    """Return the attribute names and hook counts of each module."""
    return [
        (set(vars(module)), len(module._forward_hooks), len(module._forward_pre_hooks))
        for module in hf_model.modules()
    ]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_generate_matches_reference(architecture):
    hf_model = create_tiny_hf_model(architecture)
    reference = ReferenceModel(create_tiny_hf_model(architecture))
    engine_model = get_tiny_model(architecture)
    methods = [
        AMPLIFY,
        build_component("method", "cale_a", layer=1, site="attention", positions="last"),
        build_component("method", "cale_r", layer=0, span=2, positions="last"),
        build_component("method", "early_exit", layer=1),
        build_component("method", "dco", beta=3, tau=0.2, start=1, end=3),
        build_component("method", "dco", beta=3, tau=0.2, start=0, end=3, anchor="plain"),
        create_fitted_ircan(),
        create_fitted_iti(engine_model),
    ]
    baseline_tokens = generate_with_hf(hf_model)
    for method in methods:
        if method.get_unsupported_reason(engine_model.shape):
            continue
        expected = [
            reference.generate_tokens(prompt, (), method, GREEDY, NEW_TOKEN_COUNT) for prompt in PROMPTS
        ]
        with apply(hf_model, method):
            assert generate_with_hf(hf_model) == expected, method
            assert generate_with_hf(hf_model, use_cache=False) == expected, method
    assert generate_with_hf(hf_model) == baseline_tokens


@pytest.mark.parametrize("positions", ["all", "last"])
def test_model_is_restored_after_exception(positions):
    hf_model = create_tiny_hf_model("llama3")
    baseline_tokens = generate_with_hf(hf_model)
    module_states = list_module_states(hf_model)
    with pytest.raises(ZeroDivisionError), apply(hf_model, "cale_r", layer=1, positions=positions):
        assert generate_with_hf(hf_model) != baseline_tokens
        raise ZeroDivisionError
    assert generate_with_hf(hf_model) == baseline_tokens
    assert list_module_states(hf_model) == module_states


@pytest.mark.parametrize("option", ["prefill_chunk_size", "prompt_lookup_num_tokens"])
def test_last_position_rejects_options_that_obscure_prompt_length(option):
    with (
        apply(create_tiny_hf_model("llama3"), AMPLIFY, positions="last") as hf_model,
        pytest.raises(BenchError, match=option),
    ):
        generate_with_hf(hf_model, **{option: 3})


def test_pipeline_matches_reference(tiny_model_directory):
    text_pipeline = pipeline("text-generation", model=str(tiny_model_directory))
    with apply(text_pipeline.model, "cale_a", layer=1, positions="last"):
        (result,) = text_pipeline(
            "The Louvre is in",
            max_new_tokens=NEW_TOKEN_COUNT,
            do_sample=False,
            return_tensors=True,
            eos_token_id=-1,
        )
    reference, _ = load_reference(tiny_model_directory)
    prompt = tuple(text_pipeline.tokenizer.encode("The Louvre is in"))
    method = build_component("method", "cale_a", layer=1, positions="last")
    expected = reference.generate_tokens(prompt, (), method, GREEDY, NEW_TOKEN_COUNT)
    assert result["generated_token_ids"] == [*prompt, *expected]


def write_lm_eval_task(directory, rows):
    """Write a multiple-choice lm-eval task named "local"."""
    rows_path = directory / "rows.jsonl"
    rows_path.write_text("\n".join(map(json.dumps, rows)))
    task = {
        "task": "local",
        "dataset_path": "json",
        "dataset_kwargs": {"data_files": {"test": str(rows_path)}, "cache_dir": str(directory)},
        "test_split": "test",
        "output_type": "multiple_choice",
        "doc_to_text": "text",
        "doc_to_choice": "choices",
        "doc_to_target": "gold",
    }
    (directory / "local.yaml").write_text(json.dumps(task))


@pytest.mark.slow
def test_lm_eval_scores_match_reference(tiny_model_directory, tmp_path):
    from lm_eval import simple_evaluate
    from lm_eval.models.huggingface import HFLM
    from lm_eval.tasks import TaskManager

    rows = [
        {"text": text, "choices": ["Oslo", "the river"], "gold": 0} for text in ("It is in", "Paris is a")
    ]
    write_lm_eval_task(tmp_path, rows)
    hf_model = AutoModelForCausalLM.from_pretrained(tiny_model_directory)
    tokenizer = AutoTokenizer.from_pretrained(tiny_model_directory)
    reference, _ = load_reference(tiny_model_directory)

    def compute_lm_eval_scores():
        harness_model = HFLM(hf_model, tokenizer=tokenizer, batch_size=4)
        task_manager = TaskManager(include_path=str(tmp_path), include_defaults=False)
        results = simple_evaluate(
            harness_model, tasks=["local"], task_manager=task_manager, bootstrap_iters=0
        )
        return [score for sample in results["samples"]["local"] for score, _ in sample["filtered_resps"]]

    def compute_expected_scores(method):
        scores = []
        for row in rows:
            prompt = tuple(tokenizer.encode(row["text"]))
            for choice in row["choices"]:
                continuation = tuple(tokenizer.encode(f"{row['text']} {choice}"))[len(prompt) :]
                scores.append(reference.score_continuation(prompt, (), method, GREEDY, continuation))
        return pytest.approx(scores, abs=1e-3)

    expected_baseline_scores = compute_expected_scores(Method())
    with apply(hf_model, AMPLIFY):
        edited_scores = compute_lm_eval_scores()
    assert edited_scores == compute_expected_scores(AMPLIFY)
    assert edited_scores != expected_baseline_scores
    assert compute_lm_eval_scores() == expected_baseline_scores
    with apply(hf_model, AMPLIFY, positions="last"), pytest.raises(BenchError, match="positions='all'"):
        compute_lm_eval_scores()


class ZeroQueries(Method):
    def edit(self, model):
        return Edit({(Site.QUERIES, 0): lambda queries, state: 0 * queries})


@pytest.mark.parametrize(
    ("method", "settings", "message"),
    [
        ("cale_a", {}, "pass layer=N"),
        ("cale_a", {"layer": 9}, "layers 0-3"),
        ("cale_a", {"layer": [1, 2]}, "one value"),
        ("cale_a", {"layer": 1, "alfa": 2}, "method.alpha"),
        ("ircan", {"neurons": 2, "boost": 2}, "has to be fitted"),
        ("iti", {}, "has to be fitted"),
        (ZeroQueries(), {}, "queries"),
    ],
)
def test_unfitted_invalid_or_unsupported_method_is_rejected(method, settings, message):
    with pytest.raises(BenchError, match=message), apply(create_tiny_hf_model("gpt2"), method, **settings):
        pass
