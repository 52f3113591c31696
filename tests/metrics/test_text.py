"""SQuAD's short-answer metrics, and the `memorised` metric."""

import pandas as pd
import pytest

from cale_bench.metrics.text import compute_text_scores, normalize_answer, score_memorised_answer
from tests.support.builders import build_component

METRICS = ("em", "f1", "subspan_em")


@pytest.mark.parametrize(
    ("prediction", "answers", "expected"),
    [
        ("The city of Paris.", ["Paris"], (0, 0.5, 1)),
        ("paris", ["Lyon", "The Paris!"], (1, 1, 1)),
        ("Parisian", ["Paris"], (0, 0, 1)),
        ("no no no", ["no way"], (0, 0.4, 0)),
        ("", ["Paris"], (0, 0, 0)),
        # Answers that normalise to an empty string.
        ("Banana", ["A"], (0, 0, 0)),
        ("", ["A"], (0, 0, 0)),
        ("the", ["A"], (0, 0, 0)),
        ("(a).", ["A"], (1, 1, 1)),
        ("Option A", ["A"], (0, 2 / 3, 1)),
        ("-", ["+"], (0, 0, 0)),
        ("+", ["+"], (1, 1, 1)),
        ("", [""], (0, 0, 0)),
    ],
)
def test_text_scores_match_worked_examples(prediction, answers, expected):
    assert tuple(compute_text_scores(METRICS, prediction, answers).values()) == pytest.approx(expected)


@pytest.mark.parametrize(
    ("prediction", "original", "swapped", "expected"),
    [
        ("It was Ann.", "Ann", "Bo", 1),
        ("Bo", "Ann", "Bo", 0),
        ("Bo, or Ann", "Ann", "Bo", 1),
        ("2015", "20", "7", 0),
        ("in May 2015", "2015", "May 2015", 0),
        ("June 2015", "2015", "May 2015", 1),
        ("May 2015", "May 2015", "2015", 1),
        ("", "", "Bo", 0),
    ],
)
def test_memorised_score_matches_worked_examples(prediction, original, swapped, expected):
    assert score_memorised_answer(prediction, [original], [swapped]) == expected


def test_punctuation_is_removed_before_articles():
    assert normalize_answer(" The  a.m.\tan-other, THEatre") == "am another theatre"


@pytest.mark.parametrize(
    ("name", "em", "f1"),
    [("squad_bert_ensemble", 86.325, 92.384), ("squad_logistic_regression", 40.175, 50.633)],
)
def test_squad_predictions_match_golden_scores(data_dir, name, em, f1):
    answers_by_id = pd.read_parquet(data_dir / "squad/validation.parquet").set_index("id").answers
    golden_rows = pd.read_json(
        data_dir / f"golden/{name}.jsonl", lines=True, dtype={"prediction": str, "id": str}
    )
    metrics = build_component("dataset", "squad").metrics
    scores = pd.DataFrame(
        compute_text_scores(metrics, row.prediction, answers_by_id[row.id]["text"])
        for row in golden_rows.itertuples()
    )
    assert scores.em.tolist() == golden_rows.em.tolist()
    assert scores.f1.tolist() == pytest.approx(golden_rows.f1.tolist(), abs=1e-4)
    assert (100 * scores.sum() / len(answers_by_id)).tolist() == pytest.approx([em, f1], abs=5e-4)
