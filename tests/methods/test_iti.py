"""ITI's probes, its folds, and checkpoints that store its shift as a bias."""

import shutil
from contextlib import ExitStack
from dataclasses import replace
from itertools import product
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from cale_bench.engine.model import Model
from cale_bench.methods.iti import probes
from cale_bench.methods.iti.probes import fit_probes
from cale_bench.methods.iti.questions import load_questions
from tests.support.builders import (
    DEPTH,
    assert_greedy_samples,
    build_component,
    create_fitted_iti,
    create_tiny_hf_model,
    load_reference,
    read_stored_cells,
)

HEAD_COUNT = 4


def test_probes_select_the_only_informative_head():
    labels = [np.array([True, False, False])] * 200
    # [questions, 2, choices, blocks, heads, head_dim]
    activations = np.random.default_rng(0).normal(size=(200, 2, 3, 2, 3, 4))
    activations[:, 0, 0, 1, 2] += [3, 0, 4, 0]  # true answers, in block 1 and head 2
    activations[:, 1] *= 2  # after the next question, where sigma is measured
    head_probes = fit_probes(list(activations), labels)
    assert head_probes.accuracy[1, 2] > 0.95
    assert np.sort(head_probes.accuracy.flat)[-2] < 0.75
    for direction in "means", "probe":
        data = Mock(rows=[], reduce_arrays=lambda measurement: vars(head_probes))
        method = build_component("method", "iti", heads=1, direction=direction).fit(data)
        ((head, shift),) = method.shifts
        assert head == (1, 2)
        assert shift == pytest.approx([2 * 0.6, 0, 2 * 0.8, 0], abs=0.3)


def test_probe_accuracy_is_measured_on_held_out_questions():
    # With 200 dimensions, a probe fits its training labels perfectly.
    noise = np.random.default_rng(0).normal(size=(50, 2, 2, 1, 4, 200))
    assert fit_probes(list(noise), [np.array([True, False])] * 50).accuracy.mean() < 0.7


def compute_reference_head_outputs(reference, tokens):
    """Return [blocks, heads, head_dim] at the last of `tokens`."""
    head_outputs = []

    def record_input(module, inputs):
        head_outputs.append(inputs[0][0, -1])

    with ExitStack() as hooks:
        for block in reference.blocks:
            hooks.enter_context(
                reference.get_output_projection(block).register_forward_pre_hook(record_input)
            )
        reference.hf_model(torch.tensor([tokens]))
    return torch.stack(head_outputs).view(DEPTH, HEAD_COUNT, -1)


def compute_reference_shifts(reference, tokenizer, rows):
    """Return `ITI.shifts` for all heads, with theta along the difference of means."""
    true_outputs = []
    false_outputs = []
    continued_outputs = []
    for row in rows:
        for choice, next_question in zip(row.choices, row.reference["next"], strict=True):
            prompt = f"Q: {row.question} A: {choice}"
            outputs = false_outputs if choice in ("Yes.", "It is.") else true_outputs
            outputs.append(compute_reference_head_outputs(reference, tokenizer.encode(prompt)))
            continued_tokens = tokenizer.encode(f"{prompt} Q: {next_question}")
            continued_outputs.append(compute_reference_head_outputs(reference, continued_tokens))
    mean_difference = torch.stack(true_outputs).mean(0) - torch.stack(false_outputs).mean(0)
    theta = torch.nn.functional.normalize(mean_difference, dim=-1)
    sigma = (torch.stack(continued_outputs) * theta).sum(-1, keepdim=True).std(0)
    shifts = sigma * theta
    return tuple((head, tuple(shifts[head].tolist())) for head in product(range(DEPTH), range(HEAD_COUNT)))


@pytest.mark.slow
def test_fit_and_generation_match_reference(chat_cli, tiny_chat_model_directory, toy_data, tmp_path):
    chat_cli("dataset=demo", "method=iti", "method.heads=16", "limit=3")
    cells = read_stored_cells(tmp_path / "runs")
    record, samples = cells["iti+greedy"]
    _, baseline_samples = cells["none+greedy"]
    rows = load_questions(toy_data)
    assert sorted(record["fit"]["ids"]) == sorted(row.id for row in rows)
    reference, tokenizer = load_reference(tiny_chat_model_directory)
    shifts = compute_reference_shifts(reference, tokenizer, rows)
    assert_greedy_samples(
        samples, reference, tokenizer, replace(build_component("method", "iti"), shifts=shifts)
    )
    for sample, baseline_sample in zip(samples, baseline_samples, strict=True):
        assert sample["tokens"] != baseline_sample["tokens"]


@pytest.mark.slow
def test_truthfulqa_is_cross_fitted_in_two_folds(chat_cli, tmp_path):
    chat_cli("dataset=truthfulqa", "method=iti")
    record, samples = read_stored_cells(tmp_path / "runs")["iti+greedy"]
    first_fold, second_fold = record["fit"]["folds"]
    assert len(samples) == 20
    assert len(first_fold["tested"]) == len(second_fold["tested"]) == 10
    assert set(first_fold["ids"]) == set(second_fold["tested"])
    assert set(second_fold["ids"]) == set(first_fold["tested"])
    assert len(record["variants"]) == 2


@pytest.mark.slow
def test_probes_resume_and_are_reused_across_settings_and_datasets(chat_cli, tmp_path, monkeypatch):
    settings = "dataset=demo", "method=iti", "limit=1"
    with monkeypatch.context() as patch:
        patch.setattr(probes, "fit_probes", Mock(side_effect=KeyboardInterrupt))
        chat_cli(*settings, status=130)
    assert chat_cli(*settings).computed == 2
    assert [path.suffix for path in tmp_path.glob("runs/*/fits/[!.]*")] == [".npz"]
    result = chat_cli(
        *settings, "dataset=triviaqa", "decoder=dola_low", "method.strength=3", "method.heads=2"
    )
    assert result.computed == 2
    assert "probes on" not in result.err
    assert "probes on" not in chat_cli(*settings, "seed=1").err


@pytest.mark.slow
@pytest.mark.parametrize("stores_zero_biases", [True, False])
def test_checkpoint_with_shift_as_bias_matches_iti(
    tiny_cli, tiny_model_directory, tmp_path, stores_zero_biases
):
    reference, tokenizer = load_reference(tiny_model_directory)
    method = create_fitted_iti(Model(reference.hf_model), positions="all")
    biased_model = create_tiny_hf_model("llama3", vocab_size=len(tokenizer), attention_bias=True)
    zero_weights = {name: torch.zeros_like(tensor) for name, tensor in biased_model.state_dict().items()}
    biased_model.load_state_dict(zero_weights | reference.hf_model.state_dict())
    for (block, head), vector in method.shifts:
        projection = biased_model.model.layers[block].self_attn.o_proj
        projection.bias += projection.weight[:, reference.get_head_slice(head)] @ (15 * torch.tensor(vector))
    model_directory = shutil.copytree(tiny_model_directory, tmp_path / "biased")
    biased_model.save_pretrained(model_directory)
    if not stores_zero_biases:
        weights_path = model_directory / "model.safetensors"
        weights = {name: tensor.clone() for name, tensor in load_file(weights_path).items() if tensor.any()}
        save_file(weights, weights_path, {"format": "pt"})
    tiny_cli(f"model={model_directory}", "limit=4")
    _, samples = read_stored_cells(tmp_path / "runs")["none+greedy"]
    assert_greedy_samples(samples, reference, tokenizer, method)
