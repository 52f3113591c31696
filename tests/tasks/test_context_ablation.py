"""`dataset.context` replaces or removes the contexts of the tested rows."""

from dataclasses import replace

import pytest

from cale_bench.tasks.data.context_ablation import apply_context_ablation
from cale_bench.tasks.data.rows import make_row
from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component, read_stored_cells

ROWS = [
    make_row(f"Who built {index}?", f"Town {index} was built by B{index}x.", [f"B{index}x"])
    for index in range(30)
]


def select_passages(rows, split, seed=0):
    task = build_component("dataset", "squad", context="irrelevant")
    return [row.context for row in apply_context_ablation("toy", task, rows, split, seed)]


def test_irrelevant_passage_depends_only_on_seed_and_row():
    passages = select_passages(ROWS, ROWS)
    assert all(passage != row.context for passage, row in zip(passages, ROWS, strict=True))
    assert select_passages(ROWS[:5], ROWS[::-1]) == passages[:5] != select_passages(ROWS[:5], ROWS, seed=1)


def test_relevant_passages_and_passages_with_answers_are_skipped():
    row = replace(make_row("Who?", "Bo did.", ["Bo"]), reference={"memorised": ["Ann"]})
    relevant_rows = [row, make_row("who", "Cy did.", ["Cy"]), make_row("When?", row.context, ["x"])]
    rows_with_answers = [make_row("Why?", "For BO!", ["x"]), make_row("How?", "With Ann.", ["x"])]
    unrelated_row = make_row("What?", "Rain.", ["x"])
    for seed in range(10):
        assert select_passages([row], [*relevant_rows, *rows_with_answers, unrelated_row], seed) == ["Rain."]
        assert select_passages([row], [*relevant_rows, rows_with_answers[0]], seed) == ["For BO!"]
    with pytest.raises(BenchError, match="no passage for row"):
        select_passages([row], relevant_rows)


@pytest.mark.parametrize(
    "name",
    ["counterfact", "nq", "nq_swap", "squad", "strategyqa", "nq_open_oracle", "nq_swap_4shot", "musique"],
)
def test_context_none_uses_no_context_turn(toy_data, name):
    task = build_component("dataset", name, context="none")
    rows = task.load_splits(toy_data).test
    ablated_row = apply_context_ablation(name, task, rows, rows, 0)[0]
    assert (
        task.build_conversation(ablated_row).user
        == task.format_user_turn_no_context(rows[0])
        != task.format_user_turn(rows[0])
    )


@pytest.mark.slow
def test_context_ablation_reuses_fit_and_rows(tiny_cli, tmp_path):
    def run_with_context(context):
        result = tiny_cli("method=cale_a", "decoder=greedy,cad", "limit=6", f"dataset.context={context}")
        cells = read_stored_cells(tmp_path / "runs")
        (dataset_directory,) = (tmp_path / "runs").glob("*/demo")
        dataset_directory.rename(tmp_path / context)
        return result, cells

    _, default_cells = run_with_context("own")
    irrelevant_result, irrelevant_cells = run_with_context("irrelevant")
    no_context_result, no_context_cells = run_with_context("none")
    assert "Fitting" not in irrelevant_result.err + no_context_result.err
    assert "cale_a+cad" not in no_context_cells
    assert "dataset.context=none removes them" in no_context_result.out

    default_record, default_samples = default_cells["cale_a+cad"]
    irrelevant_record, irrelevant_samples = irrelevant_cells["cale_a+cad"]
    no_context_record, no_context_samples = no_context_cells["cale_a+greedy"]
    assert default_record["fit"] == irrelevant_record["fit"] == no_context_record["fit"]
    assert default_record["as_published"] and not irrelevant_record["as_published"]
    for default, irrelevant, no_context in zip(
        default_samples, irrelevant_samples, no_context_samples, strict=True
    ):
        assert default["prompt"] != irrelevant["prompt"]
        assert default["prompt_no_context"] == irrelevant["prompt_no_context"] == no_context["prompt"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["dataset=triviaqa"], "needs contexts, and triviaqa has none"),
        (["dataset=xsum"], "It takes: own"),
        (["ask", "question=Who?"], "dataset.context is for runs"),
    ],
)
def test_inapplicable_context_ablation_is_rejected(cli, tiny_model_directory, toy_data, arguments, message):
    settings = f"model={tiny_model_directory}", f"data_dir={toy_data}", "dataset.context=irrelevant"
    assert message in cli(*arguments, *settings, status=2).err
