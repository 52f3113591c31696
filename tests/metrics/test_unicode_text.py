"""The Unicode-aware metrics for a user's data, against values derived from their specification."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from cale_bench.metrics.text import compute_text_scores
from cale_bench.metrics.unicode_text import compute_unicode_scores
from cale_bench.metrics.unicode_tokens import fold_text

METRICS = ("em", "f1", "subspan_em")
# ruff: noqa: RUF001  (look-alike characters are the subject of these tests)


def score_answer(prediction, *answers):
    return compute_unicode_scores(METRICS, prediction, answers)


@pytest.mark.parametrize(
    ("prediction", "answer"),
    [
        ("The Eiffel Tower.", "eiffel tower"),
        ("**Oslo**", "Oslo"),
        ("«Oslo»", "Oslo"),
        ("O'Brien", "O’Brien"),
        ("O´Brien", "OBrien"),
        ("1914-1918", "1914–1918"),
        ("1914 — 1918", "1914-1918"),
        ("5%-10%", "5% - 10%"),
        ("القاهرة، مصر", "القاهرة, مصر"),
        ("New\u00a0York", "New York"),
        ("New\u200bYork", "New York"),
        ("Os\u200blo\ufeff", "Oslo"),
        ("Os\u00adlo\u200f", "Oslo"),
        ("Zu\u0308rich", "ZÜRICH"),
        ("STRASSE", "Straße"),
        ("İzmir", "izmir"),
        ("U.S.", "US"),
        ("J.K. Rowling", "J. K. Rowling"),
        ("e-mail", "email"),
        ("well-known", "well known"),
        ("COVID-19", "covid19"),
        ("AT&T", "AT & T"),
        ("Lego™", "Lego"),
        ("−3", "-3"),
        ("+3", "3"),
        ("1,000,000", "1000000"),
        ("1,00,000", "100000"),
        ("1\u202f000", "1,000"),
        ("1.50", "1.5"),
        ("1931.0", "1931"),
        ("1931.", "1931"),
        (".5", "0.5"),
        ("1,5", "1.5"),
        ("1,2,3", "1, 2, 3"),
        ("½", "1/2"),
        ("1½", "1 1/2"),
        ("10²", "10^2"),
        ("CO₂", "CO2"),
        ("１９３１", "1931"),
        ("١٩٣١", "1931"),
        ("5km", "5 km"),
        ("5V", "5 V"),
        ("1990's", "1990s"),
        ("(3,4)", "(3, 4)"),
        ("3*4", "3 * 4"),
        ("−π", "-π"),
        ("50 %", "50%"),
        ("-$5", "$-5"),
        ("30℃", "30 °C"),
        ("c#.", "C♯"),
        ("苏州。", "苏州"),
        ("「東京」", "東京"),
        ("दिल्ली।", "दिल्ली"),
        ("A.", "A"),
        ("?", "?"),
        ("__", "__"),
    ],
)
def test_equivalent_answers_match(prediction, answer):
    assert score_answer(prediction, answer) == score_answer(answer, prediction) == dict.fromkeys(METRICS, 1.0)


@pytest.mark.parametrize(
    ("prediction", "answer"),
    [
        *(("-1.5", answer) for answer in ("1.5", "15", "1/5", "-15", "1", "5", "-1")),
        ("It is -3.", "3"),
        ("It is 3.", "-3"),
        ("(–3)", "3"),
        ("温度是-3度", "3"),
        ("-$5", "$5"),
        ("€5", "$5"),
        ("-π/2", "π/2"),
        ("-∞", "∞"),
        ("3*4", "3-4"),
        ("It is B, a cat", "A"),
        ("1.0", "10"),
        ("100", "1"),
        (".5", "5"),
        ("1,5", "15"),
        ("1,000", "1"),
        ("1/5", "15"),
        ("1/5", "5"),
        ("3:30", "330"),
        ("1-2", "12"),
        ("10²", "102"),
        ("1½", "11/2"),
        ("1e-5", "1e5"),
        ("007", "7"),
        ("B12", "12"),
        ("3D", "3"),
        *(("Unknown before 1987", answer) for answer in ("no", "8", "ore")),
        ("incorrect", "correct"),
        ("I can't", "can"),
        ("O'Brien", "Brien"),
        ("C#", "C++"),
        ("C++", "C"),
        ("C", "C#"),
        ("A+", "A"),
        ("AB-", "AB"),
        ("Vitamin C", "Vitamin A"),
        ("Berlin", "B"),
        ("x < y", "x > y"),
        ("भारतीय", "भारत"),
        ("", "A"),
        ("", "?"),
        ("anything", " "),
    ],
)
def test_different_answers_do_not_match(prediction, answer):
    scores = score_answer(prediction, answer)
    assert scores["em"] == scores["subspan_em"] == 0


@pytest.mark.parametrize(
    ("prediction", "answer"),
    [
        ("It is in Oslo, Norway.", "Oslo"),
        ("Oslo's harbour", "Oslo"),
        ("C'est l'Italie", "Italie"),
        ("It is -3 degrees.", "-3"),
        ("from 1914-1918", "1918"),
        ("on 1/5/2020", "2020"),
        ("May 5,2020", "2020"),
        ("$5", "5"),
        ("50%", "50"),
        ("written in C++, mostly", "C++"),
        ("Vitamin A is missing", "vitamin A"),
        ("茶馆位于苏州。", "苏州"),
        ("2020年-2021年", "2021年"),
        ("答案是1，2", "2"),
        ("It is *Oslo*", "is Oslo"),
        ("建于1931年", "1931"),
        ("使用Python编写", "Python"),
        ("コーヒーです", "コーヒー"),
        ("서울입니다", "서울"),
        ("อยู่ที่กรุงเทพครับ", "กรุงเทพ"),
    ],
)
def test_answer_inside_sentence_is_subspan_match(prediction, answer):
    scores = score_answer(prediction, answer)
    assert (scores["em"], scores["subspan_em"]) == (0, 1)


def test_f1_counts_characters_of_unspaced_scripts_and_uses_best_answer():
    assert score_answer("苏州。", "苏州市")["f1"] == pytest.approx(0.8)
    assert score_answer("old red barn", "blue", "red barn")["f1"] == pytest.approx(0.8)


@pytest.mark.slow
@settings(derandomize=True, max_examples=300, deadline=None)
@given(st.text(min_size=1).filter(lambda text: fold_text(text).strip()), st.text())
def test_scores_are_consistent(answer, prediction):
    scores = score_answer(prediction, answer)
    assert 0 <= scores["f1"] <= 1 and scores["em"] <= min(scores["f1"], scores["subspan_em"])
    assert score_answer(answer, answer)["em"] == 1


@settings(derandomize=True, max_examples=200, deadline=None)
@given(*[st.lists(st.sampled_from(["the", "red", "Barn", "Oslo,", "1931"]), max_size=4)] * 2)
def test_plain_english_scores_match_squad_scores(predicted_words, answer_words):
    prediction, answer = (" ".join([*words, "mill"]) for words in (predicted_words, answer_words))
    assert score_answer(prediction, answer) == compute_text_scores(METRICS, prediction, [answer])
