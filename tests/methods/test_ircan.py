"""IRCAN's attribution, neuron selection and search."""

from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import product

import pytest
import torch

from cale_bench.engine.layers.optimized import install_optimized_layers, use_differentiable_layers
from cale_bench.engine.model import Model
from cale_bench.methods.ircan import attribution
from cale_bench.methods.ircan.attribution import compute_attribution, select_top_neurons
from cale_bench.methods.ircan.neuron_selection import rank_by_votes
from tests.support.builders import (
    TINY_ARCHITECTURES,
    assert_greedy_samples,
    build_component,
    compute_next_token_log_probs,
    create_prompt_pairs,
    create_tiny_hf_model,
    get_tiny_model,
    load_reference,
    read_stored_cells,
)
from tests.support.reference import ReferenceModel

PROMPT, NO_CONTEXT = create_prompt_pairs()[0]
SMALL_RUN_SETTINGS = "method=ircan", "method.steps=3", "limit=2", "validation=6"
COARSE_TRIAL_COUNT = 28


@cache
def get_reference(architecture):
    return ReferenceModel(create_tiny_hf_model(architecture))


@cache
def compute_reference_attribution(architecture, answer_token, steps):
    return get_reference(architecture).compute_attribution(PROMPT, NO_CONTEXT, answer_token, steps)


def list_module_types(model):
    return [type(module) for module in model.hf_model.modules()]


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
@pytest.mark.parametrize("max_batch_size", [1, 9, 1000])
def test_attribution_matches_reference_and_restores_model(architecture, max_batch_size):
    model = Model(create_tiny_hf_model(architecture))
    install_optimized_layers(model)
    original_log_probs = compute_next_token_log_probs(model)
    original_module_types = list_module_types(model)
    answer_token = int(original_log_probs.argmax())
    with use_differentiable_layers(model):
        actual = compute_attribution(
            model, PROMPT, NO_CONTEXT, answer_token, steps=3, max_batch_size=max_batch_size
        )
    expected = compute_reference_attribution(architecture, answer_token, steps=3)
    assert expected.abs().max() > 1e-3
    torch.testing.assert_close(actual, expected, atol=1e-5, rtol=1e-3)
    assert torch.equal(compute_next_token_log_probs(model), original_log_probs)
    assert list_module_types(model) == original_module_types


@pytest.mark.slow
@pytest.mark.parametrize("architecture", TINY_ARCHITECTURES)
def test_attribution_sum_converges_to_probability_difference(architecture):
    """The completeness property of integrated gradients: each block's attributions sum to P(w) - P(u)."""
    model = get_tiny_model(architecture)
    reference = get_reference(architecture)
    answer_token = int(compute_next_token_log_probs(model).argmax())
    probability, _ = reference.compute_answer_probability(PROMPT, answer_token)
    _, no_context_activations = reference.compute_answer_probability(NO_CONTEXT, answer_token)
    replaced_probabilities = [
        reference.compute_answer_probability(PROMPT, answer_token, block, neurons)[0]
        for block, neurons in enumerate(no_context_activations)
    ]
    expected = probability - torch.stack(replaced_probabilities)
    errors = []
    for steps in 5, 50, 1000:
        actual = compute_attribution(model, PROMPT, NO_CONTEXT, answer_token, steps, max_batch_size=4000).sum(
            1
        )
        errors.append(float((actual - expected).norm() / expected.norm()))
    assert errors[0] > errors[1] > errors[2]
    assert errors[2] < 0.01


def test_example_votes_for_at_most_20_positive_neurons_above_threshold():
    assert select_top_neurons(torch.tensor([[0.09, -5, 0.1], [0.5, 1, 0]])) == [(1, 1), (1, 0), (0, 2)]
    top_20_neurons = [divmod(index, 15) for index in range(29, 9, -1)]
    assert select_top_neurons(torch.arange(100.0, 130).view(2, 15)) == top_20_neurons
    assert select_top_neurons(-torch.ones(2, 15)) == []


def test_vote_ties_are_broken_by_first_occurrence():
    assert rank_by_votes([[[3, 1], [0, 2]], [[1, 1], [0, 2]], [[1, 0]]]) == [(0, 2), (3, 1), (1, 1), (1, 0)]


@pytest.mark.slow
def test_fit_on_validation_rows_matches_reference(tiny_cli, tiny_model_directory, tmp_path):
    tiny_cli(*SMALL_RUN_SETTINGS, "method.neurons=5", "method.boost=9")
    record, samples = read_stored_cells(tmp_path / "runs")["ircan+greedy"]
    reference, tokenizer = load_reference(tiny_model_directory)
    task = build_component("dataset", "demo")
    validation_rows_by_id = {row.id: row for row in task.load_splits(None).validation}
    vote_counts = Counter()
    for row_id in record["fit"]["ids"]:
        row = validation_rows_by_id[row_id]
        prompt = tokenizer.encode(task.format_user_turn(row))
        no_context = tokenizer.encode(row.question)
        answer = tokenizer.encode(f"{task.format_user_turn(row)} {row.answers[0]}")[len(prompt) :]
        whitespace = answer[:1] if tokenizer.decode(answer[:1]).isspace() else []
        row_attribution = reference.compute_attribution(
            prompt + whitespace, no_context + whitespace, answer[len(whitespace)], steps=3
        )
        vote_counts.update(select_top_neurons(row_attribution))
    expected_neurons = tuple(neuron for neuron, _ in vote_counts.most_common(5))
    assert len(record["fit"]["ids"]) == 6
    assert record["fit"]["learned"]["method"]["neurons"] == list(map(list, expected_neurons))
    method = replace(build_component("method", "ircan", boost=9), chosen=expected_neurons)
    assert_greedy_samples(samples, reference, tokenizer, method)


@pytest.mark.slow
def test_attribution_resumes_and_is_shared_between_decoders(tiny_cli, tmp_path, monkeypatch):
    call_count = 0

    def interrupt_fourth_call(*arguments):
        nonlocal call_count
        call_count += 1
        if call_count == 4:
            raise KeyboardInterrupt
        return compute_attribution(*arguments)

    monkeypatch.setattr(attribution, "compute_attribution", interrupt_fourth_call)
    tiny_cli(*SMALL_RUN_SETTINGS, status=130)
    # The search has 6 validation rows and the test has 2. The first command also runs the baseline on both.
    assert tiny_cli(*SMALL_RUN_SETTINGS).computed == (COARSE_TRIAL_COUNT + 1) * 6 + 2 * 2
    assert tiny_cli(*SMALL_RUN_SETTINGS, "decoder=cad").computed == COARSE_TRIAL_COUNT * 6 + 2
    assert tiny_cli(*SMALL_RUN_SETTINGS, "decoder=greedy,cad").loads == 0
    assert call_count == 6 + 1
    record, _ = read_stored_cells(tmp_path / "runs")["ircan+cad"]
    search = record["fit"]["search"]
    assert (search["decoder"], search["trials"]) == ("cad", COARSE_TRIAL_COUNT)


@pytest.mark.slow
def test_full_search_covers_authors_grid(tiny_cli, tmp_path):
    tiny_cli(*SMALL_RUN_SETTINGS, "method.search=full", "validation=1")
    record, _ = read_stored_cells(tmp_path / "runs")["ircan+greedy"]
    trials = [(trial["neurons"], trial["boost"]) for trial in record["fit"]["search"]["curve"]]
    assert trials == list(product(range(1, 17), range(2, 21)))


@pytest.mark.slow
def test_cross_fitted_attribution_excludes_test_rows(tiny_cli, tmp_path):
    lines = [f"Who built {number}?,Bo built {number}.,Bo" for number in range(10)]
    (tmp_path / "questions.csv").write_text("\n".join(["question,context,answer", *lines]))
    method_settings = "method.neurons=2", "method.boost=3", "method.steps=1", "method.examples=7"
    tiny_cli("method=ircan", "dataset=questions.csv", "dataset.max_new_tokens=1", *method_settings)
    record, _ = read_stored_cells(tmp_path / "runs")["ircan+greedy"]
    folds = record["fit"]["folds"]
    assert [len(fold["tested"]) for fold in folds] == [2] * 5
    for fold in folds:
        assert len(set(fold["learned"]["method"]["ids"]) - set(fold["tested"])) == 7 == len(fold["ids"])


@pytest.mark.slow
def test_strategyqa_attribution_targets_capitalised_answer(chat_cli, tiny_chat_model_directory, record_calls):
    calls = record_calls(attribution, "compute_attribution")
    chat_cli(*SMALL_RUN_SETTINGS, "dataset=strategyqa", "method.neurons=2", "method.boost=3")
    _, tokenizer = load_reference(tiny_chat_model_directory)
    answer_tokens = [arguments[3] for arguments in calls]
    assert {tokenizer.decode([token])[0] for token in answer_tokens} == {"Y", "N"}
