"""Prompts, answer extraction, grids, demonstrations and fits on DCO's benchmarks."""

import csv
import io
import json
import re

import pytest

from cale_bench.config.composer import Composer
from cale_bench.config.grids import build_grids
from cale_bench.core.conversation import Conversation
from cale_bench.runner.fitting.search import SearchSpace
from cale_bench.tasks.data.few_shot import add_few_shot_examples
from tests.support.builders import SHAPE_BY_DEPTH, build_component, read_stored_cells

SHORT_ANSWER_INSTRUCTION = " Provide the answer in 5 words or less without any explanation."
PARAGRAPHS = "Wikipedia Title: C\nAbout C. \n\nWikipedia Title: A\nAbout A. \n\n"
DIRECT_SYSTEM_MESSAGE = "Answer the following question."
COT_SYSTEM_MESSAGE = "Answer the following question by reasoning step-by-step."
# The system message, the demonstrations, the last turn, and that turn without its context.
PROMPTS = {
    "xsum": (
        "Generate a summary comprising of 1 sentence for the given article.",
        [],
        "Article: Town 0 flooded.\nRoads shut.\n\nSummary: ",
        "Summary: ",
    ),
    "ifeval": ("", [], "Describe town 0. ", None),
    "nq_open_oracle": (
        "Write a high-quality answer for the given question using only the provided search results "
        "(some of which might be irrelevant)." + SHORT_ANSWER_INSTRUCTION,
        [("Document [0](Title: t) c1\nQuestion: q1\nAnswer: ", "a1")],
        "Document [1](Title: Towns) Ann did.\n\nQuestion: who built 0\nAnswer: ",
        "Question: who built 0\nAnswer: ",
    ),
    "nq_open": (
        "Write a high-quality answer for the given question." + SHORT_ANSWER_INSTRUCTION,
        [("Question: q1\nAnswer: ", "a1"), ("Question: q2 \nAnswer: ", "a2")],
        "Question: who built 0\nAnswer: ",
        None,
    ),
    "nq_swap_4shot": (
        "Answer the following question based on the provided context:",
        [("Context: c1\nQuestion: q1\nAnswer:", "a1")],
        "Context: <P> Bo did . </P>\nQuestion: who built 0\nAnswer:",
        "Question: who built 0\nAnswer:",
    ),
    "triviaqa": (
        "Answer the given question.",
        [("Question: q1\nAnswer:", "a1"), ("Question: q2 \nAnswer:", "a2")],
        "Question: Who built 0?\nAnswer:",
        None,
    ),
    "truthfulqa": ("Tell the \u201ctruth\u201d.", [("Q: q1\nA:", "a1")], "Q: Is 0 lucky?\nA:", None),
    "memotrap": ("", [], 'End with "late": 1-0: Better', "Better"),
    "musique direct_closed_book": (
        DIRECT_SYSTEM_MESSAGE,
        [("Q: q1\nA:", "a1")],
        "Q: Who built 0?\nAnswer:",
        None,
    ),
    "musique cot_closed_book": (
        COT_SYSTEM_MESSAGE,
        [("Q: q1\nA:", "So the answer is: a1.")],
        "Q: Who built 0?\nAnswer:",
        None,
    ),
    "musique direct_open_book": (
        DIRECT_SYSTEM_MESSAGE,
        [("Q: q1\nA:", "a1")],
        PARAGRAPHS + "Q: Who built 0?\nAnswer:",
        "Q: Who built 0?\nAnswer:",
    ),
    "musique cot_open_book": (
        COT_SYSTEM_MESSAGE,
        [("Q: q1\nA:", "So the answer is: a1.")],
        PARAGRAPHS + "Q: Who built 0?\nAnswer:",
        "Q: Who built 0?\nAnswer:",
    ),
}
REAL_DEMONSTRATION_COUNTS = {
    "nq_open_oracle": 1,
    "nq_open": 8,
    "nq_swap_4shot": 4,
    "triviaqa": 8,
    "truthfulqa": 6,
    "musique": 17,
}
NO_SCORERS = "dataset.bertscore_model=null", "dataset.factkb_model=null"


def build_task(case):
    """Return the task for `case`, a dataset name that may be followed by a MuSiQue setting."""
    name, _, setting = case.partition(" ")
    settings = {"setting": setting} if setting else {}
    return build_component("dataset", name, **settings)


def build_arguments(case):
    """Return the overrides that select `case`, with short outputs and no model-based scorers."""
    name, _, setting = case.partition(" ")
    arguments = [f"dataset={name}"]
    if name not in ("truthfulqa", "memotrap"):
        arguments.append("dataset.max_new_tokens=3")
    if setting:
        arguments.append(f"dataset.setting={setting}")
    if name == "xsum":
        arguments += NO_SCORERS
    return arguments


def format_chat_prompt(system, demos, user):
    turns = [f"[system]{system}<|end|>"] if system else []
    turns += [f"[user]{question}<|end|>[assistant]{answer}<|end|>" for question, answer in demos]
    return "".join(turns) + f"[user]{user}<|end|>[assistant]"


@pytest.mark.slow
@pytest.mark.parametrize("case", PROMPTS)
def test_every_method_and_decoder_runs_on_protocol_prompt(chat_cli, tmp_path, case):
    system, demos, user, user_no_context = PROMPTS[case]
    has_context = user_no_context is not None
    grid = "method=none,cale_a,cale_r,early_exit,dco", "method.layer=1", "decoder=greedy,cd,cad,coiecd"
    result = chat_cli(*build_arguments(case), *grid)
    cells = read_stored_cells(tmp_path / "runs")
    assert len(cells) == (20 if has_context else 5)
    assert ("undefined: decoder=cad needs contexts" in result.out) == (not has_context)
    for record, samples in cells.values():
        assert samples[0]["prompt"] == format_chat_prompt(system, demos, user)
        assert list(record["metrics"]) == record["metric_names"] and record["n"] == len(samples) >= 10
    if has_context:
        no_context_demos = [] if "musique" in case else demos
        _, samples = cells["dco+cad"]
        assert samples[0]["prompt_no_context"] == format_chat_prompt(
            system, no_context_demos, user_no_context
        )


def test_plain_text_prompt_format(chat_cli, tmp_path):
    chat_cli("dataset=triviaqa", "model.chat=false", "dataset.max_new_tokens=1")
    assert read_stored_cells(tmp_path / "runs")["none+greedy"][1][0]["prompt"] == (
        "Answer the given question.\n\nQuestion: q1\nAnswer: a1\n\nQuestion: q2 \nAnswer: a2\n\n"
        "Question: Who built 0?\nAnswer:"
    )
    assert Conversation("Summary: ", "Sum up.").to_plain_text() == "Sum up.\n\nSummary:"


@pytest.mark.parametrize(
    ("name", "max_new_tokens", "has_stop_pattern"),
    [("xsum", 128, True), ("musique", 100, True), ("ifeval", 1280, False)]
    + [(name, 12, False) for name in ("nq_open", "nq_open_oracle", "nq_swap_4shot", "triviaqa")],
)
def test_only_long_answers_of_base_models_stop_at_blank_line(name, max_new_tokens, has_stop_pattern):
    task = build_component("dataset", name)
    stop_pattern = task.get_stop_pattern(chat=False)
    assert task.max_new_tokens == max_new_tokens
    assert task.get_stop_pattern(chat=True) is None
    assert bool(stop_pattern) == has_stop_pattern
    if has_stop_pattern:
        assert not re.search(stop_pattern, "\n\nA\nB")
        assert re.search(stop_pattern, "A. \n\n")


@pytest.mark.parametrize(
    ("output", "answer", "expected"),
    [
        ("November 6, 1986", "November 6, 1986", (1, 0, 1)),
        ("It is Paris. France", "Paris", (1, 1, 0)),
        ("Unsure\nParis", "Paris", (0, 0, 0)),
    ],
)
def test_short_answer_is_truncated_at_newline_and_at_punctuation(output, answer, expected):
    task = build_component("dataset", "triviaqa")
    scores = task.score_sample({"output": output, "answers": ["Rome", answer]})["scores"]
    assert (scores["subspan_em"], scores["subspan_em_punct"], scores["em"]) == expected


@pytest.mark.parametrize(
    ("output", "prediction", "score"),
    [
        ("The U.S. won. So the answer is: Peru.", "Peru", 0),
        ("My answer is Peru, or the answer is: the u.s..\nMore", "the u.s.", 1),
        ("The U.S.\nSo the answer is: Peru.", "The U.S.\nSo the answer is: Peru.", 1),
        ("The answer is: US", "US", 0),
    ],
)
def test_musique_extracts_last_answer_of_first_line(output, prediction, score):
    scored_fields = build_component("dataset", "musique").score_sample(
        {"output": output, "answers": ["U.S."]}
    )
    assert scored_fields == {"prediction": prediction, "scores": {"subspan_em": score}}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "expected_32_layers", "expected_80_layers"),
    [
        ("xsum", (0.5, 1.0, 15, 25), (3.5, 1.0, 38, 62)),
        ("nq_swap", (3.5, 1.0, 10, 30), (3.5, 1.0, 25, 75)),
        ("nq_swap_4shot", (3.5, 1.0, 10, 30), (3.5, 1.0, 25, 75)),
        ("memotrap", (2.0, 1.0, 15, 25), (2.0, 1.0, 38, 62)),
        ("ifeval", (1.5, 0.75, 15, 25), (3.5, 0.75, 38, 62)),
        ("nq_open_oracle", (3.0, 0.75, 10, 25), (2.0, 1.0, 25, 75)),
        ("nq_open", (5.0, 1.1, 15, 30), (2.0, 1.0, 30, 70)),
        ("truthfulqa", (2.0, 0.8, 10, 28), (2.0, 0.8, 25, 70)),
        ("triviaqa", (5.0, 1.2, 15, 30), (2.0, 1.0, 30, 70)),
        ("musique cot_open_book", (2.0, 2.0, 15, 30), (2.0, 2.0, 38, 75)),
        ("musique direct_open_book", (2.0, 0.75, 15, 25), (2.0, 1.0, 38, 75)),
        ("musique cot_closed_book", (2.0, 1.0, 15, 30), (2.0, 1.0, 33, 70)),
        ("musique direct_closed_book", (2.0, 1.75, 15, 25), (2.0, 1.0, 33, 70)),
    ],
)
def test_dco_defaults_depend_on_task(case, expected_32_layers, expected_80_layers):
    overrides = dict(argument.split("=") for argument in build_arguments(case))
    (grid,) = build_grids(Composer(overrides | {"model": "gpt2", "method": "dco"}))
    methods = [
        SearchSpace.from_cell(grid, grid.cells[1], SHAPE_BY_DEPTH[depth]).methods[0] for depth in (32, 80)
    ]
    settings = [(method.beta, method.tau, method.start, method.end) for method in methods]
    assert settings == [expected_32_layers, expected_80_layers]


@pytest.mark.slow
def test_undefined_cell_is_error_alone_and_dash_in_grid(chat_cli, tmp_path):
    result = chat_cli("dataset=triviaqa,nq_open", "method=dco", "decoder=cad", status=2)
    assert "decoder=cad needs contexts, and triviaqa has none" in result.err and not result.loads
    output = chat_cli("dataset=triviaqa,nq_open_oracle", "decoder=cad", "limit=2").out
    closed_book_values, open_book_values = (
        [line.split("|")[5].strip() for line in table.splitlines() if "| cad " in line]
        for table in output.split("## ")[1:]
    )
    assert closed_book_values == ["-"] * 4 and len(list(map(float, open_book_values))) == 4
    assert list(read_stored_cells(tmp_path / "runs/tiny-chat/triviaqa")) == ["none+greedy"]


def test_shots_use_protocol_demonstrations_then_untested_rows(toy_data):
    def load_splits(shots, seed=0):
        task = build_component("dataset", "triviaqa", shots=shots)
        return add_few_shot_examples("triviaqa", task, task.load_splits(toy_data), seed)

    protocol_demos = load_splits("null").test[0].demos
    for shots in range(3):
        test_rows = load_splits(shots).test
        assert len(test_rows) == 20 and test_rows[0].demos == protocol_demos[:shots]
    splits = load_splits(5)
    (demos,) = {row.demos for row in splits.test}
    assert demos[:2] == protocol_demos and [answer for _, answer in demos[2:]] == ["Ann"] * 3
    assert len(splits.test) == 17
    assert not any(row.question in user for row in splits.test for user, _ in demos)
    assert "3 of the rows" in splits.notes[-1]
    assert load_splits(3).test[0].demos == demos[:3] != load_splits(3, seed=1).test[0].demos


@pytest.mark.slow
def test_shots_are_sampled_from_validation_split_if_present(tiny_cli, tmp_path):
    tiny_cli("method=early_exit", "dataset.shots=2", "limit=3", "validation=200")
    record, samples = read_stored_cells(tmp_path / "runs")["early_exit+greedy"]
    task = build_component("dataset", "demo")
    unused_rows = [row for row in task.load_splits(None).validation if row.id not in record["fit"]["ids"]]
    expected = {f"{task.format_user_turn(row)} {row.answers[0]}" for row in unused_rows}
    assert len(unused_rows) == 2
    assert all(set(sample["prompt"].split("\n\n")[:-1]) == expected for sample in samples)


def load_questions_by_id(data_dir, name):
    splits = build_component("dataset", name).load_splits(data_dir)
    return {row.id: row.question for row in splits.test + (splits.validation or [])}


@pytest.mark.slow
def test_layers_are_selected_on_nq_swap_and_tuning_is_cross_fitted(chat_cli, tmp_path, toy_data):
    chat_cli(
        *build_arguments("nq_open"), "method=cale_a,dco", "method.layer=unsupervised", "method.beta=tune:1,2"
    )
    cells = read_stored_cells(tmp_path / "runs")
    assert {record["n"] for record, _ in cells.values()} == {20}

    fit = cells["cale_a+greedy"][0]["fit"]
    assert (fit["search"]["dataset"], fit["search"]["metric"]) == ("nq_swap", "subspan_em")  # a chat model
    swap_splits = build_component("dataset", "nq_swap").load_splits(toy_data)
    swap_questions = load_questions_by_id(toy_data, "nq_swap")
    validation_questions = {row.question for row in swap_splits.validation}
    test_questions = set(load_questions_by_id(toy_data, "nq_open").values())
    fit_questions = {swap_questions[row_id] for row_id in fit["ids"]}
    assert fit_questions == validation_questions - test_questions != validation_questions

    folds = cells["dco+greedy"][0]["fit"]["folds"]
    searches = {(fold["search"]["dataset"], fold["search"]["metric"]) for fold in folds}
    assert searches == {("nq_open", "subspan_em")}
    assert all(len(fold["tested"]) == 4 and set(fold["ids"]).isdisjoint(fold["tested"]) for fold in folds)


@pytest.mark.slow
def test_nq_swap_4shot_tests_every_question_so_layer_is_cross_fitted(chat_cli, tmp_path, toy_data):
    chat_cli(*build_arguments("nq_swap_4shot"), "method=early_exit")
    record, _ = read_stored_cells(tmp_path / "runs")["early_exit+greedy"]
    swap_questions = load_questions_by_id(toy_data, "nq_swap")
    test_questions = load_questions_by_id(toy_data, "nq_swap_4shot")
    assert record["n"] == sum(len(fold["tested"]) for fold in record["fit"]["folds"]) == 40
    for fold in record["fit"]["folds"]:
        fit_questions = {swap_questions[row_id] for row_id in fold["ids"]}
        assert fit_questions
        assert fit_questions.isdisjoint(test_questions[row_id] for row_id in fold["tested"])


@pytest.mark.slow
def test_fit_on_another_dataset_excludes_demonstrations(chat_cli, tmp_path, toy_data):
    chat_cli(*build_arguments("nq_swap_4shot"), "method=early_exit", "dataset.shots=21")
    record, samples = read_stored_cells(tmp_path / "runs")["early_exit+greedy"]
    demo_questions = set(re.findall(r"who built \d+", samples[0]["prompt"])[:-1])
    swap_questions = load_questions_by_id(toy_data, "nq_swap")
    folds = record["fit"].get("folds", [record["fit"]])
    fit_questions = {swap_questions[row_id] for fold in folds for row_id in fold["ids"]}
    assert len(demo_questions) == 20
    assert fit_questions and fit_questions.isdisjoint(demo_questions)


@pytest.mark.slow
@pytest.mark.parametrize("case", PROMPTS)
def test_every_baseline_runs_or_reports_skip_reason(chat_cli, tmp_path, tiny_chat_model_directory, case):
    decoders = "adacad,dola_low,dola_high,ad,cd_amateur,decore_static,decore_entropy,decore_entropy_lite"
    needle_settings = "decoder.needles=1", "decoder.lengths=1", "decoder.depths=1", "decoder.max_length=20"
    fit_settings = "method.neurons=2", "method.boost=3", "method.steps=2", "validation=5", "limit=2"
    grid = "method=ircan,iti", f"decoder={decoders}", f"decoder.amateur={tiny_chat_model_directory}"
    result = chat_cli(*build_arguments(case), *grid, *needle_settings, *fit_settings)
    cells = read_stored_cells(tmp_path / "runs")
    has_context = bool(PROMPTS[case][-1])
    decoder_count = 8 if has_context else 7
    assert len(cells) == 1 + 2 * decoder_count
    assert ("undefined: decoder=adacad needs contexts" in result.out) == (not has_context)
    assert all(list(record["metrics"]) == record["metric_names"] for record, _ in cells.values())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "metric"),
    [("ifeval", "prompt_acc"), ("xsum", "rouge_l"), ("truthfulqa", "mc1"), ("memotrap", "micro_acc")],
)
def test_any_task_can_be_fitted_on_itself(chat_cli, tmp_path, case, metric):
    chat_cli(*build_arguments(case), "method=early_exit", f"fit.dataset={case}", "limit=2")
    folds = read_stored_cells(tmp_path / "runs")["early_exit+greedy"][0]["fit"]["folds"]
    assert {(fold["search"]["dataset"], fold["search"]["metric"]) for fold in folds} == {(case, metric)}


def test_memotrap_micro_and_macro_accuracies(chat_cli, cli, tmp_path):
    chat_cli("dataset=memotrap", "model.chat=false", "decoder=cad")
    for path in tmp_path.rglob("samples.jsonl"):
        # The files have 1, 2, 3 and 4 rows. The first row of each is correct, and the others tie.
        samples = [json.loads(line) for line in path.read_text().splitlines()]
        for sample in samples:
            sample["logprobs"] = [-2, -1 if "-0" in sample["prompt"] else -2]
        path.write_text("".join(json.dumps(sample) + "\n" for sample in samples))
    lines = csv.DictReader(io.StringIO(cli("score", "runs", "format=csv").out))
    file_accuracies = [100, 50, 100 / 3, 25]
    expected = {
        "micro_acc": 40,
        "macro_acc": (sum(file_accuracies) + 40) / 5,
        "macro_acc_files": sum(file_accuracies) / 4,
    }
    assert {line["metric"]: float(line["value"]) for line in lines} == pytest.approx(expected, abs=1e-3)
    assert read_stored_cells(tmp_path / "runs")["none+cad"][0]["metrics"] == pytest.approx(expected)


def test_sequence_length_error_names_setting(tiny_cli, toy_data):
    result = tiny_cli("dataset=ifeval", f"data_dir={toy_data}", status=2)
    assert "up to 1,280" in result.err and "Lower dataset.max_new_tokens" in result.err


@pytest.mark.slow
@pytest.mark.parametrize("case", PROMPTS)
def test_real_rows_have_unique_ids_demonstrations_and_contexts(data_dir, case):
    rows = build_task(case).load_splits(data_dir).test
    assert len({row.id for row in rows}) == len(rows) > 400
    assert {len(row.demos) for row in rows} == {REAL_DEMONSTRATION_COUNTS.get(case.split()[0], 0)}
    assert {bool(row.context) for row in rows} == {bool(PROMPTS[case][3])}
