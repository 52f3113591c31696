"""Layer selection, tuning, cross-fitting and subsets, tested through the command."""

import csv
import io
import json
from dataclasses import replace

import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from cale_bench.config.composer import Composer
from cale_bench.config.grids import build_grids
from cale_bench.runner.cache_status import get_cache_status
from cale_bench.runner.dry_run.cost_model import CostEstimator
from cale_bench.runner.dry_run.estimate import estimate_costs
from cale_bench.runner.fitting.search import SearchSpace
from cale_bench.runner.logit_lens import compute_kl_divergence
from cale_bench.runner.pipeline import plan_grids
from cale_bench.runner.splits import Fold
from tests.support.builders import DEPTH, SHAPE_BY_DEPTH, build_component, load_reference, read_stored_cells

DEMO_TASK = build_component("dataset", "demo")
DEMO_SPLITS = DEMO_TASK.load_splits(None)
GPT2_ARGUMENTS = "model=gpt2", "model.dtype=float32", "dataset=demo", "out=runs"


def write_questions(path, rows):
    """Write `rows` as a user's dataset, with the ids u0, u1, and so on."""
    records = (
        {"id": f"u{index}", "question": row.question, "context": row.context, "answer": row.answers[0]}
        for index, row in enumerate(rows)
    )
    path.write_text("\n".join(map(json.dumps, records)))


def read_fit_record(output_directory, cell_name):
    record, _ = read_stored_cells(output_directory)[cell_name]
    return record["fit"]


@pytest.mark.slow
def test_supervised_selection_maximizes_the_validation_score(cli, tmp_path):
    cli(*GPT2_ARGUMENTS, "method=cale_a", "limit=5", "validation=24")
    fit = read_fit_record(tmp_path / "runs", "cale_a+greedy")
    assert len(fit["ids"]) == 24
    assert set(fit["ids"]) <= {row.id for row in DEMO_SPLITS.validation}

    # The reference curve comes from one cell for each fixed layer, tested on the validation split.
    sweep_arguments = "method.layer=0,1,2,3,4,5,6,7,8,9,10", "split=validation", "validation=24"
    cli(*GPT2_ARGUMENTS, "method=cale_a", *sweep_arguments, "out=sweep")
    records = [json.loads(path.read_text()) for path in tmp_path.glob("sweep/*/*/cale_a*/run.json")]
    curve = {record["config"]["method"]["layer"]: record["metrics"]["em"] for record in records}
    assert {point["layer"]: point["score"] for point in fit["search"]["curve"]} == pytest.approx(curve)
    assert fit["layer"] == max(curve, key=lambda layer: (curve[layer], layer))
    assert len(set(curve.values())) > 2


def test_tie_selects_the_deepest_layer_and_reports_no_gain(tiny_cli, tmp_path):
    result = tiny_cli("method=cale_a", "method.alpha=1", "limit=4")
    fit = read_fit_record(tmp_path / "runs", "cale_a+greedy")
    assert (fit["layer"], len(fit["ids"])) == (DEPTH - 2, 4)
    assert "No trial beat the baseline" in result.out


@pytest.mark.slow
def test_unsupervised_selection_maximizes_the_logit_lens_kl(tiny_cli, tiny_model_directory, tmp_path):
    tiny_cli("method=cale_r", "method.layer=unsupervised", "limit=6")
    fit = read_fit_record(tmp_path / "runs", "cale_r+greedy")
    reference, tokenizer = load_reference(tiny_model_directory)
    rows = [row for row in DEMO_SPLITS.validation if row.id in fit["ids"]]

    def compute_lens_log_probs(layer, format_prompt):
        early_exit = build_component("method", "early_exit", layer=layer)
        prompts = [tuple(tokenizer.encode(format_prompt(row))) for row in rows]
        return torch.stack([reference.compute_log_probs(prompt, early_exit, 0) for prompt in prompts])

    expected_divergences = []
    for layer in range(DEPTH - 1):
        log_p = compute_lens_log_probs(layer, DEMO_TASK.format_user_turn)
        log_q = compute_lens_log_probs(layer, DEMO_TASK.format_user_turn_no_context)
        expected_divergences.append(float(compute_kl_divergence(log_p, log_q).mean()))
    assert fit["search"]["kl"] == pytest.approx(expected_divergences, abs=1e-4)
    assert fit["layer"] == expected_divergences.index(max(expected_divergences))


@pytest.mark.slow
def test_fit_is_reused_by_other_decoders_and_datasets(tiny_cli, tmp_path):
    arguments = "method=cale_a", "limit=5", "validation=8"
    assert tiny_cli(*arguments).computed == DEPTH * 8 + 2 * 5
    assert tiny_cli(*arguments, "decoder=cd").computed == 5
    write_questions(tmp_path / "q.jsonl", DEMO_SPLITS.test[:3])
    result = tiny_cli(*arguments, "dataset=q.jsonl", "dataset.max_new_tokens=2", "fit.dataset=demo")
    assert result.computed == 2 * 3


@pytest.mark.slow
def test_fit_dataset_excludes_tested_questions(tiny_cli, tmp_path):
    write_questions(tmp_path / "q.jsonl", DEMO_SPLITS.validation[:97])
    tiny_cli(
        "method=early_exit", "dataset=q.jsonl", "dataset.max_new_tokens=1", "fit.dataset=demo", "limit=4"
    )
    fit = read_fit_record(tmp_path / "runs", "early_exit+greedy")
    assert set(fit["ids"]) == {row.id for row in DEMO_SPLITS.validation[97:]}


@pytest.mark.slow
def test_tuning_searches_the_product_and_tests_only_the_winner(cli, tmp_path):
    method_arguments = "method=cale_a", "method.layer=10", "method.alpha=tune:0.01,5"
    decoder_arguments = "decoder=cad", "decoder.weight=tune:-1,0.5"
    result = cli(*GPT2_ARGUMENTS, *method_arguments, *decoder_arguments, "limit=3", "validation=16")
    record, _ = read_stored_cells(tmp_path / "runs")["cale_a+cad"]
    assert record["fit"]["alpha"] == 5
    assert record["fit"]["weight"] == record["config"]["decoder"]["weight"] == 0.5
    assert result.computed == (4 + 1) * 16 + 2 * 3
    assert "from 4 trials" in result.out


@pytest.mark.slow
def test_user_dataset_is_cross_fitted_by_question(tiny_cli, tmp_path):
    rows = DEMO_SPLITS.test[:12] * 2
    write_questions(tmp_path / "q.jsonl", rows)
    tiny_cli("method=cale_a", "dataset=q.jsonl", "dataset.max_new_tokens=2")
    record, samples = read_stored_cells(tmp_path / "runs")["cale_a+greedy"]
    assert [sample["id"] for sample in samples] == [f"u{index}" for index in range(24)]
    question_by_id = {f"u{index}": row.question for index, row in enumerate(rows)}
    folds = record["fit"]["folds"]
    assert sorted(row_id for fold in folds for row_id in fold["tested"]) == sorted(question_by_id)
    for fold in folds:
        fit_questions = {question_by_id[row_id] for row_id in fold["ids"]}
        test_questions = {question_by_id[row_id] for row_id in fold["tested"]}
        assert fit_questions
        assert fit_questions.isdisjoint(test_questions)


@pytest.mark.slow
def test_each_row_uses_the_fit_of_the_fold_that_holds_it_out(tiny_cli, tmp_path):
    arguments = "method=early_exit", "dataset=q.jsonl", "dataset.max_new_tokens=3"
    rows = DEMO_SPLITS.test[:10]

    def generate_layer_samples(layer):
        tiny_cli(*arguments, f"method.layer={layer}", f"out=layer{layer}")
        _, layer_samples = read_stored_cells(tmp_path / f"layer{layer}")["early_exit+greedy"]
        return layer_samples

    write_questions(tmp_path / "q.jsonl", rows)
    samples_by_layer = [generate_layer_samples(layer) for layer in range(DEPTH - 1)]
    # The answers alternate between the outputs of layers 0 and 1, so the held-out rows decide each search.
    relabeled_rows = [
        replace(row, answers=(samples_by_layer[index % 2][index]["prediction"] or "none",))
        for index, row in enumerate(rows)
    ]
    write_questions(tmp_path / "q.jsonl", relabeled_rows)
    tiny_cli(*arguments)
    record, samples = read_stored_cells(tmp_path / "runs")["early_exit+greedy"]
    layer_by_id = {row_id: fold["layer"] for fold in record["fit"]["folds"] for row_id in fold["tested"]}
    assert len(set(layer_by_id.values())) > 1
    expected_tokens = [samples_by_layer[layer_by_id[f"u{index}"]][index]["tokens"] for index in range(10)]
    assert [sample["tokens"] for sample in samples] == expected_tokens


@pytest.mark.slow
def test_fit_dataset_excludes_validation_rows_when_they_are_tested(tiny_cli, tmp_path):
    write_questions(tmp_path / "q.jsonl", DEMO_SPLITS.validation)
    tiny_cli("method=cale_a", "fit.dataset=q.jsonl", "split=validation", "validation=6")
    copy_id_by_id = {row.id: f"u{index}" for index, row in enumerate(DEMO_SPLITS.validation)}
    folds = read_fit_record(tmp_path / "runs", "cale_a+greedy")["folds"]
    assert sum(len(fold["tested"]) for fold in folds) == 6
    for fold in folds:
        assert {copy_id_by_id[row_id] for row_id in fold["tested"]}.isdisjoint(fold["ids"])


@pytest.mark.slow
def test_known_and_unknown_subsets_partition_rows_by_the_closed_book_answer(cli, tmp_path):
    result = cli(*GPT2_ARGUMENTS, "dataset.subset=known,unknown")
    ids_by_subset = {}
    for path in tmp_path.rglob("run.json"):
        subset = json.loads(path.read_text())["config"]["dataset"]["subset"]
        lines = path.with_name("samples.jsonl").read_text().splitlines()
        ids_by_subset[subset] = {json.loads(line)["id"] for line in lines}
    known_ids = ids_by_subset["known"]
    unknown_ids = ids_by_subset["unknown"]
    assert sorted(known_ids | unknown_ids) == sorted(row.id for row in DEMO_SPLITS.test)
    assert known_ids
    assert known_ids.isdisjoint(unknown_ids)
    assert f"Known share: {len(known_ids) / 300:.1%}" in result.out

    hf_model = AutoModelForCausalLM.from_pretrained("openai-community/gpt2")
    hf_tokenizer = AutoTokenizer.from_pretrained("openai-community/gpt2")
    known_rows = [row for row in DEMO_SPLITS.test if row.id in known_ids]
    for row in known_rows[:5] + DEMO_SPLITS.test[:10]:
        inputs = hf_tokenizer(row.question, return_tensors="pt")
        answer_length = len(hf_tokenizer.encode(f" {row.answers[0]}"))
        tokens = hf_model.generate(**inputs, max_new_tokens=answer_length, do_sample=False)
        output = hf_tokenizer.decode(tokens[0, -answer_length:])
        assert DEMO_TASK.score_prediction(output, row.answers)["em"] == (row.id in known_ids)


@pytest.mark.parametrize(("layer_selection", "expected_layer"), [("paper_sup", 19), ("paper_unsup", 23)])
def test_published_layer_comes_from_cale_table_4(layer_selection, expected_layer):
    overrides = {
        "model": "llama3.1-8b",
        "dataset": "nq_swap",
        "method": "cale_a",
        "method.layer": layer_selection,
    }
    (grid,) = build_grids(Composer(overrides))
    search = SearchSpace.from_cell(grid, grid.cells[1], SHAPE_BY_DEPTH[32])
    assert not search.requires_validation_rows
    assert search.create_fixed_fit(Fold([])).variant.method.layer == expected_layer


@pytest.mark.slow
def test_cale_a_improves_gpt2_on_counterfact(cli, data_dir):
    cli(*GPT2_ARGUMENTS, "dataset=counterfact", "method=cale_a", "validation=100", f"data_dir={data_dir}")
    records = csv.DictReader(io.StringIO(cli("report", "runs", "format=csv").out))
    record_by_method = {record["method"]: record for record in records}
    assert float(record_by_method["cale_a"]["delta_low"]) > 5
    assert "test rows are available, of the 2,000 asked for" in record_by_method["cale_a"]["note"]


@pytest.mark.slow
def test_free_length_completion_is_fitted_on_subspan_em(cli, tmp_path):
    arguments = "model=gpt2", "dataset=demo", "dataset.length=free", "dataset.max_new_tokens=4", "out=runs"
    cli(*arguments, "method=early_exit", "limit=2", "validation=6")
    search = read_fit_record(tmp_path / "runs", "early_exit+greedy")["search"]
    assert search["metric"] == "subspan_em"
    assert search["score"] > 0


def test_dry_run_counts_a_component_fit_for_each_user_dataset(tiny_model_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(CostEstimator, "measure_seconds_per_pass", lambda self: 1.0)
    write_questions(tmp_path / "a.jsonl", DEMO_SPLITS.test[:10])
    write_questions(tmp_path / "b.jsonl", DEMO_SPLITS.test[10:20])
    overrides = {
        "model": str(tiny_model_directory),
        "dataset": "a.jsonl,b.jsonl",
        "method": "ircan",
        "method.neurons": "2",
        "method.boost": "3",
    }
    plans = plan_grids(build_grids(Composer(overrides)))
    estimates = estimate_costs([get_cache_status(plan) for plan in plans])
    assert [estimate.fit_passes > 0 for estimate in estimates] == [True, True]
