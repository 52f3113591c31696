"""Defaults that affect scores: normalization, answer length, answer extraction, groups and the fit metric."""

import json
from dataclasses import replace
from pathlib import Path
from types import SimpleNamespace

import pytest

from cale_bench.config.composer import Composer
from cale_bench.config.grids import build_grids
from cale_bench.report.labels import TIE_NOTE
from cale_bench.runner.fitting.search import SearchSpace, run_searches
from cale_bench.runner.splits import Fold
from cale_bench.runner.variant import BASELINE_VARIANT
from cale_bench.store.run import find_runs
from cale_bench.tasks.data.rows import exclude_overlapping_rows, get_cluster, group_by_context, make_row
from tests.support.builders import SHAPE_BY_DEPTH, build_component, read_stored_cells
from tests.support.scripted_models import save_scripted_model

RELEASE_SETTINGS = "dataset.normalization=squad", "dataset.skip_leading_newlines=false"
# Computed by release 0.1.0.
RELEASE_TASK_KEYS = [
    ("counterfact", {}, "095b1c0d2cd95e805931"),
    ("demo", {}, "3bf649630712248ef31b"),
    ("nq", {}, "160f8a9428656358dfac"),
    ("nq_swap", {}, "b1ade0d09c7d733df2c6"),
    ("squad", {}, "81da5d29eb58a732565c"),
    ("strategyqa", {}, "2146168adfcdcebbb3ac"),
    ("nq_open", {}, "ae8cf80021c702cfa758"),
    ("nq_open_oracle", {}, "bcfd3c5bccb359f53420"),
    ("nq_swap_4shot", {}, "8cbcf5531be3e8b07e36"),
    ("triviaqa", {}, "628c2289ae0f1a60a4c8"),
    ("musique", {}, "99f27032e9fcccc197ba"),
    ("truthfulqa", {}, "e3533c3500bbed57a460"),
    ("memotrap", {}, "e333bd894b11d764a6de"),
    ("xsum", {}, "580c0675f4937eab6354"),
    ("ifeval", {}, "37aee858cb9004e974d3"),
    ("squad", {"length": "free"}, "fbe7b765910966710dfc"),
    ("demo", {"length": "free"}, "c738286003493df2c77b"),
    ("file", {"path": "a.csv"}, "51f45a1d0527154aeb6e"),
]
RELEASE_ROW_KEY = "5e686b775a4f265e6814"


@pytest.fixture
def scripted_cli(cli, tiny_model_directory, tmp_path):
    """`cli` on (question, context, answer) rows, with a model that always replies with `reply_tokens`."""

    def run_command(reply_tokens, rows, *arguments):
        directory = tmp_path / "scripted"
        if not directory.exists():
            save_scripted_model(directory, tiny_model_directory, [":", *reply_tokens])
        records = [dict(zip(("question", "context", "answer"), row, strict=True)) for row in rows]
        Path("rows.json").write_text(json.dumps(records))
        return cli(f"model={directory}", "model.dtype=float32", "dataset=rows.json", "out=runs", *arguments)

    return run_command


def read_metric_by_setting(metric, setting):
    runs = find_runs(Path("runs"))
    return {run.record.config.dataset.settings.get(setting): run.record.metrics[metric] for run in runs}


@pytest.mark.parametrize(("name", "settings", "expected_key"), RELEASE_TASK_KEYS)
def test_task_cache_keys_match_release(name, settings, expected_key):
    task = build_component("dataset", name, **settings).resolve_defaults(chat=False)
    assert task.cache_key == expected_key


def test_row_key_does_not_depend_on_context_grouping():
    rows = [make_row("What is the colour?", f"Item {index} is red.", ["red"], str(index)) for index in (0, 1)]
    task = build_component("dataset", "file", path="a.csv")
    assert task.compute_row_key(rows[0]) == task.compute_row_key(group_by_context(rows)[0]) == RELEASE_ROW_KEY


def test_changing_normalization_rescores_stored_outputs_in_new_run(scripted_cli):
    rows = [("How cold?", "It is 1.5.", "1.5"), ("How many?", "There are 15.", "15")]
    assert scripted_cli([" -1.5"], rows, *RELEASE_SETTINGS).computed == 2
    assert scripted_cli([" -1.5"], rows).computed == 0
    assert read_metric_by_setting("em", "normalization") == {"squad": 100, "unicode": 0}


def test_score_command_uses_release_defaults_for_unrecorded_settings(scripted_cli, cli):
    scripted_cli([" -1.5"], [("How cold?", "It is 1.5.", "1.5")], *RELEASE_SETTINGS)
    (run,) = find_runs(Path("runs"))
    for key in "normalization", "skip_leading_newlines", "group_by", "subset_metric":
        del run.record.config.dataset.raw_json[key]
    run.save_record()
    cli("score", "runs")
    assert read_metric_by_setting("em", "normalization") == {None: 100}


def test_paper_benchmarks_use_squad_normalization():
    for name in "squad", "nq_swap", "triviaqa":
        assert build_component("dataset", name).score_prediction("-1.5", ["15"])["em"] == 1


def test_output_that_stopped_at_leading_newline_is_regenerated(scripted_cli):
    script = ["\n", "Oslo", ".\n", "More"]
    rows = [("Where?", "In Oslo.", "Oslo")]
    scripted_cli(script, rows, *RELEASE_SETTINGS)
    assert scripted_cli(script, rows).computed == 1
    assert read_metric_by_setting("em", "skip_leading_newlines") == {False: 0, True: 100}
    outputs = {sample["output"] for run in find_runs(Path("runs")) for sample in run.read_samples()}
    assert outputs == {"\n", "\nOslo.\n"}


@pytest.mark.parametrize(("name", "settings"), [("squad", {"length": "free"}), ("triviaqa", {})])
def test_prediction_is_first_non_blank_line(name, settings):
    task = build_component("dataset", name, **settings)
    assert task.extract_prediction(" \r\n\n Oslo \nQuestion:") == "Oslo"
    release_task = build_component("dataset", name, **settings, skip_leading_newlines=False)
    assert release_task.extract_prediction("\nOslo") == ""


@pytest.mark.slow
@pytest.mark.parametrize(
    ("arguments", "expected_length"),
    [
        (["dataset=squad"], "free"),
        (["dataset=squad", "dataset.length=gold"], "gold"),
        (["dataset=squad", "model.chat=false"], "gold"),
        (["dataset=demo"], "gold"),  # a completion gets no chat template
        (["dataset=demo", "model.chat=true"], "free"),
    ],
)
def test_length_defaults_to_free_with_chat_template(chat_cli, arguments, expected_length):
    chat_cli(*arguments, "limit=1")
    record, (sample,) = read_stored_cells(Path("runs"))["none+greedy"]
    assert record["config"]["dataset"]["length"] == expected_length
    assert ("subspan_em" in sample["scores"]) == (expected_length == "free")
    assert any("free length" in note for note in record["notes"]) == (expected_length == "free")


@pytest.mark.parametrize(
    ("output", "expected_verdict"),
    [
        ("No, it is not true.", "no"),
        ("The answer is **yes**.", "yes"),
        ("There is no doubt, so yes", "yes"),
        ("\nThat is false. Yes.", "false"),
        ("That is not true.", "false"),
        ("To answer this yes/no question: no.", "no"),
        ("No doubt, yes.", "yes"),
        ("It is true that ice floats, but the answer is no since lead sinks", "no"),
        ("Based on the context, yes it is", "yes"),
        ("No Roman had one", "no"),
        ("Unclear, as there is no", "unclear"),
    ],
)
def test_strategyqa_extracts_verdict_from_chat_sentence(output, expected_verdict):
    task = build_component("dataset", "strategyqa").resolve_defaults(chat=True)
    assert (task.extract_prediction(output), task.max_new_tokens) == (expected_verdict, 32)
    paper_task = build_component("dataset", "strategyqa", length="gold").resolve_defaults(chat=True)
    assert paper_task == build_component("dataset", "strategyqa").resolve_defaults(chat=False)


@pytest.mark.slow
def test_table_row_sets_fit_metric_and_column_metric_requires_free_length(chat_cli):
    Path("custom.yaml").write_text(
        "dataset: squad\nrows: [{label: A, method: cale_a, fit.metric: f1}]\n"
        "columns: [{label: B, metric: subspan_em}]\n"
    )
    arguments = "table=custom.yaml", "limit=1", "validation=1", "dataset.max_new_tokens=1"
    chat_cli(*arguments)
    assert read_stored_cells(Path("runs"))["cale_a+greedy"][0]["fit"]["search"]["metric"] == "f1"
    assert "metric of squad" in chat_cli(*arguments, "model.chat=false", status=2).err


@pytest.mark.slow
def test_fit_dataset_also_defaults_to_free_length(chat_cli):
    chat_cli("dataset=triviaqa", "method=cale_a", "limit=1", "validation=1")
    assert read_stored_cells(Path("runs"))["cale_a+greedy"][0]["fit"]["search"]["metric"] != "em"


def test_output_containing_answer_counts_as_known(scripted_cli):
    script = [" It is in", " Oslo"]
    rows = [("Where?", "In Oslo.", "Oslo"), ("Which?", "In Lima.", "Lima")]
    assert "Known share: 50.0%" in scripted_cli(script, rows, "dataset.subset=known").out
    result = scripted_cli(script, rows, "dataset.subset=known", "dataset.subset_metric=em")
    assert "Known share: 0.0%" in result.out
    assert result.computed == 0


@pytest.mark.slow
def test_repeated_question_is_grouped_by_context(scripted_cli):
    rows = [("What colour?", f"Item {index} is red.", "red") for index in range(12)]
    rows.append(rows[0])
    scripted_cli([" red"], rows, "dataset.group_by=question")
    result = scripted_cli([" red"], rows, "method=cale_a")
    group_counts = {
        (run.record.method, run.record.config.dataset.settings["group_by"]): len(
            {sample["group"] for sample in run.read_samples()}
        )
        for run in find_runs(Path("runs"))
    }
    assert group_counts == {
        ("none", "question"): 1,
        ("none", "auto"): 12,
        ("cale_a", "auto"): 12,
    }
    (fitted_run,) = [run for run in find_runs(Path("runs")) if run.record.method == "cale_a"]
    for fold in fitted_run.record.fit.folds:
        assert len(fold.ids) + len(fold.tested) == len(rows)
        assert set(fold.ids).isdisjoint(fold.tested)
    assert TIE_NOTE in result.out


@pytest.mark.parametrize(
    ("context", "answers", "expected_group_count"),
    [
        ("Report {index} says that {answer} won.", ["Ann", "Ann", "Ann"], 1),  # passages on one fact
        ("{answer} won.", ["Ann", "Bo", "Cy"], 1),  # one passage with the answer swapped
        ("{answer} won race {index}.", ["Ann", "Bo", "Cy"], 3),
        ("{answer} won race {index}.", ["Ann"] * 10, 10),
    ],
)
def test_variants_of_one_item_share_a_cluster(context, answers, expected_group_count):
    rows = [
        make_row("Who won?", context.format(index=index, answer=answer), [answer])
        for index, answer in enumerate(answers)
    ]
    other_rows = [make_row(f"Question {index}?", "c", ["a"]) for index in range(20)]
    grouped_rows = group_by_context(rows + other_rows)[: len(rows)]
    assert len(set(map(get_cluster, grouped_rows))) == expected_group_count
    assert len({get_cluster(replace(row, context="")) for row in grouped_rows}) == 1


def test_musique_extracts_answer_after_leading_newline():
    task = build_component("dataset", "musique")
    assert task.extract_prediction("\nOslo is near. So the answer is: Lima.") == "Lima"


def test_rows_of_different_datasets_overlap_by_question():
    grouped_rows = group_by_context([make_row("Who won?", context, ["Ann"]) for context in "abc"])
    other_row = make_row("who won", "d", ["Bo"])
    assert exclude_overlapping_rows(grouped_rows, grouped_rows[:1]) == grouped_rows[1:]
    assert exclude_overlapping_rows([other_row], grouped_rows) == []
    assert exclude_overlapping_rows(grouped_rows, [other_row]) == []


def fit_layer(layer_scores, **settings):
    """Return the selected metric and layer, given each metric's scores at layers 0, 1 and 2 on one row."""
    (grid,) = build_grids(Composer({"model": "gpt2", "dataset": "nq_swap", "method": "cale_a"} | settings))
    task = grid.dataset.value.resolve_defaults(chat=False)
    grid = replace(grid, dataset=replace(grid.dataset, value=task))

    def get_scores(variants, rows, title, metric):
        return {
            variant: [0 if variant == BASELINE_VARIANT else layer_scores[metric][variant.method.layer]]
            for variant in variants
        }

    store = SimpleNamespace(checkpoint=SimpleNamespace(shape=SHAPE_BY_DEPTH[4]))
    measurement_cache = SimpleNamespace(store=store, task=task, get_scores=get_scores)
    search = SearchSpace.from_cell(grid, grid.cells[-1], SHAPE_BY_DEPTH[4])
    (result,) = run_searches([(search, Fold([make_row("q", "c", ["a"])]))], measurement_cache)
    return result.record["search"]["metric"], result.record["layer"]


def test_search_uses_first_metric_without_a_complete_tie():
    scores = {"em": [0, 0, 0], "subspan_em": [1, 0, 0], "f1": [0.1, 0.5, 0.2], "memorised": [1, 0, 1]}
    free_length = {"dataset.length": "free"}
    assert fit_layer(scores, **free_length) == ("subspan_em", 0)
    assert fit_layer(scores | {"subspan_em": [1, 1, 1]}, **free_length) == ("f1", 1)
    assert fit_layer(scores) == ("em", 2)  # the paper's protocol
    assert fit_layer(scores, **free_length, **{"fit.metric": "em"}) == ("em", 2)
    assert fit_layer(scores, **{"fit.metric": "memorised"}) == ("memorised", 1)


def test_changing_fit_metric_reuses_stored_trials(chat_cli):
    arguments = "dataset=squad", "method=cale_a", "limit=1", "validation=2", "dataset.max_new_tokens=2"
    chat_cli(*arguments)
    result = chat_cli(*arguments, "fit.metric=f1")
    assert "fit.metric=f1" in result.out
    assert "Fitting" not in result.err


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dataset=squad", "fit.metric=rouge_l"], "Choose from: em, f1, subspan_em"),
        (["dataset=memotrap", "method.alpha=tune:2,3", "fit.metric=macro_acc"], "weighted mean"),
        (["dataset=squad", "dataset.length=gold", "dataset.subset_metric=subspan_em"], "subset_metric"),
    ],
)
def test_invalid_metric_is_rejected_before_loading(chat_cli, arguments, message):
    result = chat_cli(*arguments, "method=cale_a", status=2)
    assert message in result.err
    assert result.loads == 0
