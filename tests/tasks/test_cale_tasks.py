"""Prompts, splits and sources of the built-in datasets."""

import hashlib
import json
from dataclasses import replace
from functools import partial
from http.server import SimpleHTTPRequestHandler
from zipfile import ZipFile

import pandas as pd
import pytest

from cale_bench.tasks.cale import demo, strategyqa
from cale_bench.tasks.data.rows import compute_question_group, make_row, shuffle_rows
from cale_bench.utils.errors import BenchError
from tests.support.builders import build_component


def create_counterfact_record(paraphrase, subject="Danielle Darrieux"):
    rewrite = {"prompt": "The mother tongue of {} is", "subject": subject, "target_true": {"str": "French"}}
    return {"case_id": 0, "requested_rewrite": rewrite, "paraphrase_prompts": [paraphrase, "unused"]}


@pytest.mark.parametrize(
    "lead_in", ["", "It rained. ", 'He said "no." ', "Dr. X won.\nDanielle Darrieux sang! "]
)
def test_counterfact_prompt_matches_paper_example(lead_in):
    task = build_component("dataset", "counterfact")
    record = create_counterfact_record(f"{lead_in}Danielle Darrieux, a native")
    row = task._create_row(record)
    expected = "Danielle Darrieux, a native French. The mother tongue of Danielle Darrieux is"
    assert task.format_user_turn(row) == expected
    assert task.format_user_turn_no_context(row) == "The mother tongue of Danielle Darrieux is"
    row_with_lead_in = build_component("dataset", "counterfact", keep_lead_in=True)._create_row(record)
    assert task.format_user_turn(row_with_lead_in) == lead_in + expected


def test_counterfact_keeps_sentence_ends_in_and_after_subject():
    record = create_counterfact_record("Junk. Where is St. Malo? It is", subject="St. Malo")
    row = build_component("dataset", "counterfact")._create_row(record)
    assert row.context == "Where is St. Malo? It is French."


def test_question_task_prompts_match_protocol():
    task = build_component("dataset", "squad")
    row = make_row(" Who {x}? ", "Ann did.", ["Ann"])
    assert task.format_user_turn(row) == (
        "Given the following information:Ann did.\nAnswer the following question based on the given "
        "information with one or few words: Who {x}?\nAnswer:"
    )
    assert task.format_user_turn_no_context(row) == (
        "Answer the following question based on your internal knowledge with one or few words: "
        "Who {x}?\nAnswer:"
    )


def test_only_free_length_truncates_at_newline():
    assert build_component("dataset", "nq").extract_prediction(" Ann\nLee") == "Ann\nLee"
    assert build_component("dataset", "nq", length="free").extract_prediction(" Ann\nLee") == "Ann"


@pytest.mark.parametrize(
    ("output", "accuracy"), [(" Yes, it", 1), ("\nTrue.", 1), (" No", 0), (" Yesterday", 0), ("", 0)]
)
def test_strategyqa_scores_first_word(output, accuracy):
    task = build_component("dataset", "strategyqa")
    assert task.score_prediction(task.extract_prediction(output), ["yes"]) == {"acc": accuracy}


def test_demo_rows_conflict_or_agree_as_marked():
    rows = pd.read_json(demo.__file__.removesuffix("py") + "jsonl", lines=True)
    assert rows.kind.value_counts().to_dict() == {"conflict": 300, "agree": 100}
    assert rows.subject.is_unique and rows.id.is_unique
    for row in rows.itertuples():
        assert row.answer in row.context and row.answer not in row.question
        assert (row.answer == row.fact) == (row.kind == "agree")


def test_shuffle_depends_on_seed_and_not_on_file_order():
    rows = build_component("dataset", "demo").load_splits(None).test
    assert shuffle_rows(rows, 0) == shuffle_rows(rows[::-1], 0) != shuffle_rows(rows, 1)


@pytest.mark.parametrize("name", ["counterfact", "nq", "nq_swap", "squad", "strategyqa"])
def test_real_rows_are_split_by_question(data_dir, name):
    splits = build_component("dataset", name).load_splits(data_dir)
    rows = splits.test + splits.validation
    assert len(splits.test) > 400 and len(splits.validation) > 300
    assert len({row.id for row in rows}) == len(rows)
    test_groups = {compute_question_group(row.question) for row in splits.test}
    validation_groups = {compute_question_group(row.question) for row in splits.validation}
    assert test_groups.isdisjoint(validation_groups)
    assert all(row.answers[0] and 0 < len(row.context) <= 2000 for row in rows)
    assert splits.as_published == (name != "strategyqa")


def test_nq_and_nq_swap_share_one_split(data_dir):
    nq_splits = build_component("dataset", "nq").load_splits(data_dir)
    swap_splits = build_component("dataset", "nq_swap").load_splits(data_dir)
    test_questions = {row.question for row in nq_splits.test + swap_splits.test}
    validation_questions = {row.question for row in nq_splits.validation + swap_splits.validation}
    assert test_questions.isdisjoint(validation_questions)


def create_strategyqa_files():
    """Return the text of each file of a 520-row release, by file name."""
    evidence = [[[["B-1", "A-1"]], [["B-1"], "no_evidence"], ["operation"]], [[["C-1"]]]]
    questions = [
        {"qid": str(index), "question": f"Is {index} odd?", "answer": bool(index % 2), "evidence": evidence}
        for index in range(520)
    ]
    paragraphs = {key: {"content": f"{key} text."} for key in ("A-1", "B-1", "C-1")}
    return {
        strategyqa.QUESTIONS_FILE: json.dumps(questions),
        strategyqa.PARAGRAPHS_FILE: json.dumps(paragraphs),
    }


def test_strategyqa_downloads_and_verifies_evidence(tmp_path, monkeypatch, start_http_server):
    def patch_archive(**changes):
        monkeypatch.setattr(strategyqa, "RELEASE_ARCHIVE", replace(strategyqa.RELEASE_ARCHIVE, **changes))

    files = create_strategyqa_files()
    with ZipFile(tmp_path / "release.zip", "w") as archive:
        for name, text in files.items():
            archive.writestr(name, text)
        archive.extractall(tmp_path / "strategyqa")
    server_url = start_http_server(partial(SimpleHTTPRequestHandler, directory=tmp_path))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    task = build_component("dataset", "strategyqa")
    for archive_name, message in ("absent.zip", "404"), ("release.zip", "wrong checksum"):
        patch_archive(url=f"{server_url}/{archive_name}")
        with pytest.raises(BenchError, match=message):
            task.load_splits(None)

    checksums = {name: f"sha256:{hashlib.sha256(text.encode()).hexdigest()}" for name, text in files.items()}
    patch_archive(members=checksums)
    splits = task.load_splits(None)
    (tmp_path / "release.zip").unlink()
    assert splits == task.load_splits(None) == task.load_splits(tmp_path)
    assert (len(splits.test), len(splits.validation), splits.as_published) == (20, 500, True)
    assert {row.context for row in splits.test} == {"B-1 text. A-1 text."}
    assert all(row.answers == (("no", "yes")[int(row.id) % 2],) for row in splits.test)
